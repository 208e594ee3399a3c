"""Batch jobs, which answer a file of requests and can resume."""
