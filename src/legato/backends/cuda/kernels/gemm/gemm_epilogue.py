"""The GEMM's store functors: the layout and dtype that they take, and their vectors' width."""

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.vectorize import VectorLoop
from legato.compiler.fusion.tasks import PARTNER, RESULT
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr
from legato.loops.index import Variable, stride
from legato.loops.nest import Store
from legato.loops.printer import c_type

_WIDTH = 8
#: Narrower vectors are slower than whole ones that start where each row allows.
MIN_WIDTH = 4
_NAMES = (ex.named(RESULT, dtypes.float32), ex.named(PARTNER, dtypes.float32))


def staged_dtype(io: Io) -> DType:
    """float32, unless the stores use the accumulators only as rounded to one other dtype."""
    roots = [root for store in io.call.stores[0] for root in store.roots]
    users = [x for x in ex.walk(roots) if any(child in _NAMES for child in x.children)]
    rounded = {x.dtype if x.op == "cast" else dtypes.float32 for x in users}
    dtype = rounded.pop() if len(rounded) == 1 else dtypes.float32
    is_narrow = dtypes.is_half(dtype) and not any(root in _NAMES for root in roots)
    return dtype if is_narrow else dtypes.float32


def write_epilogue(io: Io, staged: DType, paired: bool) -> None:
    """What `Staging` needs. The functors are over [batch, row, column] of the result as it lies."""
    *batch, m, n = io.call.result.shape
    shape, transposed = (dim.product(batch), m, n), io.stores_across()
    extents = (shape[0], n, m) if transposed else shape
    axes = [Variable(f"a{axis}", extent) for axis, extent in enumerate(extents)]
    outer, row = (0 if dim.same(axis.extent, 1) else axis.value for axis in axes[:2])

    def stores_at(column: Size, named: dict[Expr, Expr] | None = None) -> list[Store]:
        index = (outer, column, row) if transposed else (outer, row, column)
        return io.stores_at(0, shape, index, named)

    def write(number: int, width: int, skew: Size = 0) -> None:
        vector, named = VectorLoop(axes[-1], width, conditional=False), {}
        for half, scalar in enumerate(_NAMES):
            text = f"{RESULT}[{half * width}{' + elem' * (width > 1)}]"
            element = Expr("named", staged, position=vector.elem.value, detail=text)
            named[ex.cast(scalar, staged)] = element
        values = f"const {c_type(staged)} (&{RESULT})[{width << paired}]"
        io.output_functors(number, axes, vector, stores_at(vector.position + skew, named), values)

    def packs(width: int) -> bool:
        vector = VectorLoop(axes[-1], width, conditional=False)
        offset = stores_at(vector.position)[-1].offset
        return dim.same(extents[-1] % width, 0) and vector.packed(offset, TRUE) is not None

    width = next((width for width in (_WIDTH, 4, 2) if packs(width)), 1)
    start = _row_start(stores_at(axes[-1].value)[-1], axes[-1]) if width < MIN_WIDTH else None
    ragged = start is not None and not dim.at_least(_WIDTH, extents[-1])
    skew = dim.ceildiv(start, _WIDTH) * _WIDTH - start if ragged and start is not None else 0
    io.line(f"typedef {dtype_tag(staged)} Staged;")
    io.constants(STAGED_TRANSPOSED=transposed, RAGGED=ragged)
    io.line(f"LG_FN idx skew(idx a0, idx a1) const {{ return {io.index(skew)}; }}")
    write(0, _WIDTH if ragged else width, skew)
    if ragged:
        write(1, 1)


def _row_start(store: Store, column: Variable) -> Size | None:
    """The offset of a row's first element, if the others follow it and no data decides it."""
    step = stride(store.offset, column)
    if step is None or not dim.same(step, 1) or ex.computed_in(store.offset):
        return None
    return store.offset - column.value
