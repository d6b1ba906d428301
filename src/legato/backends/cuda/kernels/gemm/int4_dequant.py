"""Recognising int4 dequantisation in a load, which the hardware can do two weights at a time.

The form is `half(float((qweight >> 4 * i) & 15) * float(scale) + float(minimum))`. As it is
written it takes several times as long as reading the weights does.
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


def write_dequantization(writer: Writer, value: Expr, elem: Variable) -> bool:
    """Fill `out` with all eight elements of `value`, if it has the form."""
    scaled, minimum = _under(_under(value, "cast")[0], "infix", "+")
    code, scale = _under(scaled, "infix", "*")
    shifted, mask = _under(_under(code, "cast")[0], "infix", "&")
    qweight, count = _under(shifted, "call", "lg_shift_right")
    place, bits = _under(count, "infix", "*")
    place, scale, minimum = (_under(x, "cast")[0] for x in (place, scale, minimum))
    if qweight is None or place is None or scale is None or minimum is None:
        return False
    by_element = place.op == "index" and dim.same(place.position, elem.value)
    if not (
        by_element and _is_number(mask, 15) and _is_number(bits, 4) and qweight.dtype.itemsize == 4
    ):
        return False
    shared = (qweight, scale, minimum)
    if any(elem in x.variables for x in shared) or not scale.dtype == minimum.dtype == value.dtype:
        return False
    writer.line(f"lg_dequantize_int4<Dtype>({', '.join(map(writer.value, shared))}, out);")
    return True
