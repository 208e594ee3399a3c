"""Sending requests from Python."""

from resay.client.client import Client, Run, connect
from resay.client.stream import Stream

__all__ = ["Client", "Run", "Stream", "connect"]
