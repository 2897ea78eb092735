"""Benchmarks: `compare` against the `adapters` library, `techniques` one by one, and `scaling` with the data."""
