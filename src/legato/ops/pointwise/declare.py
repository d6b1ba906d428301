"""Declaring an elementwise op: one call gives the primitive, its samples and its function."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.dtypes import DType, HostArray, Kind
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import broadcast_index
from legato.ops.core import conversion, rules
from legato.ops.core.apply import apply
from legato.ops.core.arguments import broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.core.replay import replayed

FLOAT: tuple[Kind, ...] = ("float",)
INEXACT: tuple[Kind, ...] = ("float", "complex")
REAL: tuple[Kind, ...] = ("int", "float")
NUMERIC: tuple[Kind, ...] = ("int", "float", "complex")
ORDERED: tuple[Kind, ...] = ("bool", "int", "float")
BITS: tuple[Kind, ...] = ("bool", "int")

#: The cost of a function of the math library, in instructions.
TRANSCENDENTAL = 20


class Elementwise(Protocol):
    def __call__(self, *operands: ArrayLike) -> Array: ...


def elementwise(
    name: str,
    doc: str,
    *,
    reference: Callable[..., Any],
    scalar: Callable[..., Expr],
    approximate: Callable[..., Expr] | None = None,
    derivative: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Any] | None = None,
    kinds: tuple[Kind, ...] = dtypes.KINDS,
    only: DType | None = None,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    domain: tuple[float, float] = (-5.0, 5.0),
    cost: int = 1,
    parameters: Sequence[str] = (),
) -> Elementwise:
    """Define an op whose operands broadcast, and are promoted to one dtype of `kinds`.

    It has as many operands as `scalar` has, which are `x`, or `x1` and `x2`, unless `parameters`
    names them. Integers become float32 if `kinds` lacks them. An internal op that is for `only` one
    dtype is sampled in that alone.
    fp16 and bf16 reach `reference` and `scalar` as float32, and the result is rounded. They get
    `approximate` in place of `scalar`, if there is a cheaper form that is as good after that.

    `derivative` takes the operands and then the result, as arrays, and there is one for each
    operand. An op that it does not suit, such as a linear one, gives `jvp` instead.
    """
    arity = scalar.__code__.co_argcount
    inexact = "int" not in kinds and "float" in kinds

    def infer(*operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        if dtypes.kind(dtype) not in kinds or any(x.dtype != dtype for x in operands):
            raise DTypeError(f"{name} takes {' or '.join(kinds)} arrays, not {dtype}")
        return TensorType(broadcast_shapes(name, *(x.shape for x in operands)), result(dtype))

    def on_host(*operands: HostArray) -> Any:
        return reference(*(x.astype(dtypes.widened(x.dtype), copy=False) for x in operands))

    def loop(at: Site, *operands: Operand) -> Expr:
        form = approximate if approximate and dtypes.is_half(at.type.dtype) else scalar
        value = form(*(ex.widen(x(broadcast_index(at.index, x.shape))) for x in operands))
        return ex.cast(value, at.type.dtype)

    @replayed
    def on_arrays(*operands: Any) -> Array:
        return apply(op, *operands)

    def function(*operands: ArrayLike) -> Array:
        if len(operands) != arity:
            wanted = " and ".join(inspect.signature(function).parameters)
            raise DTypeError(f"{name} takes {wanted}, but was given {len(operands)} operands")
        if arity == 2:
            # A number that is new at each call defeats a replay, until it is an array.
            x1, x2 = operands
            if (second := conversion.number_beside(x2, x1, inexact)) is not None:
                return on_arrays(x1, second)
            if (first := conversion.number_beside(x1, x2, inexact)) is not None:
                return on_arrays(first, x2)
        numbers = [conversion.number_kind(x) for x in operands]
        if all(numbers) and any(isinstance(x, Array) for x in operands):
            # Arithmetic on traced Python numbers gives another, as it would in Python.
            dtype = conversion.result_type(
                *operands, 0.0 if inexact else False if kinds == BITS else 0
            )
            exact = dtypes.EXACT[dtypes.kind(dtype)]
            return conversion.as_number(
                apply(op, *(conversion.asarray(x, exact) for x in operands))
            )
        arrays = conversion.promote(*operands, inexact=inexact)
        if any(numbers) and (narrow := arrays[0].dtype) in dtypes.FLOAT8:
            # Few numbers survive rounding to float8: in e4m3fn, 1000 is NaN and 0.0001 is 0.
            pairs = zip(operands, arrays, numbers, strict=True)
            wide = function(*(x if kind else conversion.widen(array) for x, array, kind in pairs))
            return conversion.astype(wide, result(narrow))
        return apply(op, *arrays)

    shapes = [(FREE, 4), (4,), (FREE, 1)][:arity]
    samples = [
        Sample(function, *(Given(shape, dtype, *domain) for shape in shapes))
        for dtype in (dtypes.ARITHMETIC if only is None else [only])
        if dtypes.kind(dtype) in kinds
    ]
    if derivative is not None:
        jvp = _chain_rule(derivative if isinstance(derivative, Sequence) else [derivative])
    op = Primitive(
        name=name,
        infer=infer,
        reference=on_host,
        role="map",
        loop=loop,
        cost=cost,
        jvp=jvp,
        transpose=transpose,
        batch=rules.pointwise,
        samples=samples,
    )
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    function.__module__ = "legato"
    function.__signature__ = _signature(parameters, arity)  # type: ignore[attr-defined]
    return function


def _signature(names: Sequence[str], arity: int) -> inspect.Signature:
    names = names or (["x"] if arity == 1 else [f"x{n + 1}" for n in range(arity)])
    return inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    )


def _chain_rule(derivatives: Sequence[Callable[..., Any]]) -> Callable[..., Array]:
    def jvp(at: rules.Tangents, *operands: Array) -> Array:
        wide = [conversion.widen(x) for x in operands]
        # A 16-bit result has lost too much for a form such as `1 - y * y`.
        result = at.again(*wide) if dtypes.is_narrow(operands[0].dtype) else at.result
        terms = (
            conversion.widen(tangent) * derivative(*wide, result)
            for tangent, derivative in zip(at.of, derivatives, strict=True)
            if tangent is not None
        )
        return functools.reduce(operator.add, terms)  # type: ignore[no-any-return]

    return jvp


def to_bool(dtype: DType) -> DType:
    return dtypes.bool_
