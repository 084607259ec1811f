"""Each file has `CASES`, a dict of functions from a `Context` to a `Case`, and runs in under ten minutes."""
