"""The run folder (docs/runs.md)."""
