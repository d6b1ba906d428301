"""Scalar expressions: what a kernel computes at one point of its loops.

Expressions are interned, so equal ones are one object and common subexpressions are shared. A value
of a narrow float can be loaded, stored, selected and cast; arithmetic is on its cast to float32.
Anything may be evaluated anywhere, so a load that must not happen carries a mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from legato._util.interning import InternTable
from legato.ir import dim, dtypes
from legato.ir.dim import Atom, Size
from legato.ir.dtypes import DType
from legato.loops.index import Variable

Number: TypeAlias = bool | int | float | complex


@dataclass(frozen=True)
class Slot:
    """One of a kernel's buffer arguments."""

    name: str
    dtype: DType


class Expr:
    """`op` applied to `args`. Loads and indices have a `position`; `detail` is the op's own."""

    __slots__ = (
        "__weakref__", "args", "children", "detail", "dtype", "op", "position", "serial",
        "variables",
    )  # fmt: skip
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    position: Size
    detail: Any
    #: `args`, and the expressions inside `position`.
    children: tuple[Expr, ...]
    #: The loop variables that the value depends on.
    variables: frozenset[Atom]
    serial: int

    def __new__(
        cls, op: str, dtype: DType, *args: Expr, position: Size = 0, detail: Hashable = None
    ) -> Expr:
        def make() -> Expr:
            self = object.__new__(cls)
            self.op, self.dtype, self.args = op, dtype, args
            self.position, self.detail, self.serial = position, detail, next(_SERIALS)
            self.children = args + computed_in(position)
            self.variables = dim.variables(position).union(*(arg.variables for arg in args))
            if op == "reduce":
                self.variables -= self.detail.over
            return self

        return _EXPRESSIONS.get((op, dtype, args, position, detail), make)

    def _lift(self, other: Expr | Number) -> Expr:
        return other if isinstance(other, Expr) else literal(other, self.dtype)

    def __add__(self, other: Expr | Number) -> Expr:
        return infix("+", self, self._lift(other))

    def __sub__(self, other: Expr | Number) -> Expr:
        return infix("-", self, self._lift(other))

    def __mul__(self, other: Expr | Number) -> Expr:
        return infix("*", self, self._lift(other))

    def __truediv__(self, other: Expr | Number) -> Expr:
        return infix("/", self, self._lift(other))

    def __rtruediv__(self, other: Number) -> Expr:
        return self._lift(other) / self

    def __neg__(self) -> Expr:
        if is_complex(self):
            return make_complex(-real(self), -imag(self))
        return Expr("negate", self.dtype, self)

    def __and__(self, other: Expr) -> Expr:
        if self is TRUE or other is TRUE or self is other:
            return other if self is TRUE else self
        return infix("&", self, other)

    def __or__(self, other: Expr) -> Expr:
        return infix("|", self, other)

    def __invert__(self) -> Expr:
        return Expr("invert", self.dtype, self)

    def __lt__(self, other: Expr | Number) -> Expr:
        return compare("<", self, self._lift(other))

    def __le__(self, other: Expr | Number) -> Expr:
        return compare("<=", self, self._lift(other))

    def __gt__(self, other: Expr | Number) -> Expr:
        return compare("<", self._lift(other), self)

    def __ge__(self, other: Expr | Number) -> Expr:
        return compare("<=", self._lift(other), self)

    def equals(self, other: Expr | Number) -> Expr:
        other = self._lift(other)
        if is_complex(self):
            return real(self).equals(real(other)) & imag(self).equals(imag(other))
        return compare("==", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value; use select")


_EXPRESSIONS: InternTable[Expr] = InternTable()
_SERIALS = itertools.count()


@dataclass(frozen=True)
class Reduction:
    """The detail of a reduce expression: "sum", "prod", "max" or "min", and what it runs over."""

    kind: str
    over: frozenset[Atom]


class Computed(Atom):
    """A part of an index that comes from data. Where it is used unmasked, it is below `extent`."""

    def __init__(self, expr: Expr, extent: Size) -> None:
        high = max(dim.bounds(extent)[1] - 1, 0)
        super().__init__(f"~{expr.serial:012}<{dim.key(extent)}>", 0, high, expr.variables)
        self.expr = expr
        self.extent = extent

    def ceiling(self) -> Size:
        return self.extent - 1


def computed_in(position: Size) -> tuple[Expr, ...]:
    return tuple(atom.expr for atom in dim.atoms(position) if isinstance(atom, Computed))


def is_size(atom: Atom) -> bool:
    """Whether `atom` is known before the kernel runs."""
    return not atom.variables and not computed_in(dim.from_atom(atom))


def is_complex(x: Expr) -> bool:
    return dtypes.kind(x.dtype) == "complex"


def literal(value: Number, dtype: DType) -> Expr:
    if dtypes.kind(dtype) == "complex":
        part = dtypes.real_of(dtype)
        return make_complex(literal(value.real, part), literal(value.imag, part))
    # Held as bytes, so that NaN equals itself and -0.0 differs from 0.0.
    return Expr("literal", dtype, detail=np.array(value, dtype).tobytes())


def literal_value(x: Expr) -> Any:
    return np.frombuffer(x.detail, x.dtype)[0].item()


TRUE = literal(True, dtypes.bool_)


def index_value(position: Size) -> Expr:
    return Expr("index", dtypes.int64, position=position)


def as_index(x: Expr, extent: Size) -> Size:
    return dim.from_atom(Computed(x, extent))


def not_negative(position: Size) -> Expr:
    return (
        TRUE if dim.at_least(position, 0) else Expr("not_negative", dtypes.bool_, position=position)
    )


def within(position: Size, extent: Size) -> Expr:
    return not_negative(position) & not_negative(extent - 1 - position)


def load(slot: Slot, offset: Size, mask: Expr = TRUE) -> Expr:
    """The element at `offset`, or zero where `mask` is false."""
    return Expr("load", slot.dtype, mask, position=offset, detail=slot)


def checked(valid: Expr, mask: Expr) -> Expr:
    """`valid`. Evaluating it sets the error flag where it is false and `mask` is true."""
    return Expr("check", dtypes.bool_, valid, mask)


def named(name: str, dtype: DType) -> Expr:
    """A value that the surrounding code defines."""
    return Expr("named", dtype, detail=name)


def reduce(kind: str, body: Expr, over: Iterable[Variable]) -> Expr:
    return Expr("reduce", body.dtype, body, detail=Reduction(kind, frozenset(over)))


def call(function: str, *args: Expr) -> Expr:
    """A function of C's math library, or `lg_*` from `scalar.h`, without its type suffix."""
    return Expr("call", args[0].dtype, *args, detail=function)


def compare(operator: str, a: Expr, b: Expr) -> Expr:
    return Expr("compare", dtypes.bool_, a, b, detail=operator)


def infix(operator: str, a: Expr, b: Expr) -> Expr:
    if not is_complex(a):
        return Expr("infix", a.dtype, a, b, detail=operator)
    p, q, r, s = real(a), imag(a), real(b), imag(b)
    if operator == "*":
        return make_complex(p * r - q * s, p * s + q * r)
    if operator == "/":
        return _complex_quotient(a, b)
    return make_complex(infix(operator, p, r), infix(operator, q, s))


def _complex_quotient(a: Expr, b: Expr) -> Expr:
    p, q, r, s = real(a), imag(a), real(b), imag(b)
    one = literal(1, p.dtype)
    # Scaling by the divisor's larger part, which may be infinite, keeps its squares in range.
    scale = call("fmax", call("fabs", r), call("fabs", s))
    r, s = (
        select(call("fabs", x).equals(scale), call("copysign", one, x), x / scale) for x in (r, s)
    )
    # Halving a large dividend does the same for the sums.
    half = select(call("fmax", call("fabs", p), call("fabs", q)) > 1, one * 0.5, one)
    u, v, norm = p * half, q * half, (r * r + s * s)
    parts = (x / norm / scale / half for x in (u * r + v * s, v * r - u * s))
    return select(b.equals(0), make_complex(p / scale, q / scale), make_complex(*parts))


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition is TRUE or (a is b and all(x.op != "check" for x in walk([condition]))):
        return a
    if a.op == "load" and a.args[0] is condition and b.op == "literal" and not any(b.detail):
        return a
    return Expr("select", a.dtype, condition, a, b)


def rarely(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`select`, for a condition that seldom holds. `a` may be computed only where it does."""
    chosen = select(condition, a, b)
    return Expr("select", a.dtype, *chosen.args, detail="rarely") if chosen is not a else a


def make_complex(re: Expr, im: Expr) -> Expr:
    return Expr("complex", dtypes.complex_of(re.dtype), re, im)


def real(x: Expr) -> Expr:
    return _part(x, 0) if is_complex(x) else x


def imag(x: Expr) -> Expr:
    return _part(x, 1) if is_complex(x) else literal(0, x.dtype)


def _part(x: Expr, which: int) -> Expr:
    if x.op == "complex":
        return x.args[which]
    return Expr("part", dtypes.real_of(x.dtype), x, detail=("re", "im")[which])


def widen(x: Expr) -> Expr:
    """`x` in float32 if it is a narrower float."""
    if not dtypes.is_narrow(x.dtype):
        return x
    if x.op == "literal":
        return literal(float(literal_value(x)), dtypes.float32)
    return Expr("cast", dtypes.float32, x)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype == dtype:
        return x
    x = widen(x)
    if dtype == dtypes.bool_:
        return ~x.equals(0)
    if dtypes.kind(dtype) == "complex":
        part = dtypes.real_of(dtype)
        return make_complex(cast(real(x), part), cast(imag(x), part))
    if dtypes.is_narrow(dtype):
        return _narrow(cast(x, dtypes.float32), dtype)
    return x if x.dtype == dtype else Expr("cast", dtype, x)


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The bits of `x` as a real number of the same width."""
    return x if x.dtype == dtype else Expr("bitcast", dtype, x)


# float32 has over twice the bits of a half type, so rounding these twice does no harm.
_HALF_ARITHMETIC = {"+": "lg_add", "-": "lg_subtract", "*": "lg_multiply"}


def _narrow(x: Expr, dtype: DType) -> Expr:
    """`x` rounded to a narrow float, not by way of float32 where that gives the same bits."""

    def exact(y: Expr) -> Expr | None:
        if y.op == "literal" and widen(short := literal(literal_value(y), dtype)) is y:
            return short
        return y.args[0] if y.op == "cast" and y.args[0].dtype == dtype else None

    with np.errstate(over="ignore"):
        whole, parts = exact(x), [part for part in map(exact, x.args[-2:]) if part is not None]
    if whole is not None:
        return whole
    if len(parts) == 2 and x.op == "select":
        return select(x.args[0], *parts)
    if (
        len(parts) == 2
        and x.op == "infix"
        and x.detail in _HALF_ARITHMETIC
        and dtypes.is_half(dtype)
    ):
        return call(_HALF_ARITHMETIC[x.detail], *parts)
    return Expr("cast", dtype, x)


def maximum(a: Expr, b: Expr) -> Expr:
    """The larger, or NaN if either is."""
    return select((a > b) | ~a.equals(a) if dtypes.is_inexact(a.dtype) else a > b, a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return select((a < b) | ~a.equals(a) if dtypes.is_inexact(a.dtype) else a < b, a, b)


COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": Expr.__add__,
    "prod": Expr.__mul__,
    "max": maximum,
    "min": minimum,
}


# That dtype has no infinity.
_E4M3_MAX = 448.0


def identity(kind: str, dtype: DType) -> Number:
    """What a reduction of `kind` starts from."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtypes.kind(dtype) == "int":
        return int(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)
    if dtypes.kind(dtype) == "bool":
        return kind == "min"
    bound = _E4M3_MAX if dtype == dtypes.float8_e4m3fn else np.inf
    return -bound if kind == "max" else bound


def walk(roots: Iterable[Expr], known: Container[Expr] = (), *, rare: bool = True) -> list[Expr]:
    """Everything `roots` need, operands first. Does not enter or list what is `known`.

    Without `rare`, it also leaves out what only the seldom side of a `rarely` needs.
    """
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            order.append(expr)
        elif expr not in seen and expr not in known:
            seen.add(expr)
            stack.append((expr, True))
            skips = not rare and expr.op == "select" and expr.detail
            children = expr.args[::2] if skips else expr.children
            stack.extend((child, False) for child in reversed(children))
    return order


class Substitution:
    """Replaces loop variables, whole expressions and buffers, and simplifies again."""

    def __init__(
        self,
        values: Mapping[Variable, Size],
        expressions: Mapping[Expr, Expr] | None = None,
        slots: Mapping[Slot, Slot] | None = None,
    ) -> None:
        self._values: dict[Atom, Size] = dict(values.items())
        self._done = dict(expressions or {})
        self._slots = slots or {}

    def slot(self, slot: Slot) -> Slot:
        return self._slots.get(slot, slot)

    def index(self, position: Size) -> Size:
        def lookup(atom: Atom) -> Size | None:
            if isinstance(atom, Computed):
                return as_index(self.expr(atom.expr), atom.extent)
            return self._values.get(atom)

        return dim.replace(position, lookup)

    def expr(self, root: Expr) -> Expr:
        for x in walk([root], self._done):
            args = (self._done[arg] for arg in x.args)
            detail = self.slot(x.detail) if x.op == "load" else x.detail
            if isinstance(detail, Reduction):
                over = (dim.variables(self.index(dim.from_atom(v))) for v in detail.over)
                detail = Reduction(detail.kind, frozenset().union(*over))
            self._done[x] = Expr(
                x.op, x.dtype, *args, position=self.index(x.position), detail=detail
            )
        return self._done[root]
