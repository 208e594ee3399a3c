"""Sends requests that can wait through providers' batches. See docs/how-to/waiting.md.

`deferrer.py` adds a request, as one line, to an open batch (`gathering.py`). `driver.py` submits,
polls and collects that batch. `book.py` holds the record of it that all processes share.
"""
