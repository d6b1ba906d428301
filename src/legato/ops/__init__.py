"""`Array` and every op, one family a file, with all of an op's rules beside it."""

# `array` comes first: it imports the families behind its operators once the class exists.
from legato.ops.core import array

__all__ = ["array"]
