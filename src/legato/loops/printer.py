"""Prints scalar expressions as statements in the common ground of C and CUDA C++.

The code relies on `scalar.h`, and on `idx` and `uidx` naming the signed and unsigned index types.
No text that a user chose reaches it: buffers, sizes and temporaries are numbered.
"""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import resources

from legato.ir import dim, dtypes
from legato.ir.dim import Atom, Size
from legato.ir.dtypes import DType
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Computed, Expr, Slot
from legato.loops.index import Variable
from legato.loops.nest import Store

# GCC analyses integer arithmetic as a tree, which doubles with each `x = x * x`. A value whose tree
# has more leaves than this is made volatile, so that the analysis starts afresh after it.
_MAX_LEAVES = 4096


def with_scalar_header(prelude: str) -> str:
    """A backend's prelude with the text of `scalar.h` in place of the line that includes it."""
    header = resources.files(__package__).joinpath("scalar.h").read_text()
    return prelude.replace('#include "scalar.h"', header)


def c_type(dtype: DType) -> str:
    """The type of a value in a register."""
    return dtypes.short_name(dtype)


def memory_type(dtype: DType) -> str:
    return "u8" if dtype == dtypes.bool_ else dtypes.short_name(dtype)


def from_memory(text: str, dtype: DType) -> str:
    return f"({text} != 0)" if dtype == dtypes.bool_ else text


class Writer:
    """Accumulates the statements of a kernel, computing each expression once in a scope."""

    def __init__(self, depth: int = 1) -> None:
        self.lines: list[str] = []
        #: The sizes that the code refers to, which become its 64-bit arguments, with their names.
        self.sizes: dict[Size, str] = {}
        self.known: ChainMap[Expr, str] = ChainMap()
        self._depth = depth
        self._count = 0
        self._leaves: dict[Expr, int] = {}

    def text(self) -> str:
        return "\n".join(self.lines)

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self._depth -= 1
        self.line("}" + tail)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def locate(self, flat: str, variables: Sequence[Variable]) -> None:
        """Define `variables` as the digits of the row-major position `flat`."""
        for variable in reversed(variables[1:]):
            extent = self.index(variable.extent)
            rest = self.fresh("rest")
            self.line(f"const idx {rest} = (uidx){flat} / (uidx){extent};")
            self.line(f"const idx {variable.name} = {flat} - {rest} * {extent};")
            flat = rest
        if variables:
            self.line(f"const idx {variables[0].name} = {flat};")

    def hoist(self, roots: Iterable[Expr], inner: Iterable[Variable]) -> None:
        """Compute, here, the parts of `roots` that do not depend on the variables `inner`."""
        varying = frozenset(inner)
        for x in ex.walk(roots, self.known, rare=False):
            if x.variables.isdisjoint(varying):
                self.value(x)

    def value(self, root: Expr) -> str:
        """The name of `root`, after any statements that it needs. Reductions must be `known`."""
        for x in ex.walk([root], self.known, rare=False):
            if x.op == "select" and x.detail and x.args[1] not in self.known:
                self.known[x] = self._branch(*x.args)
                continue
            text = self._spell(x)
            if x.op not in ("literal", "named"):
                name = self.fresh("t")
                self.line(f"{self._qualifier(x)} {c_type(x.dtype)} {name} = {text};")
                text = name
            self.known[x] = text
        return self.known[root]

    def _qualifier(self, x: Expr) -> str:
        is_arithmetic = x.op in ("cast", "negate") or (x.op == "infix" and x.detail in "+-*")
        if is_arithmetic and dtypes.kind(x.dtype) == "int":
            leaves = sum(self._leaves.get(arg, 1) for arg in x.args)
            if leaves > _MAX_LEAVES:
                return "volatile"
            self._leaves[x] = leaves
        return "const"

    def _branch(self, condition: Expr, rare: Expr, usual: Expr) -> str:
        name = self.fresh("t")
        self.line(f"{c_type(usual.dtype)} {name} = {self.known[usual]};")
        with self.block(f"if ({self.known[condition]})"):
            self.line(f"{name} = {self.value(rare)};")
        return name

    def store_all(self, stores: Sequence[Store]) -> None:
        """Make `stores`, after everything that any of them reads: one may overwrite an input."""
        assignments = [
            self.guarded(s.mask, f"{self.element(s.slot, s.offset)} = {self.value(s.value)};")
            for s in stores
        ]
        for assignment in assignments:
            self.line(assignment)

    def guarded(self, mask: Expr, statement: str) -> str:
        return statement if mask is TRUE else f"if ({self.value(mask)}) {statement}"

    def element(self, slot: Slot, offset: Size) -> str:
        return f"{slot.name}[{self._sum(offset)}]"

    def combine(self, kind: str, target: str, other: Expr) -> None:
        """Fold `other` into the variable `target`, as a reduction of `kind` does."""
        self.value(other)
        with self.block(""):
            total = ex.COMBINE[kind](ex.named(target, other.dtype), other)
            self.line(f"{target} = {self.value(total)};")

    def index(self, position: Size) -> str:
        """`position` as an operand: in parentheses unless it is one word."""
        text = self._sum(position)
        return text if text.isalnum() else f"({text})"

    def _sum(self, position: Size) -> str:
        parts = []
        for term, factor in sorted(dim.terms(position).items(), key=lambda item: not item[0]):
            names = [self._atom(atom) for atom in term]
            if abs(factor) != 1 or not names:
                names.append(str(abs(factor)))
            parts.append(("- " if factor < 0 else "+ ") + " * ".join(names))
        return " ".join(parts).removeprefix("+ ") or "0"

    def _argument(self, size: Size) -> str:
        return self.sizes.setdefault(size, f"n{len(self.sizes)}")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        if isinstance(atom, Computed):
            return f"(idx){self.value(atom.expr)}"
        if ex.is_size(atom):
            return f"(idx){self._argument(dim.from_atom(atom))}"
        a, b = (self.index(operand) for operand in atom.operands)
        if isinstance(atom, dim.Extremum):
            return f"lg_{atom.name}({a}, {b})"
        if not dim.at_least(atom.operands[1], 1):
            b = f"lg_max({b}, 1)"
        if dim.at_least(atom.operands[0], 0):
            return f"(idx)((uidx){a} / (uidx){b})"
        return f"lg_floordiv({a}, {b})"

    def _spell(self, x: Expr) -> str:
        args = [self.known[arg] for arg in x.args]
        type = c_type(x.dtype)
        # Signed overflow is undefined in C, so integers wrap by way of an unsigned type.
        wrap = f"({'u64' if x.dtype.itemsize == 8 else 'u32'})" * (dtypes.kind(x.dtype) == "int")
        match x.op:
            case "literal":
                return _literal(x)
            case "named":
                return str(x.detail)
            case "index" if isinstance(x.position, dim.Dim) and not (x.variables or x.children):
                # A size used as a value may be far beyond any index, so the host computes it.
                return self._argument(x.position)
            case "index":
                return self._sum(x.position)
            case "not_negative":
                return f"{self._sum(x.position)} >= 0"
            case "load":
                text = from_memory(self.element(x.detail, x.position), x.detail.dtype)
                zero = f"lg_{type}(0, 0)" if ex.is_complex(x) else f"({type})0"
                return text if x.args[0] is TRUE else f"{args[0]} ? {text} : {zero}"
            case "check":
                return f"lg_check({args[0]}, {args[1]}, error_flag, check_id)"
            case "infix" if wrap and x.detail in "+-*":
                return f"({type})({wrap}{args[0]} {x.detail} {wrap}{args[1]})"
            case "infix" | "compare":
                return f"{args[0]} {x.detail} {args[1]}"
            case "negate":
                return f"({type})(0 - {wrap}{args[0]})" if wrap else f"-{args[0]}"
            case "invert":
                return f"!{args[0]}" if x.dtype == dtypes.bool_ else f"({type})~{args[0]}"
            case "call":
                return f"{_function(x.detail, x.dtype)}({', '.join(args)})"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "cast" if dtypes.is_narrow(x.dtype):
                return f"lg_to_{type}({args[0]})"
            case "cast" if dtypes.is_narrow(x.args[0].dtype):
                return f"lg_from_{c_type(x.args[0].dtype)}({args[0]})"
            case "bitcast" if x.dtype in (dtypes.float32, dtypes.float64):
                return f"lg_{type}_of_bits({args[0]})"
            case "bitcast" if x.args[0].dtype in (dtypes.float32, dtypes.float64):
                return f"({type})lg_bits_of_{c_type(x.args[0].dtype)}({args[0]})"
            case "cast" | "bitcast":
                return f"({type}){args[0]}"
            case "complex":
                return f"lg_{type}({args[0]}, {args[1]})"
            case "part":
                return f"{args[0]}.{x.detail}"
        raise AssertionError(f"a {x.op} expression must be scheduled before it is printed")


