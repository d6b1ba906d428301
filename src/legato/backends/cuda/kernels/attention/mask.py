"""What `mask.cuh` is told: the FlashAttention mask, and the sizes of every attention template."""

from legato.backends.cuda.codegen.functors import Io
from legato.ir import dtypes
from legato.loops.index import broadcast_index
from legato.loops.printer import c_type
from legato.ops.core.apply import with_absent


def operands(io: Io) -> list[int | None]:
    """The number of each operand, or None. They start with q, k, v, the mask and the length."""
    return with_absent(range(len(io.call.operands)), dict(io.call.params).get("absent", ()))


def declare(io: Io) -> None:
    params, (mask, length) = dict(io.call.params), operands(io)[3:5]
    q, k, *_ = io.call.operands
    (batch, heads, queries, head_dim), (_, key_heads, keys, _) = q.shape, k.shape
    scale = int(head_dim) ** -0.5 if params["scale"] is None else params["scale"]
    adds = mask is not None and io.call.operands[mask].dtype != dtypes.bool_
    # A window this long masks nothing that an index can reach, and adding it overflows none.
    narrow, wide = (min(params["window"] or 0, 2**bits) for bits in (30, 62))
    io.line(f"static constexpr idx WINDOW = sizeof(idx) == 4 ? {narrow} : (idx){wide}ll;")
    io.constants(CAUSAL=params["causal"])
    io.constants(HAS_MASK=mask is not None, ADDS_MASK=adds, HAS_LENGTH=length is not None)
    io.constants(RISING=1e-30 < scale < 1e30)
    io.sizes(batch=batch, heads=heads, key_heads=key_heads, queries=queries, keys=keys)
    io.scalar("scale", scale)
    if mask is not None:
        io.line(f"typedef {c_type(dtypes.widened(io.call.operands[mask].dtype))} Mask;")
        io.load("load_mask", mask, (batch, heads, queries, keys), view=broadcast_index)
    if length is not None:
        io.line(f"typedef {c_type(io.call.operands[length].dtype)} Length;")
        io.load("load_length", length, (batch,), view=broadcast_index)
