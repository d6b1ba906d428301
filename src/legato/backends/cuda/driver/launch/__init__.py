"""Queueing launches, one by one or as a CUDA graph."""
