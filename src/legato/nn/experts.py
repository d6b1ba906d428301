"""`grouped_matmul`, for plain and quantised weights."""

from legato.ops.linalg.grouped_matmul import grouped_matmul

__all__ = ["grouped_matmul"]
