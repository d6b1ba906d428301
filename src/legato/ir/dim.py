"""Symbolic integers: canonical polynomials over named sizes, floor divisions, minima and maxima.

Loop indices are the same polynomials over a few more atoms (see `loops.index`). There is no atom
for a remainder: `a % b` is `a - a // b * b`, so splitting an index and joining it again cancels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import NoReturn, TypeAlias

from legato._util.errors import ArgumentError, ShapeError, TraceError
from legato._util.source import called_by_user


class Atom:
    """A factor that polynomial arithmetic does not look into. Equal keys mean equal atoms."""

    def __init__(
        self, key: str, low: float, high: float, variables: frozenset[Atom] = frozenset()
    ) -> None:
        self.key = key
        self.low = low
        self.high = high
        #: The loop variables that the value depends on.
        self.variables = variables

    #: The polynomials inside the atom.
    operands: tuple[Size, ...] = ()

    def rebuild(self, *operands: Size) -> Size:
        """The same function of other operands."""
        return from_atom(self)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        value = self.rebuild(*(evaluate(operand, sizes) for operand in self.operands))
        assert isinstance(value, int), f"{self} is not a function of sizes alone"
        return value

    def ceiling(self) -> Size | None:
        """An upper bound in terms of sizes, where that says more than `high`."""
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


Monomial: TypeAlias = tuple[Atom, ...]


class Symbol(Atom):
    """A named size, divided by the number it is declared a multiple of."""

    def __init__(self, name: str, least: int, most: int | None, multiple_of: int) -> None:
        high = math.inf if most is None else most // multiple_of
        super().__init__(f"{name!r}[{least}:{most}:{multiple_of}]", -(-least // multiple_of), high)
        self.name, self.least, self.most, self.multiple_of = name, least, most, multiple_of

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        return sizes[self.name] // self.multiple_of

    def __repr__(self) -> str:
        return self.name if self.multiple_of == 1 else f"({self.name}/{self.multiple_of})"


class Quotient(Atom):
    """Floor division by a positive value. A divisor of 0 (an empty axis) counts as 1.

    A `strict` one is a user's, made outside any trace. There a divisor of 0 is an error, which each
    program that uses it must guard against.
    """

    def __init__(self, top: Size, bottom: Size, strict: bool = False) -> None:
        (low, high), (least, most) = bounds(top), bounds(bottom)
        least = max(least, 1)
        super().__init__(
            f"({key(top)})//{'!' * strict}({key(bottom)})",
            _bound_quotient(low, least if low < 0 else max(most, 1)),
            _bound_quotient(high, least) if high >= 0 else -1,
            variables(top) | variables(bottom),
        )
        self.operands, self.strict = (top, bottom), strict

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        top, bottom = evaluate(self.operands[0], sizes), evaluate(self.operands[1], sizes)
        if self.strict and not bottom:
            raise ShapeError(zero_divisor(*self.operands))
        return top // max(bottom, 1)

    def rebuild(self, *operands: Size) -> Size:
        return floordiv(*operands)

    def __repr__(self) -> str:
        top, bottom = (f"({x})" if " " in x or "*" in x else x for x in map(str, self.operands))
        return f"({top} // {bottom})"


class Extremum(Atom):
    """The minimum or maximum of two values."""

    def __init__(self, name: str, a: Size, b: Size) -> None:
        a, b = sorted((a, b), key=key)
        pick = min if name == "min" else max
        low, high = (pick(pair) for pair in zip(bounds(a), bounds(b), strict=True))
        super().__init__(f"{name}({key(a)},{key(b)})", low, high, variables(a) | variables(b))
        self.name = name
        self.operands = (a, b)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        a, b = evaluate(self.operands[0], sizes), evaluate(self.operands[1], sizes)
        return min(a, b) if self.name == "min" else max(a, b)

    def rebuild(self, *operands: Size) -> Size:
        return (minimum if self.name == "min" else maximum)(*operands)

    def ceiling(self) -> Size | None:
        symbolic = (x for x in self.operands if isinstance(x, Dim))
        return next(symbolic) if self.name == "min" else None

    def __repr__(self) -> str:
        return f"{self.name}({self.operands[0]}, {self.operands[1]})"


class PowerOfTwo(Atom):
    """The least power of two that is not below a size."""

    def __init__(self, least: Size) -> None:
        low, high = (x if x == math.inf else power_of_two(int(max(x, 1))) for x in bounds(least))
        super().__init__(f"pow2({key(least)})", low, high)  # type: ignore[arg-type]
        self.operands = (least,)

    def rebuild(self, *operands: Size) -> Size:
        return power_of_two(*operands)

    def __repr__(self) -> str:
        return f"pow2({self.operands[0]})"


class Dim:
    """A size that is known only when the program runs.

    `Dim("n", min=1, max=200, multiple_of=8)` names one. Arithmetic with integers and other sizes
    gives new ones. A comparison gives a bool if the declared bounds decide it, and else raises.
    """

    __slots__ = ("key", "terms")
    terms: dict[Monomial, int]
    key: str

    def __init__(
        self, name: str, min: int = 0, max: int | None = None, multiple_of: int = 1
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"Dim: the name must be a non-empty string, not {name!r}")
        if not all(isinstance(x, Integral) for x in (min, max or 0, multiple_of)):
            raise ArgumentError(f"Dim {name!r}: min, max and multiple_of must be integers")
        if min < 0 or multiple_of < 1 or (max is not None and max - max % multiple_of < min):
            raise ArgumentError(
                f"Dim {name!r}: no size has min={min}, max={max}, multiple_of={multiple_of}"
            )
        symbol = Symbol(name, int(min), None if max is None else int(max), int(multiple_of))
        self._fill({(symbol,): symbol.multiple_of})

    def _fill(self, terms: Mapping[Monomial, int]) -> None:
        named = sorted(
            [("*".join([atom.key for atom in term]), term, n) for term, n in terms.items()]
        )
        self.terms = {term: factor for _, term, factor in named}
        self.key = "+".join([f"{factor}*{name}" for name, _, factor in named])

    def __add__(self, other: Size) -> Size:
        if type(other) is int and other == 0:
            return self
        if not is_size(other):
            return _not_a_size(self, other)
        total = dict(self.terms)
        for term, factor in terms(other).items():
            total[term] = total.get(term, 0) + factor
        return from_terms(total)

    def __mul__(self, other: Size) -> Size:
        if type(other) is int:
            return self if other == 1 else from_terms({t: n * other for t, n in self.terms.items()})
        if not is_size(other):
            return _not_a_size(self, other)
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                term = tuple(sorted(left + right, key=lambda atom: atom.key))
                total[term] = total.get(term, 0) + a * b
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if is_size(other) else _not_a_size(self, other)

    def __rsub__(self, other: Size) -> Size:
        return -self + other if is_size(other) else _not_a_size(self, other)

    def __floordiv__(self, other: Size) -> Size:
        return _python_floordiv(self, other) if is_size(other) else _not_a_size(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _python_floordiv(other, self) if is_size(other) else _not_a_size(self, other)

    def __mod__(self, other: Size) -> Size:
        if not is_size(other):
            return _not_a_size(self, other)
        return self - _python_floordiv(self, other) * other

    def __rmod__(self, other: Size) -> Size:
        if not is_size(other):
            return _not_a_size(self, other)
        return other - _python_floordiv(other, self) * self

    def __pow__(self, other: int) -> Size:
        whole = isinstance(other, int) and other >= 0
        return product([self] * other) if whole else self.__truediv__(other)

    def __truediv__(self, other: object) -> Size:
        return _not_a_size(self, 0.0 if is_size(other) else other)

    __rtruediv__ = __truediv__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dim | Integral):
            return NotImplemented
        size = other if isinstance(other, Dim) else int(other)
        if same(self, size) or differ(self, size):
            return same(self, size)
        _undecided(f"{self} == {other}")

    def __ge__(self, other: Size) -> bool:
        return _decide(self, other, 0, f"{self} >= {other}")

    def __gt__(self, other: Size) -> bool:
        return _decide(self, other, 1, f"{self} > {other}")

    def __le__(self, other: Size) -> bool:
        return _decide(other, self, 0, f"{self} <= {other}")

    def __lt__(self, other: Size) -> bool:
        return _decide(other, self, 1, f"{self} < {other}")

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        raise TraceError(
            f"the size {self} is dynamic, so it has no Python value while tracing; "
            "use lg.asarray(size) to compute with it, or lg.fori_loop to loop over it"
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = []
        for term, factor in sorted(self.terms.items(), key=lambda item: not item[0]):
            names = []
            for atom in term:
                if isinstance(atom, Symbol) and factor % atom.multiple_of == 0:
                    factor //= atom.multiple_of
                    names.append(atom.name)
                else:
                    names.append(repr(atom))
            if abs(factor) != 1 or not names:
                names.insert(0, str(abs(factor)))
            parts.append(("- " if factor < 0 else "+ ") + "*".join(names))
        return " ".join(parts).removeprefix("+ ")


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def is_size(value: object) -> bool:
    return isinstance(value, int | Dim | Integral)


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): int(size)} if size else {}


def from_terms(parts: Mapping[Monomial, int]) -> Size:
    kept = {term: factor for term, factor in parts.items() if factor}
    if not any(kept):
        return kept.get((), 0)
    dim = Dim.__new__(Dim)
    dim._fill(kept)
    return dim


def from_atom(atom: Atom) -> Size:
    return from_terms({(atom,): 1})


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom in `size`, inner ones first."""
    for term in terms(size):
        for atom in term:
            for operand in atom.operands:
                yield from atoms(operand)
            yield atom


