"""Frameworks' own request shapes, turned into chat requests. No module here does I/O."""
