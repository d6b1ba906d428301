"""Matmul, einsum and triangular solves."""
