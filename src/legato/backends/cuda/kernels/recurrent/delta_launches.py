"""The gated delta rule's launches on Hopper: one or two forward, and two backward."""

from collections.abc import Sequence
from functools import partial

from legato.backends.cuda.kernels.recurrent import delta_fused, delta_steps
from legato.backends.cuda.kernels.recurrent.delta_chunks import FACTORS, has_tiles
from legato.backends.cuda.kernels.recurrent.named_operands import launch
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import with_absent
from legato.ops.core.array import Array
from legato.ops.core.tracing import types_of
from legato.ops.nn.recurrent.gated_delta import Aligned, chunk_length, pull_back
from legato.ops.nn.recurrent.gated_delta_chunked import BETA, CHUNK, PART

# Chunks are prepared by a launch of their own where the sweep has blocks for at most this many
# eighths of the SMs, without `l2norm` and with it, and a sequence is long enough to repay a launch.
_PREPARED_EIGHTHS = (5, 8)
_MIN_PREPARED_TOKENS = 8 * CHUNK
# The value heads whose gradients a block sums. More would save little, and leave SMs idle.
_MAX_SHARERS = 4


def _serves(q: TensorType, v: TensorType, target: Target) -> bool:
    fixed = all(isinstance(x.shape[2], int) for x in (q, v))
    return target.has_wgmma and fixed and has_tiles(q, [v.shape[3]], target)


def forward(node: Node, target: Target) -> Decomposition | None:
    q, _, v, *_ = types_of(node.inputs)
    if not _serves(q, v, target) or not isinstance(delta_steps.accept(node, target), str):
        return None
    scale, l2norm = node.params["scale"], node.params["l2norm"]
    return Decomposition(partial(_forward_launches, scale=scale, l2norm=l2norm, target=target))


def _is_prepared(v: Array, l2norm: bool, target: Target) -> Size:
    """1 or 0."""
    batch, length, heads, value_dim = v.shape
    blocks = dim.maximum(batch * heads * dim.ceildiv(value_dim, PART), 1)
    few = dim.floordiv(target.sm_count * _PREPARED_EIGHTHS[l2norm] // 8, blocks)
    return dim.minimum(dim.minimum(few, dim.floordiv(length, _MIN_PREPARED_TOKENS)), 1)


def _forward_launches(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    bounds: Array | None = None,
    *,
    scale: float,
    l2norm: bool,
    target: Target,
) -> Sequence[Array]:
    batch, length, heads, _ = v.shape
    if bounds is None:
        used, slots = _is_prepared(v, l2norm, target), dim.ceildiv(length, CHUNK)
    else:
        # One long sequence among short ones would leave most SMs idle.
        used, slots = 1, length // CHUNK + state.shape[0]
    operands = {"q": q, "k": k, "v": v, "state": state, "bounds": bounds}
    if not dim.same(used, 1):
        operands |= {"g": g, "beta": beta}
    if not dim.same(used, 0):
        chunks, unit = (
            (used * batch, heads, slots),
            TensorType((used * batch, *q.shape[1:]), q.dtype),
        )
        results = [
            TensorType((*chunks, 2 * CHUNK * CHUNK), q.dtype),
            TensorType((*chunks, (BETA + 1) * CHUNK), dtypes.float32),
            *([unit, unit] if l2norm else []),
        ]
        tokens = {"q": q, "k": k, "g": g, "beta": beta, "bounds": bounds}
        prepared = launch(delta_fused.wy_p, tokens, results, scale=scale, l2norm=l2norm)
        operands |= zip(("matrices", "factors", "unit_q", "unit_k"), prepared, strict=False)
    return launch(
        delta_fused.forward_p, operands, (v._type, state._type), scale=scale, l2norm=l2norm
    )


def backward(node: Node, target: Target) -> Decomposition | None:
    absent, l2norm = node.params.get("absent", ()), node.params["l2norm"]
    q, _, v = with_absent(types_of(node.inputs), absent)[2:5]
    if not _serves(q, v, target) or chunk_length(q.shape[1]) != CHUNK:
        return None
    launches = partial(_backward_launches, scale=node.params["scale"])
    return Decomposition(lambda *xs: pull_back(launches, *with_absent(xs, absent), l2norm=l2norm))


def _backward_launches(
    own: Aligned, state: Array, cotangent: Array, of_final: Array, *, scale: float
) -> list[Array]:
    q, k, v, g, beta = own.tokens
    tokens = {"q": q, "k": k, "v": v, "cotangent": cotangent}
    bounds = None if own.bounds is None else own.bounds * CHUNK
    batch, length, heads, value_dim = v.shape
    chunks = batch, heads, dim.ceildiv(length, CHUNK)
    parts = dim.ceildiv(value_dim, PART), PART * CHUNK * delta_fused.atoms_of(q._type)
    swept = v._type, TensorType((*chunks, *parts), q.dtype)
    u, states, y, later, of_state, factors = launch(
        delta_fused.sweeps_p,
        {**tokens, "g": g, "beta": beta, "state": state, "of_final": of_final, "bounds": bounds},
        [*swept, *swept, state._type, TensorType((*chunks, FACTORS, CHUNK), dtypes.float32)],
        scale=scale,
        l2norm=False,
    )

    sharers = max(n for n in range(1, _MAX_SHARERS + 1) if int(heads // q.shape[2]) % n == 0)
    of_qk = batch, length, heads // sharers, q.shape[3]
    results = [TensorType(x, dtypes.float32) for x in (of_qk, of_qk, v.shape, g.shape, beta.shape)]
    operands = {**tokens, "u": u, "y": y, "states": states, "later": later, "factors": factors}
    gradients = launch(delta_fused.gradients_p, operands, results, scale=scale, l2norm=False)
    return [*gradients, of_state]
