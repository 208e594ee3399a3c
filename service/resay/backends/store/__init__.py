"""What resay stores. `base.py` is the protocol, and each backend is a package of its own."""
