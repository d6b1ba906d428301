"""`Array` and every op, with all of an op's rules beside it."""

from legato.ops import methods

__all__ = ["methods"]
