"""Real RabbitMQ and Redis on this machine, with no Docker and no root."""

from resay.cli.servers.install import Programs, find_programs
from resay.cli.servers.process import free_port
from resay.cli.servers.servers import RabbitMQ, Redis, Servers, run_servers

__all__ = ["Programs", "RabbitMQ", "Redis", "Servers", "find_programs", "free_port", "run_servers"]
