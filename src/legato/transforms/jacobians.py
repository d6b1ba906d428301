"""Whole Jacobians and Hessians, as derivatives along every basis vector at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from legato.ir.graph import TensorType
from legato.ops.core.arguments import require_function
from legato.ops.core.array import Array
from legato.ops.core.tracing import inline, split, types_of
from legato.ops.pointwise import arithmetic
from legato.ops.shape import creation, views
from legato.transforms.derivatives import require_kinds, reverse
from legato.transforms.functions import Argnums, Staged, by_argnums, stage_call
from legato.transforms.jvp import or_zeros, push
from legato.transforms.running import perform
from legato.transforms.vmap import vmap


def _basis(type: TensorType) -> Array:
    return creation.eye(type.size, dtype=type.dtype).reshape(type.size, *type.shape)


def _only(x: Array, position: int, count: int) -> list[Array | None]:
    return [x if n == position else None for n in range(count)]


def _nested(staged: Staged, argnums: Argnums, flat: Sequence[Array]) -> Any:
    """From a block for each result and argument, and then the aux."""
    *rows, aux = split(flat, *[len(staged.inputs)] * len(staged.result_types))
    return staged.with_aux(
        staged.results.unflatten(by_argnums(staged, argnums, row) for row in rows), aux
    )


def jacfwd(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The Jacobian by forward mode, which suits few inputs. A block is [*result, *argument]."""
    require_function("jacfwd", fun)

    @functools.wraps(fun, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        staged = stage_call("jacfwd", fun, argnums, args, kwargs, has_aux)
        require_kinds(staged, holomorphic, types_of(staged.inputs), "each argument")
        results = staged.result_types

        def flat(*operands: Array) -> list[Array]:
            def along(tangent: Array, position: int) -> list[Array]:
                _, moved = push(staged.graph, operands, _only(tangent, position, len(operands)))
                return list(map(or_zeros, moved, results))

            inputs = types_of(staged.inputs)
            columns = [vmap(along, (0, None), -1)(_basis(x), n) for n, x in enumerate(inputs)]
            blocks = [
                views.reshape(column[n], (*y.shape, *x.shape))
                for n, y in enumerate(results)
                for x, column in zip(inputs, columns, strict=True)
            ]
            return [*blocks, *inline(staged.graph, operands)[len(results) :]]

        return _nested(staged, argnums, perform(flat, staged.operands))

    return jacobian


def jacrev(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """The Jacobian by reverse mode, which suits few results. A block is [*result, *argument]."""
    require_function("jacrev", fun)

    @functools.wraps(fun, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        staged = stage_call("jacrev", fun, argnums, args, kwargs, has_aux, allow_int)
        results = staged.result_types
        require_kinds(staged, holomorphic, results, "each result")

        def flat(*operands: Array) -> list[Array]:
            outputs, pullback = reverse(staged, operands)
            rows = vmap(lambda cotangent, n: pullback(_only(cotangent, n, len(results))), (0, None))
            blocks = [
                views.reshape(
                    arithmetic.conj(block) if holomorphic else block, (*y.shape, *block.shape[1:])
                )
                for n, y in enumerate(results)
                for block in rows(_basis(y), n)
            ]
            return [*blocks, *outputs[len(results) :]]

        return _nested(staged, argnums, perform(flat, staged.operands))

    return jacobian


def hessian(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The second derivatives: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
