"""Errors, settings, telemetry and small tools, which every other package may use."""