def variables(size: Size) -> frozenset[Atom]:
    return frozenset().union(*(atom.variables for term in terms(size) for atom in term))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    if not isinstance(size, Dim):
        return size
    total = 0
    for term, factor in size.terms.items():
        for atom in term:
            factor *= atom.evaluate(sizes)
        total += factor
    return total


def evaluator(sizes: Mapping[str, int]) -> Callable[[Size], int]:
    """`evaluate`, remembering its answers: the layers of a model ask for the same few."""
    known: dict[str, int] = {}

    def value_of(size: Size) -> int:
        if not isinstance(size, Dim):
            return size
        if size.key not in known:
            known[size.key] = evaluate(size, sizes)
        return known[size.key]

    return value_of


def replace(size: Size, lookup: Callable[[Atom], Size | None]) -> Size:
    """`size` with each atom that `lookup` answers for replaced, at any depth, and simplified."""

    def visit(atom: Atom) -> Size:
        found = lookup(atom)
        if found is not None:
            return found
        inner = tuple(replace(operand, lookup) for operand in atom.operands)
        return from_atom(atom) if same_shape(inner, atom.operands) else atom.rebuild(*inner)

    total: Size = 0
    for term, factor in terms(size).items():
        total = total + product(map(visit, term)) * factor
    return total


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are provably equal. Unlike `==`, never raises."""
    return a == b if type(a) is type(b) is int else key(a) == key(b)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are provably unequal."""
    return at_least(a, b + 1) or at_least(b, a + 1)


