"""Recognising 4-bit weights in a load, which the hardware can unpack two at a time.

The form is `half(float((word >> 4 * lane) & 15) * float(scale) + float(offset))`. As it is written
it takes several times as long as reading the weights does.
"""

from legato.ir import dim
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Variable
from legato.loops.printer import Writer


def _under(x: Expr | None, op: str, detail: str | None = None) -> tuple[Expr | None, Expr | None]:
    """The operands of `x` if it is this op, and else Nones."""
    found = x.args if x is not None and (x.op, x.detail) == (op, detail) else ()
    first, second, *_ = *found, None, None
    return first, second


def _is_number(x: Expr | None, value: int) -> bool:
    return x is not None and x.op == "literal" and bool(ex.literal_value(x) == value)


def write_unpacking(writer: Writer, value: Expr, lane: Variable) -> bool:
    """Fill `out` with all eight lanes of `value`, if it has the form."""
    scaled, offset = _under(_under(value, "cast")[0], "infix", "+")
    code, scale = _under(scaled, "infix", "*")
    shifted, mask = _under(_under(code, "cast")[0], "infix", "&")
    word, count = _under(shifted, "call", "lg_shift_right")
    place, bits = _under(count, "infix", "*")
    place, scale, offset = (_under(x, "cast")[0] for x in (place, scale, offset))
    if word is None or place is None or scale is None or offset is None:
        return False
    by_lane = place.op == "index" and dim.same(place.position, lane.value)
    if not (by_lane and _is_number(mask, 15) and _is_number(bits, 4) and word.dtype.itemsize == 4):
        return False
    shared = (word, scale, offset)
    if any(lane in x.variables for x in shared) or not scale.dtype == offset.dtype == value.dtype:
        return False
    writer.line(f"lg_dequantize_int4<Dtype>({', '.join(map(writer.value, shared))}, out);")
    return True
