"""Scalar expressions, index algebra and loop nests, and their printing as C."""
