"""Loops and branches that run on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.builder import Builder, current_builder
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core import conversion, pytrees
from legato.ops.core.apply import apply_many, to_value, traced
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.core.tracing import share_captures, stage
from legato.ops.indexing.dynamic_slice import dynamic_update_slice

T = TypeVar("T")
HostFunction = Callable[..., list[HostArray]]


def _predicate(name: str, value: Any) -> Array:
    array = conversion.asarray(value)
    require_rank(name, "the condition", array.shape, 0)
    return conversion.astype(array, bool)


def _as_operand(leaf: Any, device: str | None) -> Array:
    """`leaf` as an array. A Python number keeps all its bits, for `conversion.rewrapped`."""
    kind = conversion.number_kind(leaf)
    return conversion.beside(leaf, device, dtypes.EXACT[kind] if kind else None)


def _shared_dtype(leaf: Any, other: Any) -> dtypes.DType:
    """The dtype that `leaf` has or, if it is a Python number, takes beside `other`."""
    values = (leaf, other) if conversion.number_kind(leaf) else (leaf,)
    return conversion.result_type(*values)


def match_types(
    name: str,
    what: str,
    leaves: Sequence[Any],
    types: Sequence[TensorType],
    device: str | None = None,
) -> list[Array]:
    """`leaves` as arrays of exactly `types`. A Python number takes the dtype that is wanted."""
    arrays = []
    for leaf, type in zip(leaves, types, strict=True):
        number = conversion.number_kind(leaf)
        dtype = conversion.result_type(type.dtype, leaf) if number else None
        array = conversion.beside(leaf, device, dtype)
        if array.dtype != type.dtype:
            raise DTypeError(f"{name}: {what} must have dtype {type.dtype}, but has {array.dtype}")
        require_shape(name, what, array.shape, type.shape)
        arrays.append(array)
    return arrays


def _host_while(*operands: HostArray, body: HostFunction, carried: int) -> list[HostArray]:
    carry = list(operands[:carried])
    while carry[0]:
        carry = body(*carry, *operands[carried:])
    return carry


def while_loop(cond_fun: Callable[[T], ArrayLike], body_fun: Callable[[T], T], init_val: T) -> T:
    """Replace `init_val` by `body_fun` of it for as long as `cond_fun` of it is true.

    The value is any pytree of arrays, and keeps its structure, shapes and dtypes. A Python number
    in it takes the dtype that the body gives it.

    On Hopper a loop of small steps, such as a decoder's for one row, is a single kernel.

    It has forward mode only, which runs the loop twice. `custom_vjp` can give it a reverse mode.
    """
    return _loop("while_loop", cond_fun, body_fun, init_val)  # type: ignore[no-any-return]


def first_carry(
    leaves: Sequence[Any], device: str | None, body: Callable[..., list[Any]]
) -> list[Array]:
    """A loop's first carry. A Python number takes the dtype that `body` gives it."""
    start = [_as_operand(leaf, device) for leaf in leaves]
    if not any(map(conversion.number_kind, leaves)):
        return start
    with Builder(current_builder.get()).active() as trial:
        inputs = [traced(trial.add_input(x._type), trial) for x in start]
        settled = list(map(_shared_dtype, leaves, body(map(conversion.rewrapped, leaves, inputs))))
    return [
        conversion.asarray(leaf, dtype, x.device) if conversion.number_kind(leaf) else x
        for leaf, x, dtype in zip(leaves, start, settled, strict=True)
    ]


def _loop(
    name: str, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init: Any
) -> Any:
    leaves, structure = pytrees.flatten(init)

    def body(carry: Iterable[Array]) -> list[Any]:
        return pytrees.flatten_as(name, body_fun(structure.unflatten(carry)), structure)

    start = first_carry(leaves, conversion.device_of(leaves), body)
    types = [x._type for x in start]

    def test(carry: Sequence[Array]) -> Array:
        return _predicate(name, cond_fun(structure.unflatten(carry)))

    def step(running: Array, *carry: Array) -> list[Array]:
        following = match_types(name, "each value that the body returns", body(carry), types)
        return [test(following), *following]

    graph, closure = stage(step, [TensorType((), dtypes.bool_), *types])
    operands = [test(start), *start, *closure]
    results = apply_many(while_p, operands, {"body": graph, "carried": len(graph.outputs)})
    return structure.unflatten(results[1:])


