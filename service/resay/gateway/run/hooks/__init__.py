"""Code that runs inside the program, for clients that would go past the proxy."""
