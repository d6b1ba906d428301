"""Reductions, prefix scans and sorts."""
