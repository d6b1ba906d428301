"""Sums and searches over the ways to align a transcript with frames."""
