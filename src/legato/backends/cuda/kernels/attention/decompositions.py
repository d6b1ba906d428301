"""Attentions that are quicker as others, of more convenient shapes."""

import itertools
import math

from legato.backends.cuda.kernels.attention import operands
from legato.backends.cuda.kernels.attention.operands import Call
from legato.backends.cuda.kernels.common import tiles
from legato.compiler.backend import Decomposition
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.graph import Node
from legato.ops.core.apply import apply, apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition
from legato.ops.nn.attention.flash import attention_p
from legato.ops.shape.padding import pad
from legato.ops.shape.views import concat

# From so many scores, and so many queries and keys in a head, it pays to copy the operands.
_MIN_PADDED_SCORES, _MIN_PADDED_LENGTH = 24 << 20, 384
# More chunks skip more of the masked scores, but each has its own launches. So n chunks pay from
# n squared times these scores: in fp16 or bf16, and in the wider dtypes, whose GEMMs are slower.
_HALF_CHUNK_SCORES, _CHUNK_SCORES = 4 << 20, 5 << 18
_MAX_CHUNKS = 4


def whole_vectors(node: Node) -> Decomposition | None:
    """With zeros after each head's channels, so that cp.async or TMA can fill the tiles."""
    call, op = Call.of(node), node.op
    assert isinstance(op, Definition)
    numbers, vector = operands.arrays(call).values(), tiles.vector_length(call.x.q.dtype)
    if not dtypes.is_half(call.x.q.dtype) or all(n % vector == 0 for n in call.head_dims):
        return None
    length = min(estimate(call.rows), estimate(call.keys_per_sequence))
    if estimate(call.pairs) < _MIN_PADDED_SCORES or length < _MIN_PADDED_LENGTH:
        return None

    def padded(x: Array) -> Array:
        return pad(x, [(0, 0), (0, 0), (0, 0), (0, -int(x.shape[3]) % vector)])

    def launches(*arrays: Array) -> list[Array]:
        given = [padded(x) if n in numbers else x for n, x in enumerate(arrays)]
        results = apply_many(op, given, {**node.params, "scale": call.scale})
        pairs = zip(results, node.outputs, strict=True)
        return [x[..., : wanted.type.shape[-1]] for x, wanted in pairs]

    return Decomposition(launches)


def causal_chunks(node: Node) -> Decomposition | None:
    """Where scores are stored: a few chunks of the queries, each with the keys up to its last."""
    call = Call.of(node)
    tokens = call.x.q.shape[2]
    if node.op is not attention_p or not node.params["causal"] or len(node.inputs) > 3:
        return None
    if not isinstance(tokens, int) or tokens < _MAX_CHUNKS or not dim.same(tokens, call.x.keys):
        return None
    scores = int(estimate(dim.product(call.x.q.shape[:3]) * tokens))
    least = _HALF_CHUNK_SCORES if dtypes.is_half(call.x.q.dtype) else _CHUNK_SCORES
    if (count := min(math.isqrt(scores // least), _MAX_CHUNKS)) < 2:
        return None
    bounds = [tokens * n // count for n in range(count + 1)]

    def chunks(q: Array, k: Array, v: Array) -> Array:
        results = (
            apply(attention_p, q[:, :, start:end], k[:, :, :end], v[:, :, :end], **node.params)
            for start, end in itertools.pairwise(bounds)
        )
        return concat(list(results), axis=2)

    return Decomposition(chunks)
