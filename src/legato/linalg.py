"""Linear algebra beyond the main namespace."""

from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.linalg.triangular import solve_triangular

__all__ = ["solve_triangular"]

_replay_ops(globals())
