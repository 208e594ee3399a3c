"""The queues that carry requests and results."""
