"""Gather, scatter and NumPy's subscripts."""
