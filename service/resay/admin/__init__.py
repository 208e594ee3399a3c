"""The logic of the commands that examine requests and the cache."""
