"""Ops at random shapes, against PyTorch at its best. Run `python -m benchmarks sweep`."""
