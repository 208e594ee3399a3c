"""Requests that can wait, in providers' batches. docs/how-to/waiting.md tells their story.

`deferrer.py` gives a request a line in a `gathering.py`. `driver.py` submits, polls and collects
that batch, with its record in `book.py`.
"""