def counted_loop(
    lower: ArrayLike, upper: ArrayLike, body_fun: Callable[[Array, T], T], init_val: T
) -> T:
    """`fori_loop` as a `while`, whatever its bounds."""
    device = conversion.device_of(pytrees.flatten(init_val)[0])
    first, end = conversion.promote(lower, upper, device=device)
    if dtypes.kind(first.dtype) != "int":
        raise DTypeError(f"fori_loop: the bounds must be integers, not {first.dtype}")

    def step(carry: tuple[Array, T]) -> tuple[Array, T]:
        value = body_fun(*carry)
        return carry[0] + 1, value

    return _loop("fori_loop", lambda c: c[0] < end, step, (first, init_val))[1]  # type: ignore[no-any-return]


def _nested_sample(x: Array, y: Array) -> Any:
    def step(i: Array, h: Array) -> Array:
        return cond(i % 2 == 0, lambda: counted_loop(0, i, lambda j, g: g + y, h), lambda: h * 0.5)

    return counted_loop(0, 5, step, x)


#: The first `carried` operands are the carry, and the first of those says whether to go on. `body`
#: maps all the operands to the next carry.
while_p = Primitive(
    name="while",
    infer=lambda *operands, body, carried: operands[:carried],
    reference=_host_while,
    samples=[
        Sample(
            lambda x, y: while_loop(
                lambda c: c[0].sum() < 90, lambda c: (c[1] + y, c[0]), (x, x * 2)
            ),
            Given((FREE, 3), low=0.5),
            Given((3,), low=0.5),
        ),
        Sample(
            lambda x, w: counted_loop(
                1, x.shape[0], lambda i, h: dynamic_update_slice(h, h[i - 1][None] @ w, (i, 0)), x
            ),
            Given((FREE, 4)),
            Given((4, 4), low=-0.5, high=0.5),
        ),
        Sample(_nested_sample, Given((FREE, 3)), Given((3,))),
    ],
)


def cond(
    pred: ArrayLike, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any
) -> T:
    """`true_fun(*operands)` if `pred`, and else `false_fun(*operands)`. Only one of them runs.

    Both are traced, and must return the same structure, shapes and dtypes. Its derivative computes
    again what it needs of the branch.
    """
    leaves, structure = pytrees.flatten(operands)
    device = conversion.device_of([pred, *leaves])
    condition, *arguments = (_as_operand(leaf, device) for leaf in (pred, *leaves))
    first, second = (Builder(current_builder.get()) for _ in range(2))

    def run(function: Callable[..., T], builder: Builder) -> T:
        with builder.active():
            inputs = [traced(builder.add_input(x._type), builder) for x in arguments]
            return function(*structure.unflatten(map(conversion.rewrapped, leaves, inputs)))

    results, returned = pytrees.flatten(run(true_fun, first))
    others = pytrees.flatten_as("cond", run(false_fun, second), returned)
    with first.active():
        results = list(map(conversion.asarray, results, map(_shared_dtype, results, others)))
        outputs = [to_value(x, first) for x in results]
    with second.active():
        others = match_types(
            "cond", "each result of the false branch", others, [v.type for v in outputs]
        )
        other_outputs = [to_value(x, second) for x in others]
    (then, otherwise), closure = share_captures([first, second], [outputs, other_outputs])
    params = {"then": then, "otherwise": otherwise}
    everything = [_predicate("cond", condition), *arguments, *closure]
    return returned.unflatten(apply_many(cond_p, everything, params))  # type: ignore[return-value]


#: Both branches take every operand after the first.
cond_p = Primitive(
    name="cond",
    infer=lambda *operands, then, otherwise: [value.type for value in then.outputs],
    reference=lambda pred, *operands, then, otherwise: (then if pred else otherwise)(*operands),
    samples=[
        Sample(
            lambda x, y: [
                cond(test, lambda a: (a + y, a), lambda a: (x * y, -a), x * 2)
                for test in (x.sum() > 0, x.sum() <= 0)
            ],
            Given((FREE, 3)),
            Given((3,)),
        ),
        Sample(
            lambda x, i: cond(i < x.shape[0], lambda: x[i] * x[0], lambda: x[1] / x[2]),
            Given((FREE, 3), low=0.5),
            Given((), dtypes.int64, 0, 14),
        ),
    ],
)
