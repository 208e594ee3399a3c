"""Takes one request to its result. Read lookup.py, miss.py and call.py, in that order."""
