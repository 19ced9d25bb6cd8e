"""Commands: config in, calls out."""
