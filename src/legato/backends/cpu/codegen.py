"""A loop nest as a C function over a range of work units, which threads can share out."""

from collections.abc import Mapping
from dataclasses import dataclass

from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Variable, points, stride
from legato.loops.nest import Nest, normalize
from legato.loops.printer import Writer, c_type, memory_type

# Elements of a map in one unit: enough to hide the cost of locating it.
_TILE = 4096
# Independent accumulators of a reduction. They let the compiler vectorise it without reordering.
_LANES = 32
# GCC vectorises no loop that holds this statement.
_SCALAR_LOOP = '__asm__ volatile("");'


@dataclass(frozen=True)
class CKernel:
    """`kernel(buffers, sizes, error_flag, check_id, begin, end)`, to run over `range(units)`."""

    name: str
    source: str
    sizes: tuple[Size, ...]
    units: Size
    #: Roughly the instructions of the whole range.
    work: Size

    def name_at(self, sizes: Mapping[str, int]) -> str:
        return self.name


def generate(job: Job, nest: Nest) -> CKernel:
    nest = normalize(nest)
    writer = Writer()
    with writer.block("for (idx unit = begin; unit < end; ++unit)"):
        # With a short inner loop unrolled, its accesses would be interleaved along this one.
        if _conditional_accesses(nest):
            writer.line(_SCALAR_LOOP)
        units = _reduction(writer, nest) if nest.columns else _map(writer, nest)

    head = [
        "void kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, "
        "idx begin, idx end) {"
    ]
    for n, slot in enumerate(job.input_slots + job.output_slots):
        const = "const " * (n < len(job.inputs))
        head.append(f"  {const}{memory_type(slot.dtype)}* const {slot.name} = buffers[{n}];")
    head += [f"  const idx {name} = sizes[{n}];" for n, name in enumerate(writer.sizes.values())]
    return CKernel(
        "reduce" if nest.columns else "map",
        "\n".join([*head, writer.text(), "}\n"]),
        tuple(writer.sizes),
        units,
        points(nest.rows + nest.columns) * len(nest.expressions()),
    )


def _conditional_accesses(nest: Nest) -> list[tuple[Size, dtypes.DType]]:
    """The offset and dtype of each load or store that a compiler may make a masked one.

    That includes a load which only one side of a select needs, as it can be moved under the test.
    """
    needed = {root for store in nest.stores for root in store.roots}
    for x in reversed(nest.expressions()):
        if x in needed:
            needed.update(x.args[:1] if x.op == "select" else x.children)
    loads = [x for x in nest.loads() if x.args[0] is not ex.TRUE or x not in needed]
    stores = [store for store in nest.stores if store.mask is not ex.TRUE]
    return [(x.position, x.dtype) for x in loads] + [(x.offset, x.slot.dtype) for x in stores]


def _keep_scalar_if_interleaved(writer: Writer, nest: Nest, variable: Variable) -> None:
    """GCC 12 gives wrong elements where it vectorises masked accesses that are interleaved."""
    for offset, dtype in _conditional_accesses(nest):
        step = stride(offset, variable)
        if isinstance(step, int) and abs(step) * (1 + (dtypes.kind(dtype) == "complex")) > 1:
            writer.line(_SCALAR_LOOP)
            return


def _map(writer: Writer, nest: Nest) -> Size:
    *outer, inner = nest.rows or (Variable("i", 1),)
    tile = Variable("tile", dim.ceildiv(inner.extent, _TILE))
    writer.locate("unit", [*outer, tile])
    writer.line(f"const idx stop = lg_min((tile + 1) * {_TILE}, {writer.index(inner.extent)});")
    _store_loop(writer, nest, inner, f"tile * {_TILE}", "stop")
    return points([*outer, tile])


def _store_loop(writer: Writer, nest: Nest, variable: Variable, start: str, stop: str) -> None:
    stores = [store for store in nest.stores if not (nest.columns and nest.is_per_row(store))]
    if not stores:
        return
    writer.hoist((root for store in stores for root in store.roots), [variable])
    # A result may share its buffer with an operand, but only element for element.
    writer.line("#pragma GCC ivdep")
    name = variable.name
    with writer.block(f"for (idx {name} = {start}; {name} < {stop}; ++{name})"):
        _keep_scalar_if_interleaved(writer, nest, variable)
        writer.store_all(stores)


def _reduction(writer: Writer, nest: Nest) -> Size:
    (column,) = nest.columns
    writer.locate("unit", nest.rows)
    for reductions in nest.passes():
        _reduce_pass(writer, nest, reductions)
    writer.store_all([store for store in nest.stores if nest.is_per_row(store)])
    _store_loop(writer, nest, column, "0", writer.index(nest.length))
    return points(nest.rows)


def _reduce_pass(writer: Writer, nest: Nest, reductions: list[Expr]) -> None:
    (column,) = nest.columns
    length = writer.index(nest.length)
    lanes = _LANES if not dim.at_least(_LANES, column.extent) else 1
    each_lane = f"for (int lane = 0; lane < {lanes}; ++lane)"
    totals = [(writer.fresh("acc"), ex.cast(x.args[0], _accumulator(x)), x) for x in reductions]
    writer.hoist((body for _, body, _ in totals), [column])
    for name, body, x in totals:
        start = writer.value(ex.literal(ex.identity(x.detail.kind, body.dtype), body.dtype))
        writer.line(f"{c_type(body.dtype)} {name}[{lanes}];")
        writer.line(f"{each_lane} {name}[lane] = {start};")

    def accumulate(loop: str, first: str) -> None:
        with writer.block(loop):
            writer.line(f"const idx {column.name} = {first} + lane;")
            _keep_scalar_if_interleaved(writer, nest, column)
            for name, body, x in totals:
                writer.combine(x.detail.kind, f"{name}[lane]", body)

    whole = f"{length} / {lanes} * {lanes}"
    with writer.block(f"for (idx first = 0; first < {whole}; first += {lanes})"):
        writer.line("#pragma GCC unroll 1")
        accumulate(each_lane, "first")
    if lanes > 1:
        accumulate(f"for (int lane = 0; lane < {length} % {lanes}; ++lane)", whole)

    for name, body, x in totals:
        with writer.block(f"for (int lane = 1; lane < {lanes}; ++lane)"):
            writer.combine(x.detail.kind, f"{name}[0]", ex.named(f"{name}[lane]", body.dtype))
        writer.known[x] = writer.value(ex.cast(ex.named(f"{name}[0]", body.dtype), x.dtype))


def _accumulator(x: Expr) -> dtypes.DType:
    """One thread adds a whole row, so float32 sums are kept in float64 to stay accurate."""
    summing = x.detail.kind == "sum" and dtypes.is_inexact(x.dtype)
    return dtypes.EXACT[dtypes.kind(x.dtype)] if summing else x.dtype
