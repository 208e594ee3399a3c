"""The gateway: the providers' own HTTP routes, answered from Redis or through the queue."""

from resay.gateway.process import Gateway

__all__ = ["Gateway"]
