"""Which method serves the state-space recurrence, and its backward."""

from collections.abc import Sequence
from typing import Any

from legato.backends.cuda.kernels.recurrent import selective_scan, ssd
from legato.backends.cuda.kernels.recurrent.state_space_launches import Operands
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition
from legato.ir import dim, dtypes
from legato.ir.graph import Node
from legato.ops.core.apply import operands_by_name, with_absent
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.tracing import types_of
from legato.ops.nn.recurrent.state_space import state_space_p
from legato.ops.shape.creation import zeros


def _like(results: Sequence[Array], others: Sequence[Any]) -> list[Array]:
    return [astype(x.reshape(y.shape), y.dtype) for x, y in zip(results, others, strict=True)]


def accept(node: Node, target: Target) -> Decomposition | str:
    types: dict[str, Any] = operands_by_name(node.op, types_of(node.inputs), node.params)
    x, state, is_forward = types["x"], types["state"], node.op is state_space_p
    # One token's definition fuses into a single pass over the state, in place.
    is_step = is_forward and dim.same(x.shape[1], 1) and types["cu_seqlens"] is None
    if is_step or any(dim.same(n, 0) for n in (*x.shape, *state.shape)):
        return ""
    if state.dtype != dtypes.float32 or not all(isinstance(n, int) for n in state.shape[1:]):
        return "needs a float32 state of a fixed size"
    has_tiles = ssd.serves(x, types["a"], types["b"], types["c"], target)
    if state.shape[4] > selective_scan.MAX_STATE_DIM:
        return f"takes a state of up to {selective_scan.MAX_STATE_DIM} for each channel"
    if not (has_tiles or is_forward or selective_scan.gradient_warps(state.shape[4], target)):
        return "needs more shared memory"
    absent = node.params.get("absent", ())

    def forward(*operands: Array) -> list[Array]:
        given = Operands(*with_absent(operands, absent))
        method = ssd.forward if has_tiles else selective_scan.forward
        return _like(method(given, target), (x, state))

    def backward(*operands: Array) -> list[Array]:
        of_y, of_final, *rest = with_absent(operands, absent)
        of_y = zeros(x.shape, x.dtype) if of_y is None else of_y
        of_final = zeros(state.shape, state.dtype) if of_final is None else of_final
        given, method = Operands(*rest), ssd.backward if has_tiles else selective_scan.backward
        of_bounds = [] if given.bounds is None else [zeros(given.bounds.shape, given.bounds.dtype)]
        return [*_like(method(of_y, of_final, given, target), given[:-1]), *of_bounds]

    return Decomposition(forward if is_forward else backward)
