"""A request's way to the workers and back, and the mapping between HTTP and messages."""