def bounds(size: Size) -> tuple[float, float]:
    """Numbers that `size` lies between, either of which may be infinite."""
    total_low: float = 0
    total_high: float = 0
    for term, factor in terms(size).items():
        low: float = factor
        high: float = factor
        for atom in term:
            corners = [x * y if x and y else 0 for x in (low, high) for y in (atom.low, atom.high)]
            low, high = min(corners), max(corners)
        total_low += low
        total_high += high
    return total_low, total_high


def at_least(a: Size, b: Size) -> bool:
    """Whether `a >= b` is provable."""
    slack = a - b
    if type(slack) is int:
        return slack >= 0
    if bounds(slack)[0] >= 0:
        return True
    # Put each subtracted atom at its ceiling: `n - 1 - i` is then seen to be at least 0.
    worst: Size = 0
    for term, factor in terms(slack).items():
        lowered = factor < 0 and all(atom.low >= 0 for atom in term)
        ceilings = [atom.ceiling() if lowered else None for atom in term]
        factors = (from_atom(x) if c is None else c for x, c in zip(term, ceilings, strict=True))
        worst = worst + product(factors) * factor
    return bounds(worst)[0] >= 0


def minimum(a: Size, b: Size) -> Size:
    return b if at_least(a, b) else a if at_least(b, a) else from_atom(Extremum("min", a, b))


def maximum(a: Size, b: Size) -> Size:
    match list(terms(a).items()), b:
        case [((), shift), ((Extremum(name="max", operands=operands),), 1)], int():
            # max(max(x, 0) - 1, 0) is max(x - 1, 0).
            for floor, x in (operands, operands[::-1]):
                if isinstance(floor, int) and floor + shift <= b:
                    return maximum(x + shift, b)
    return a if at_least(a, b) else b if at_least(b, a) else from_atom(Extremum("max", a, b))


def power_of_two(least: Size) -> Size:
    if isinstance(least, int):
        return 1 << max(least - 1, 0).bit_length()
    atom = PowerOfTwo(least)
    return int(atom.low) if atom.low == atom.high else from_atom(atom)


def is_dynamic_power_of_two(size: Size) -> bool:
    match list(terms(size).items()):
        case [((PowerOfTwo(),), 1)]:
            return True
    return False


def ceildiv(top: Size, bottom: Size) -> Size:
    return floordiv(top + bottom - 1, bottom)


