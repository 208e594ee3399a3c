"""The public import path of `Tracer`."""

from resay.telemetry.traces import Tracer

__all__ = ["Tracer"]