def binary_function(name: str, dtype: DType, meaning: Callable[[Expr, Expr], Expr]) -> str:
    """The definition of a function of two values, for a hand-written kernel of any dtype."""
    writer, type = Writer(depth=0), c_type(dtype)
    with writer.block(f"LG_FN {type} {name}({type} a, {type} b)"):
        writer.line(f"return {writer.value(meaning(ex.named('a', dtype), ex.named('b', dtype)))};")
    return writer.text() + "\n"


def arithmetic_functions(dtype: DType) -> str:
    """`T`, and `plus`, `minus`, `times` and `over` for it."""
    operators = {"plus": "+", "minus": "-", "times": "*", "over": "/"}
    functions = (
        binary_function(name, dtype, functools.partial(ex.infix, sign))
        for name, sign in operators.items()
    )
    return f"typedef {c_type(dtype)} T;\n" + "".join(functions)


def _function(name: str, dtype: DType) -> str:
    if not name.startswith("lg_"):
        return name + "f" * (dtype == dtypes.float32)
    if dtypes.kind(dtype) == "int":
        return f"{name}_{dtype.kind}64"
    return f"{name}_{c_type(dtype)}"


def _literal(x: Expr) -> str:
    value = ex.literal_value(x)
    type = c_type(x.dtype)
    if dtypes.is_narrow(x.dtype):
        return f"({type}){int.from_bytes(x.detail, 'little'):#06x} /* {value} */"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"({type}){value}" if abs(value) < 2**31 else f"({type}){value % 2**64}ull"
    if math.isfinite(value):
        text = f"{value:.9e}f" if x.dtype == dtypes.float32 else repr(value)
    else:
        text = f"{'-' * (value < 0)}({type}){'LG_NAN' if math.isnan(value) else 'LG_INFINITY'}"
    return f"({text})" if text.startswith("-") else text
