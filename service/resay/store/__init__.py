"""What resay stores: the formats here, and each backend in a package of its own."""
