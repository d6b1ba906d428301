"""legato and its peers side by side. Run `python -m benchmarks` in the repository's root."""
