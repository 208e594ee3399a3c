"""The engine of `resay batch`: it answers a file of requests, and can resume."""
