"""Messages, keys, ids and the providers' formats. Nothing here does I/O."""