def floordiv(top: Size, bottom: Size) -> Size:
    """`top // bottom` for a divisor that is not negative, simplified with what bounds are known."""
    if not isinstance(bottom, Dim):
        if bottom <= 1:
            return top
        if not isinstance(top, Dim):
            return top // bottom
    whole, rest = _long_division(top, bottom)
    settled = _settled_quotient(rest, bottom)
    if settled is not None:
        return whole + settled
    if len(terms(bottom)) > 1:
        return from_atom(Quotient(top, bottom))
    if isinstance(bottom, int):
        # In (9 * i + j) // 10, as in a relative-position shift, 10 * i leaves the small j - i.
        nearly = from_terms(
            {term: 1 for term, n in terms(rest).items() if n == bottom - 1 and term}
        )
        settled = _settled_quotient(rest - nearly * bottom, bottom) if terms(nearly) else None
        if settled is not None:
            return whole + nearly + settled
    match list(terms(rest).items()):
        case [((Quotient(operands=(inner, divisor)),), 1)]:
            return whole + floordiv(inner, divisor * bottom)
    for factor in _common_factors(rest, bottom):
        part, left = _long_division(rest, factor)
        settled = _settled_quotient(left, factor)
        if settled is not None:
            return whole + floordiv(part + settled, _long_division(bottom, factor)[0])
    return whole + from_atom(Quotient(rest, bottom))


def _long_division(top: Size, bottom: Size) -> tuple[Size, Size]:
    """(whole, rest) with `top = whole * bottom + rest`."""
    lead, scale = max(terms(bottom).items(), key=lambda item: len(item[0]))
    parts: dict[Monomial, int] = {}
    for term, factor in terms(top).items():
        if (factor % scale == 0 or not term) and all(term.count(x) >= lead.count(x) for x in lead):
            left = list(term)
            for atom in lead:
                left.remove(atom)
            parts[tuple(left)] = factor // scale
    whole = from_terms(parts)
    return whole, top - whole * bottom


def _settled_quotient(top: Size, bottom: Size) -> int | None:
    """`top // bottom`, if it is the same for every value that the two can have."""
    low, high = bounds(top)
    if low == high == 0:
        return 0
    bounded = math.isfinite(low) and math.isfinite(high)
    if isinstance(bottom, int) and bounded and low // bottom == high // bottom:
        return int(low // bottom)
    return 0 if at_least(top, 0) and at_least(bottom - 1, top) else None


def _common_factors(top: Size, bottom: Size) -> list[Size]:
    """Factors of a one-term divisor that divide some term of `top`, the likeliest first."""
    ((lead, scale),) = terms(bottom).items()
    numbers = {math.gcd(factor, scale) for term, factor in terms(top).items() if term} - {1}
    factors = [*sorted(numbers, reverse=True), *map(from_atom, lead)]
    return [factor for factor in factors if not same(factor, bottom)]


def _not_a_size(size: Dim, other: object) -> Size:
    """Leave an operation to the other operand, which may be an array. A float cannot do it."""
    if isinstance(other, float):
        size.__index__()
    return NotImplemented  # type: ignore[no-any-return]


def names_in(sizes: Iterable[Size]) -> set[str]:
    return {atom.name for size in sizes for atom in atoms(size) if isinstance(atom, Symbol)}


def zero_divisor(top: Size, bottom: Size) -> str:
    return f"the size {top} is divided by {bottom}, which is 0"


def _python_floordiv(top: Size, bottom: Size) -> Size:
    """For an operator of `Dim` to call.

    A user's divisor must not be 0. legato's own code divides the size of an empty array by that of
    its empty axis, where any quotient serves.
    """
    top, bottom = (x if isinstance(x, Dim) else int(x) for x in (top, bottom))
    if same(bottom, 0):
        raise ZeroDivisionError("integer division or modulo by zero")
    if at_least(0, bottom):
        top, bottom = -top, -bottom
    elif not at_least(bottom, 0):
        _undecided(f"{bottom} >= 0")
    if isinstance(bottom, Dim) and called_by_user(2) and not at_least(bottom, 1):
        from legato.ir import builder  # It imports this module.

        if builder.current_builder.get() is None:
            return from_atom(Quotient(top, bottom, strict=True))
        builder.require_at_least(bottom, 1, zero_divisor(top, bottom))
    return floordiv(top, bottom)


def _bound_quotient(top: float, bottom: float) -> float:
    return top if math.isinf(top) else 0 if math.isinf(bottom) else top // bottom


def key(size: Size) -> str:
    """A spelling that two sizes share exactly when they are the same polynomial."""
    return size.key if isinstance(size, Dim) else str(size)


def _decide(a: Size, b: Size, margin: int, question: str) -> bool:
    if not (is_size(a) and is_size(b)):
        return NotImplemented  # type: ignore[no-any-return]
    if at_least(a, b + margin):
        return True
    if at_least(b + margin - 1, a):
        return False
    _undecided(question)


def _undecided(question: str) -> NoReturn:
    raise TraceError(
        f"whether {question} is not known until the program runs; "
        "branch with lg.cond on lg.asarray(size), or bound the size with lg.Dim(min=, max=)"
    )
