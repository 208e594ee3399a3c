"""The worker: intake answers hits and forwards misses; dispatch calls the providers."""

from resay.worker.process import Worker

__all__ = ["Worker"]
