"""How the state-space recurrence is cut into launches, by either of its methods.

A *sweep* carries a state along each sequence, a *chunk* of tokens at a time. It gives the outputs,
or the state before each chunk. In reverse it carries the state's cotangent. The gradients then
need only a chunk's own tokens and those two states, so all chunks take them at once.

Each chunk has a *slot* in arrays of states. Those of packed sequence n start at slot
`cu_seqlens[n] // chunk + n`, which leaves it enough without a sum over the others.

Where sequences and heads are too few for the SMs, a sweep cuts each sequence into *pieces*. A
launch before it finds their *totals*: the state that each leaves if it starts from zeros, and the
log of its decay. A block combines those of the pieces before its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.kernels.recurrent.named_operands import launch
from legato.compiler.backend import Template
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, TensorType
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp

_GIVES = ("outputs", "states", "totals")


class Operands(NamedTuple):
    """Those of `state_space_p`."""

    x: Array
    dt: Array
    a: Array
    b: Array
    c: Array
    d: Array
    state: Array
    bounds: Array | None

    def slots(self, chunk: int) -> Size:
        sizes: Shape = (*self.x.shape[:2], self.state.shape[0])
        batch, length, count = sizes
        if self.bounds is None:
            return batch * dim.ceildiv(length, chunk)
        return (length // chunk + count) * dim.minimum(count, 1)

    def pieces(self, wanted: Size, min_tokens: int) -> Size:
        """Up to `wanted`, if a sequence of the mean length leaves `min_tokens` for each."""
        sharers = 1 if self.bounds is None else dim.maximum(self.state.shape[0], 1)
        most = dim.floordiv(self.x.shape[1], sharers * min_tokens)
        return dim.maximum(dim.minimum(wanted, most), 1)


def float32(*shape: Size) -> TensorType:
    return TensorType(shape, dtypes.float32)


def splits(blocks: Size, wanted_blocks: int, most: int) -> Size:
    """The blocks among which a chunk's channels are split, each with its own sums for B and C."""
    return dim.maximum(dim.minimum(dim.floordiv(wanted_blocks, dim.maximum(blocks, 1)), most), 1)


@dataclass(frozen=True)
class Sweep:
    op: KernelOp
    #: The operands that all its launches take, beside x and b.
    common: Mapping[str, Array | None]
    pieces: Size
    #: The shape of one piece's logs, and the type of the states before all chunks.
    logs: Shape
    states: TensorType

    def outputs(self, x: Array, b: Array, c: Array, d: Array, state: Array) -> Sequence[Array]:
        """y and the last state."""
        return self._run(x, b, {"c": c, "d": d}, state, x._type, "outputs", False)

    def chunk_states(self, x: Array, b: Array, state: Array, reverse: bool) -> Sequence[Array]:
        """The state as it enters each chunk, and the last."""
        return self._run(x, b, {}, state, self.states, "states", reverse)

    def _run(
        self,
        x: Array,
        b: Array,
        more: Mapping[str, Array],
        state: Array,
        result: TensorType,
        gives: str,
        reverse: bool,
    ) -> Sequence[Array]:
        operands = {"x": x, "b": b, **self.common}
        if not dim.same(self.pieces, 1):
            each = state.shape[0], self.pieces - 1
            types = float32(*each, *self.logs), float32(*each, *state.shape[1:])
            logs, totals = launch(self.op, operands, types, gives="totals", reverse=reverse)
            operands.update(logs=logs, totals=totals)
        operands.update(more, state=state)
        return launch(self.op, operands, (result, state._type), gives=gives, reverse=reverse)


def template(node: Node, reuse: Mapping[str, float], copied: Sequence[str] = ()) -> Template:
    """`reuse` is that of the operands whose elements are loaded more than once."""
    names = node.params["names"]
    # Without pieces, a block reads its part of the first state before it writes that of the last.
    in_place = ((names.index("state"), 1),) if "state" in names and "totals" not in names else ()
    return Template(
        node.op.name,
        tuple(reuse.get(name, 1) for name in names),
        tuple(number for number, name in enumerate(names) if name in copied),
        in_place,
    )


def shapes_of(io: Io) -> dict[str, Shape]:
    """Those of a launch's operands, in order and by name."""
    names = dict(io.call.params)["names"]
    return {name: x.shape for name, x in zip(names, io.call.operands, strict=True)}


def declare_operands(
    io: Io, chunk: int, widths: Mapping[str, int], unwidened: Sequence[str] = ()
) -> None:
    """The functors of all operands, and what `Sequence` needs. The first operand has the tokens."""
    shapes = shapes_of(io)
    batch, length = io.call.operands[0].shape[:2]
    for number, (name, shape) in enumerate(shapes.items()):
        if number in io.call.template.copied:
            io.address(name, number, row_axis=2 if name in ("before", "after") else 1)
        else:
            io.load(f"load_{name}", number, shape, widths.get(name, 1), widen=name not in unwidened)
    io.constants(CHUNK=chunk, PACKED="bounds" in shapes)
    io.sizes(tokens=length, sequences=shapes["bounds"][0] - 1 if "bounds" in shapes else batch)


def declare_sweep(io: Io, result_width: int, state_width: int) -> Size:
    """Its results, and what `Piece` needs. Gives the pieces of all sequences that have blocks."""
    params, shapes, (result, state) = dict(io.call.params), shapes_of(io), io.call.results
    is_totals = params["gives"] == "totals"
    stored = state.shape if is_totals else (state.shape[0], 1, *state.shape[1:])
    earlier = stored[1] if is_totals else shapes["totals"][1] if "totals" in shapes else 0
    io.constants(GIVES=_GIVES.index(params["gives"]), REVERSE=params["reverse"])
    io.constants(HAS_TOTALS="totals" in shapes)
    io.sizes(pieces=earlier + 1)
    io.output(0, result.shape, 1 if is_totals else result_width)
    io.output(1, stored, state_width)
    return stored[0] * (earlier + (not is_totals))
