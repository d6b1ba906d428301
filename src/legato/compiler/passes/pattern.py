"""Matching patterns in the graph. A rewrite rule is a pattern, and a function of what it binds.

    x = var("x")
    Rules([(x * 1, lambda x: x), (op("negative", op("negative", x)), lambda x: x)])

A pattern is found at its last node, by looking back through operands. Where it fits in several
ways, as a sum does in both orders, each is tried until the function gives something but None.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from legato.compiler.passes.constants import scalar_of
from legato.ir import dtypes
from legato.ir.graph import Node, Op, Value
from legato.ops.core.apply import operands_by_name
from legato.ops.core.conversion import cast_p
from legato.ops.core.dtype_info import finfo

Bindings: TypeAlias = Mapping[str, Any]
Operand: TypeAlias = "Pattern | float | None"

_COMMUTATIVE = ("add", "multiply")


@dataclass(frozen=True)
class Context:
    #: How often each value is used, for `Pattern.used_once`. One that is not listed counts as once.
    uses: Mapping[Value, int] = field(default_factory=dict)
    #: Whether an op is found behind conversions between floats. A variable then stands for what
    #: was widened, but never for what was rounded.
    ignores_casts: bool = False


@dataclass(frozen=True, eq=False)
class Pattern:
    #: For a value and the names bound so far, each way that it fits: what `named` would bind, and
    #: the names bound then.
    fits: Callable[[Any, Bindings, Context], Iterable[tuple[Any, Bindings]]]
    #: The ops that its last node may have, or None for any.
    roots: frozenset[str] | None = None

    def named(self, name: str) -> Pattern:
        """Binds what fits. A name that comes twice in a pattern must be the same both times."""
        return self._then(
            lambda found, bound, _: (
                {**bound, name: found} if bound.get(name, found) == found else None
            )
        )

    def each(self, name: str) -> Pattern:
        """Adds what fits to the tuple `name`."""
        return self._then(lambda found, bound, _: {**bound, name: (*bound.get(name, ()), found)})

    def node(self, name: str) -> Pattern:
        """Binds the node that made what fits."""
        return self._then(lambda found, bound, _: {**bound, name: found.node})

    def when(self, holds: Callable[[Any], object]) -> Pattern:
        return self._then(lambda found, bound, _: bound if holds(found) else None)

    def used_once(self) -> Pattern:
        return self._then(lambda found, bound, at: bound if at.uses.get(found, 1) == 1 else None)

    def _then(self, step: Callable[[Any, Bindings, Context], Bindings | None]) -> Pattern:
        def fits(value: Any, bound: Bindings, at: Context) -> Iterator[tuple[Any, Bindings]]:
            for found, inner in self.fits(value, bound, at):
                if (result := step(found, inner, at)) is not None:
                    yield found, result

        return Pattern(fits, self.roots)

    def __or__(self, other: Pattern) -> Pattern:
        roots = None if self.roots is None or other.roots is None else self.roots | other.roots
        return Pattern(lambda *args: itertools.chain(self.fits(*args), other.fits(*args)), roots)

    def __add__(self, other: Operand) -> Pattern:
        return op("add", self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return op("subtract", self, other)

    def __mul__(self, other: Operand) -> Pattern:
        return op("multiply", self, other)

    def __truediv__(self, other: Operand) -> Pattern:
        return op("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Pattern:
        return op("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__


def _behind_casts(value: Value, *, only_widening: bool = False) -> Value:
    while value.node and value.node.op is cast_p:
        source, result = value.node.inputs[0].type.dtype, value.type.dtype
        is_float = dtypes.kind(source) == dtypes.kind(result) == "float"
        # A rounding to float8 is too coarse to overlook.
        is_coarse = not {source, result}.isdisjoint(dtypes.FLOAT8)
        if not is_float or is_coarse or (only_widening and source.itemsize >= result.itemsize):
            break
        value = value.node.inputs[0]
    return value


def _anything(value: Value | None, bound: Bindings, at: Context) -> list[tuple[Any, Bindings]]:
    if value is None:
        return []
    return [(_behind_casts(value, only_widening=True) if at.ignores_casts else value, bound)]


def _scalar(value: Value | None, bound: Bindings, at: Context) -> list[tuple[Any, Bindings]]:
    found = value and scalar_of(value)
    return [] if found is None else [(found, bound)]


#: Any value.
ANY = Pattern(_anything)
#: An optional operand that was left out.
ABSENT = Pattern(lambda value, bound, _: [(None, bound)] * (value is None))
#: One element that is known while tracing, as a float.
NUMBER = Pattern(_scalar)


def var(name: str) -> Pattern:
    return ANY.named(name)


def optional(name: str) -> Pattern:
    """An optional operand, or None."""
    return (ANY | ABSENT).named(name)


def near(number: float) -> Pattern:
    """`number`, as well as the dtype of the constant can hold it."""

    def is_near(value: Value) -> bool:
        found, dtype = scalar_of(value), value.type.dtype
        rounding = 2 * float(finfo(dtype).eps) if dtypes.kind(dtype) == "float" else 0
        return found is not None and math.isclose(found, number, rel_tol=rounding)

    return ANY.when(is_near)


def _as_pattern(operand: Operand) -> Pattern:
    if operand is None or isinstance(operand, Pattern):
        return operand or ABSENT
    is_exact = float(2 * operand).is_integer()
    return NUMBER.when(lambda found: found == operand) if is_exact else near(operand)


def op(
    kinds: Op | str | tuple[Op | str, ...], /, *operands: Operand, **by_name: Operand
) -> Pattern:
    """The result of one of these ops. Its operands are given in order, or some of them by name."""
    listed = kinds if isinstance(kinds, tuple) else (kinds,)
    names = frozenset(kind if isinstance(kind, str) else kind.name for kind in listed)
    patterns = [*map(_as_pattern, (*operands, *by_name.values()))]

    def orders(node: Node) -> Sequence[Iterable[Value | None]]:
        if by_name or not operands:
            given = operands_by_name(node.op, node.inputs, node.params) if by_name else {}
            return [[given[name] for name in by_name]]
        if len(node.inputs) != len(operands):
            return []
        return [node.inputs, node.inputs[::-1]][: 1 + (node.op.name in _COMMUTATIVE)]

    def fits(value: Value | None, bound: Bindings, at: Context) -> Iterator[tuple[Any, Bindings]]:
        value = _behind_casts(value) if value and at.ignores_casts else value
        if value and value.node and value.node.op.name in names and len(value.node.outputs) == 1:
            for inputs in orders(value.node):
                for result in _all_fit(list(zip(patterns, inputs, strict=True)), bound, at):
                    yield value, result

    return Pattern(fits, names)


def _all_fit(pairs: list[tuple[Pattern, Any]], bound: Bindings, at: Context) -> Iterator[Bindings]:
    if not pairs:
        yield bound
        return
    (pattern, value), *rest = pairs
    for _, inner in pattern.fits(value, bound, at):
        yield from _all_fit(rest, inner, at)


def repeated(step: Callable[[Pattern], Pattern], innermost: Pattern, most: int) -> Pattern:
    """`innermost` under `step` up to `most` times. More are tried before fewer."""
    pattern = innermost
    for _ in range(most):
        pattern = step(pattern) | innermost
    return pattern


def find(pattern: Pattern, value: Value, at: Context | None = None) -> Bindings | None:
    """What `pattern` binds, in the first way that it fits."""
    return next((bound for _, bound in pattern.fits(value, {}, at or Context())), None)


class Rules:
    """Patterns, each with a function that takes by name what it needs of the bindings.

    Most rules keep every bit of the result. Those that do not must say so, and then find their ops
    behind casts too. The compiler never applies them: `extend.recognize` opts in.
    """

    def __init__(
        self, rules: Iterable[tuple[Pattern, Callable[..., Any]]], *, changes_rounding: bool = False
    ) -> None:
        self.changes_rounding = changes_rounding
        self._by_op = defaultdict[str, list[tuple[Pattern, Callable[..., Any], set[str]]]](list)
        for pattern, function in rules:
            assert pattern.roots, "a rule's pattern must end in an op"
            for name in pattern.roots:
                self._by_op[name].append(
                    (pattern, function, {*inspect.signature(function).parameters})
                )

    def apply(
        self,
        value: Value,
        uses: Mapping[Value, int] | None = None,
        present: Callable[[Any], Any] = lambda found: found,
        **extras: Any,
    ) -> Any:
        """The result of the first rule that has one. Each binding goes through `present`."""
        node = (_behind_casts(value) if self.changes_rounding else value).node
        for pattern, function, wanted in self._by_op.get(node.op.name, ()) if node else ():
            for _, bound in pattern.fits(value, {}, Context(uses or {}, self.changes_rounding)):
                given = {name: present(x) for name, x in bound.items() if name in wanted}
                given |= {name: x for name, x in extras.items() if name in wanted}
                if (result := function(**given)) is not None:
                    return result
        return None
