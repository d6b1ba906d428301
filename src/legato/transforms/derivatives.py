"""`grad`, `vjp`, `jvp` and what is built from them alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.graph import TensorType
from legato.ops.control.while_cond import match_types
from legato.ops.core import pytrees
from legato.ops.core.apply import unchanged
from legato.ops.core.arguments import require_function
from legato.ops.core.array import Array
from legato.ops.core.tracing import inline, split, tracing, types_of
from legato.ops.pointwise import arithmetic
from legato.ops.shape import creation
from legato.transforms.functions import Argnums, Staged, by_argnums, stage_call
from legato.transforms.jvp import Tangent, or_zeros, place, push
from legato.transforms.running import perform
from legato.transforms.transpose import linearize


def reverse(
    staged: Staged, operands: Sequence[Array]
) -> tuple[list[Array], Callable[[Sequence[Tangent]], list[Array]]]:
    """Add the function to the trace. Gives its outputs, and the map from the cotangents of its
    results to those of all its arguments.
    """
    outputs, pullback = linearize(staged.graph, operands, staged.moving)

    def complete(given: Sequence[Tangent]) -> list[Array]:
        terms = iter(pullback([*given, *[None] * (len(outputs) - len(given))]))
        pairs = zip(staged.inputs, staged.moving, strict=False)
        return [or_zeros(next(terms) if flag else None, x) for x, flag in pairs]

    return outputs, complete


def require_kinds(staged: Staged, holomorphic: bool, real: Sequence[TensorType], what: str) -> None:
    """With `holomorphic` everything is complex. Without, the types `real` are real floats."""
    checked = [*types_of(staged.inputs), *staged.result_types] if holomorphic else real
    for type in checked:
        if holomorphic and dtypes.kind(type.dtype) != "complex":
            raise DTypeError(f"{staged.name}: holomorphic=True needs complex values, not {type}")
        if not holomorphic and dtypes.kind(type.dtype) != "float":
            complex_cure = "take its real part or abs, or pass holomorphic=True"
            cure = complex_cure if dtypes.is_inexact(type.dtype) else "compute it in floats"
            raise DTypeError(f"{staged.name}: {what} must be a real float, not {type}; {cure}")


def _value_and_grad(
    name: str,
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    holomorphic: bool,
    allow_int: bool,
) -> Callable[..., Any]:
    require_function(name, fun)

    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        staged = stage_call(name, fun, argnums, args, kwargs, has_aux, allow_int)
        if not staged.results.is_leaf() or staged.result_types[0].ndim:
            found = staged.results.unflatten(staged.result_types)
            raise DTypeError(
                f"{name}: the function must return one scalar, not {found}; sum it, return the "
                "rest with has_aux=True, or use lg.jacrev"
            )
        require_kinds(staged, holomorphic, staged.result_types, "the result")

        def flat(*operands: Array) -> list[Array]:
            outputs, pullback = reverse(staged, operands)
            gradients = pullback([creation.ones_like(outputs[0])])
            return [*(map(arithmetic.conj, gradients) if holomorphic else gradients), *outputs]

        gradients, (value, *aux) = split(perform(flat, staged.operands), len(staged.inputs))
        return staged.with_aux(value, aux), by_argnums(staged, argnums, gradients)

    return both


def value_and_grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives both the result of `fun` and its `grad`."""
    both = _value_and_grad("value_and_grad", fun, argnums, has_aux, holomorphic, allow_int)
    return functools.wraps(fun, updated=())(both)


def grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """The gradient of a function that gives a real scalar, in the arguments `argnums`.

    For a complex argument it is the one to descend along, as in PyTorch; with `holomorphic` it is
    the complex derivative. With `has_aux`, `fun` returns (scalar, aux) and this (gradient, aux).
    With `allow_int`, an integer argument has a gradient of zeros.

    The complex gradient is the conjugate of JAX's, as is what `vjp` gives. Without `allow_int`, an
    integer argument raises. Other arguments reach `fun` as they are.

    At a tie, `max`, `min`, `maximum`, `minimum` and `clip` share the gradient evenly; of tied
    updates by `.at`, the last has it. `abs` and `std` have 0 at 0. `lg.nn` follows PyTorch.
    """
    both = _value_and_grad("grad", fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _like(
    staged: Staged,
    what: str,
    pytree: Any,
    structure: pytrees.Structure,
    types: Sequence[TensorType],
) -> list[Array]:
    """The leaves of `pytree` for those of `types` that have derivatives."""
    flags = [dtypes.is_inexact(type.dtype) for type in types]
    leaves = list(itertools.compress(pytrees.flatten_as(staged.name, pytree, structure), flags))
    return match_types(
        staged.name, what, leaves, list(itertools.compress(types, flags)), staged.device
    )


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, a function from its cotangent to a tuple of theirs, and aux if `has_aux`.

    Outside `jit` that function computes again what it needs of `fun`.
    """
    require_function("vjp", fun)
    staged = Staged("vjp", fun, primals, has_aux, allow_int=True)
    flags = [dtypes.is_inexact(type.dtype) for type in staged.result_types]
    pullback = None
    outputs: Sequence[Array]
    if tracing():
        outputs, pullback = reverse(staged, staged.operands)
        operands = []
    else:
        operands = [unchanged(x) for x in staged.operands]
        outputs = perform(lambda *inputs: inline(staged.graph, inputs), operands)
    results, aux = split(outputs, len(flags))

    def flat(*inputs: Array) -> list[Array]:
        again, given = split(inputs, len(operands))
        return (pullback or reverse(staged, again)[1])(place(given, flags))

    def backward(cotangent: Any) -> Any:
        given = _like(staged, "the cotangent", cotangent, staged.results, types_of(results))
        return staged.arguments.unflatten(perform(flat, [*operands, *given]))

    pair = staged.results.unflatten(results), backward
    return (*pair, staged.aux.fill(aux)) if has_aux else pair


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)`, its derivative along `tangents`, and aux if `has_aux`."""
    return _jvp("jvp", fun, primals, tangents, has_aux)


def _jvp(
    name: str,
    fun: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool,
) -> tuple[Any, ...]:
    require_function(name, fun)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise DTypeError(f"{name}: primals and tangents are tuples, with an item for each argument")
    staged = Staged(name, fun, primals, has_aux)
    given = _like(
        staged, "each tangent", tuple(tangents), staged.arguments, types_of(staged.inputs)
    )
    count = len(staged.result_types)

    def flat(*inputs: Array) -> list[Array]:
        operands, moving = split(inputs, len(staged.operands))
        outputs, moved = push(staged.graph, operands, place(moving, staged.moving))
        return [*map(or_zeros, moved[:count], outputs), *outputs]

    moved, results, aux = split(perform(flat, [*staged.operands, *given]), count, count)
    pair = staged.results.unflatten(results), staged.results.unflatten(moved)
    return (*pair, staged.aux.fill(aux)) if has_aux else pair


def hvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The Hessian of the scalar `f(*primals)` times `tangents`, without forming it.

    It is nested as the argument is or, if there are several, is a tuple of them.
    """
    require_function("hvp", f)

    def gradient(*args: Any) -> Any:
        argnums = range(len(args)) if len(args) > 1 else 0
        return _value_and_grad("hvp", f, argnums, False, False, False)(*args)[1]

    return _jvp("hvp", gradient, primals, tangents, False)[1]
