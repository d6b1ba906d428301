"""Linear algebra beyond the main namespace."""

from legato.ops.linalg.triangular import solve_triangular

__all__ = ["solve_triangular"]
