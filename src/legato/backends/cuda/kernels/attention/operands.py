"""What every attention template is told of its operands: sizes, functors, the mask and dropout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.kernels.common import tiles
from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops import expr as ex
from legato.loops.index import Variable, broadcast_index, iterate, stride
from legato.loops.printer import c_type, memory_type
from legato.ops import random
from legato.ops.core.apply import with_absent
from legato.ops.core.tracing import types_of
from legato.ops.nn.attention import dropout
from legato.ops.nn.attention.definition import Operands
from legato.ops.nn.attention.flash import GRADIENT_OPERANDS

# So often a kernel is taken to load a length, a bound or a page. What computes one is then stored.
_OFTEN = 1024
# The arrays that a `MaskTile` can stage: a bias, and a mask of padding.
_MASK_SOURCES = 2


@dataclass(frozen=True)
class Call:
    """One of attention's ops, as a node or a job has it."""

    types: Sequence[TensorType]
    params: Mapping[str, Any]

    @classmethod
    def of(cls, source: Node | Io) -> "Call":
        if isinstance(source, Node):
            return cls(types_of(source.inputs), source.params)
        return cls(source.call.operands, dict(source.call.params))

    def _all_numbers(self) -> list[Any]:
        return with_absent(range(len(self.types)), self.params.get("absent", ()))

    @property
    def numbers(self) -> Operands:
        """The place of each among the operands that are present."""
        numbers = self._all_numbers()
        if "of" in self.params:
            del numbers[GRADIENT_OPERANDS]
        return Operands(*numbers)

    @property
    def gradient_numbers(self) -> list[int]:
        return self._all_numbers()[GRADIENT_OPERANDS]

    @property
    def x(self) -> Operands:
        return Operands(*(n if n is None else self.types[n] for n in self.numbers))

    @property
    def head_dims(self) -> tuple[int, int]:
        """Of the keys and of the values, or zeros unless both are fixed."""
        keys, values = (self.types[n].shape[3] for n in (1, 2))
        return (keys, values) if isinstance(keys, int) and isinstance(values, int) else (0, 0)

    @property
    def scale(self) -> float:
        given = self.params["scale"]
        return float(int(self.types[0].shape[3]) ** -0.5 if given is None else given)

    @property
    def pack(self) -> int:
        """The heads of one key head that a block takes together. Dropout draws for one alone."""
        pack = self.types[0].shape[1] // self.types[1].shape[1]
        return max(pack, 1) if isinstance(pack, int) and self.x.key is None else 1

    @property
    def rows(self) -> Size:
        """The queries of a row of the batch, in all the heads of a pack."""
        return self.types[0].shape[2] * self.pack

    @property
    def groups(self) -> Size:
        """The packs of heads in the whole batch."""
        return self.types[0].shape[0] * (self.types[0].shape[1] // self.pack)

    @property
    def keys_per_sequence(self) -> Size:
        x = self.x
        keys: Size = x.keys if x.cu_keys is None else x.keys // x.sequences
        return keys

    @property
    def pairs(self) -> Size:
        """About how many scores are computed."""
        every = dim.product(self.types[0].shape[:3]) * self.keys_per_sequence
        pairs: Size = every // (1 + self.params["causal"])
        return pairs

    def reuse(self, of_qkv: Sequence[float]) -> tuple[float, ...]:
        """For a `Template`."""
        reuse = [*of_qkv, *[_OFTEN] * (len(self.types) - 3)]
        if self.x.mask is not None:
            scores = estimate(dim.product(self.types[0].shape[:3]) * self.keys_per_sequence)
            reuse[self.numbers.mask] = max(scores / max(estimate(self.x.mask.size), 1), 1)
        return tuple(reuse)


def declare_sizes(io: Io) -> None:
    call = Call.of(io)
    (batch, heads, queries, _), key_heads = call.x.q.shape, call.x.k.shape[1]
    io.sizes(batch=batch, heads=heads, key_heads=key_heads, queries=queries, keys=call.x.keys)
    io.scalar("scale", call.scale)
    io.constants(RISING=1e-30 < call.scale < 1e30)


def declare(io: Io) -> None:
    """What `operands.cuh`, `mask.cuh` and `dropout.cuh` need."""
    call = Call.of(io)
    x, numbers = call.x, call.numbers
    declare_sizes(io)
    io.sizes(sequences=x.sequences)
    io.line(f"typedef {dtype_tag(x.q.dtype)} Dtype;")
    head_dim, value_dim = call.head_dims
    vectors = [math.gcd(n, tiles.vector_length(x.q.dtype)) for n in call.head_dims]
    io.constants(HEAD_DIM=head_dim, VALUE_DIM=value_dim, HEAD_VEC=vectors[0], VALUE_VEC=vectors[1])
    for name, number in arrays(call).items():
        io.load(f"load_{name}", number, call.types[number].shape, vectors[number > 1], widen=False)

    # A window this long masks nothing that an index can reach, and adding it overflows none.
    narrow, wide = (min(call.params["window"] or 0, 2**bits) for bits in (30, 62))
    io.line(f"static constexpr idx WINDOW = sizeof(idx) == 4 ? {narrow} : (idx){wide}ll;")
    io.constants(CAUSAL=call.params["causal"], HAS_LENGTH=x.kv_length is not None)
    if x.kv_length is not None:
        io.line(f"typedef {c_type(x.kv_length.dtype)} Length;")
        io.load("load_length", numbers.kv_length, (x.sequences,), view=broadcast_index)

    io.constants(PACKED=x.cu_queries is not None, DROPS=x.key is not None)
    io.constants(PAGE_SIZE=0 if x.page_table is None else x.k.shape[2])
    for name, number, width in (
        ("cu_queries", numbers.cu_queries, 1),
        ("cu_keys", numbers.cu_keys, 1),
        ("page", numbers.page_table, 1),
        ("key", numbers.key, 2),
    ):
        if number is not None:
            io.load(f"load_{name}", number, call.types[number].shape, width)
    chance = call.params.get("dropout", 0)
    io.constants(DROP_BELOW=dropout.threshold(chance), FIRST_STREAM=random.FIRST_FREE_STREAM)
    io.scalar("dropout_gain", dropout.gain(chance))
    _declare_mask(io, call)


def arrays(call: Call) -> dict[str, int]:
    """The number of each operand that has channels."""
    numbers = {"q": 0, "k": 1, "v": 2}
    if "of" in call.params:
        numbers["cotangent"] = call.gradient_numbers[0]
    if call.params.get("finds_mean"):
        numbers["result"] = call.gradient_numbers[3]
    return numbers


def unsupported(call: Call) -> str:
    """Why no template but the one for large heads can serve it, or ""."""
    if dtypes.widened(call.x.q.dtype) != dtypes.float32:
        return "takes floats of up to 32 bits"
    if not all(call.head_dims):
        return "needs fixed head sizes, above 0"
    page_size = 1 if call.x.page_table is None else call.x.k.shape[2]
    return "" if isinstance(page_size, int) and page_size else "needs a fixed page size, above 0"


def _scores_shape(call: Call) -> dim.Shape:
    return (*call.x.q.shape[:3], call.x.keys)


def _declare_mask(io: Io, call: Call) -> None:
    mask = call.x.mask
    dtype = dtypes.bool_ if mask is None else mask.dtype
    io.constants(HAS_MASK=mask is not None, ADDS_MASK=dtype != dtypes.bool_)
    io.widening("mask", dtype)
    if mask is not None:
        io.load(
            "load_mask", call.numbers.mask, _scores_shape(call), 1, broadcast_index, widen=False
        )


class MaskSource(NamedTuple):
    """An array that the mask, as it is fused in, reads along the keys."""

    load: ex.Expr
    #: Whether it differs between the rows of a block.
    by_row: bool
    #: The bytes, up to a vector's, at a multiple of which each row starts.
    alignment: int

    def shared_bytes(self, queries: int, keys: int) -> int:
        """For a warpgroup. A row has a spare vector, as it may start anywhere in one."""
        row = keys * self.load.dtype.itemsize + VECTOR_BYTES
        return 4 * (queries if self.by_row else 1) * row


def _alignment(load: ex.Expr, along: Variable) -> int:
    """The bytes, up to a vector's, at a multiple of which the rows `along` an axis start."""
    start, itemsize = load.position - along.value, load.dtype.itemsize
    widths = (n for n in (16, 8, 4, 2, 1) if n * itemsize <= VECTOR_BYTES)
    return itemsize * next(n for n in widths if dim.same(start % n, 0))


def mask_sources(io: Io, pack: int) -> list[MaskSource]:
    """Those worth staging, the largest first. A block takes `pack` heads together."""
    call = Call.of(io)
    if call.x.mask is None:
        return []
    shape = call.x.mask.shape
    variables = iter(iterate(shape, "i")[0])
    axes = [None if dim.same(size, 1) else next(variables) for size in shape]
    head, query, key = [None, None, None, *axes][-3:]

    def alignment(load: ex.Expr) -> int:
        is_packed = call.x.cu_keys is not None
        return load.dtype.itemsize if is_packed or key is None else _alignment(load, key)

    parts = ex.walk([io.call.loads[call.numbers.mask]])
    # Beyond the last key a source is staged as zeros, which a check of an index might refuse.
    checked = set(ex.walk(x for x in parts if x.op == "check"))
    sources = [
        MaskSource(x, query in x.variables or (pack > 1 and head in x.variables), alignment(x))
        for x in parts
        if x.op == "load" and x.children == (ex.TRUE,) and x.dtype.itemsize <= 4
        if x not in checked
        if key is not None and (step := stride(x.position, key)) is not None and dim.same(step, 1)
    ]
    return sorted(sources, key=lambda x: -x.shared_bytes(16, 64))[:_MASK_SOURCES]


def declare_mask_tile(io: Io, sources: Sequence[MaskSource]) -> None:
    call, given = Call.of(io), {}
    for n in range(_MASK_SOURCES):
        load, by_row, alignment = sources[n] if n < len(sources) else (None, False, 1)
        element = "u8" if load is None else memory_type(load.dtype)
        flags = f"static constexpr int USED = {int(load is not None)}, BY_ROW = {int(by_row)}"
        flags += f", ALIGNMENT = {alignment};"
        io.line(f"struct MaskSource{n} {{ typedef {element} Element; {flags} }};")
        given[f"MaskSource{n}"] = load
    if call.x.mask is not None:
        io.load_given("mask", call.numbers.mask, _scores_shape(call), broadcast_index, given)
