"""Speed against AdapterHub's `adapters` library: `python -m bench.compare RUN`."""
