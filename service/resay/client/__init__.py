"""Sending requests from Python."""

from resay.client.client import Client, Run, connect
from resay.client.stream import Stream
from resay.tools.toolbox import Toolbox

__all__ = ["Client", "Run", "Stream", "Toolbox", "connect"]
