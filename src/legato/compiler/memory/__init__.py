"""Giving each value a buffer, and each buffer a place in the arena."""
