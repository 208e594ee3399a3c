"""One program's run on a gateway of its own, for `resay run` and the pytest plugin."""
