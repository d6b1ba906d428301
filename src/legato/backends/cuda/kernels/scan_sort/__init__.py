"""Prefix scans, sorts, top-k and scatters."""
