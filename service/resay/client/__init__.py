"""The Python API: requests, tools, sessions and batch jobs."""
