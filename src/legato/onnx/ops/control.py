"""Branches and loops. What is known at import is decided there, and the rest on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

import legato as lg
from legato import Array, extend
from legato.onnx import limits
from legato.onnx.importer.graphs import Graph
from legato.onnx.importer.registry import Ints, op
from legato.onnx.importer.values import Wire, is_float, is_known, to_array
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size

if TYPE_CHECKING:
    from legato.onnx.importer.walk import Scope

# The most trips of a loop that are laid out one after another, when it cannot stay a loop.
_MAX_UNROLLED = 1024


class _UnfitBranch(Exception):
    """A branch cannot run at these sizes, which is an error only if it is taken."""

    def __init__(self, graph: Graph, error: lg.Error) -> None:
        self.graph, self.error = graph, error


def _arrays(wires: Sequence[Wire], like: Sequence[Array] = ()) -> list[Array]:
    """In a model that was narrowed, floats keep the dtypes of those that they replace."""
    if any(isinstance(wire.value, list) for wire in wires):
        raise lg.CompileError("a sequence cannot pass a loop or a branch that depends on data")
    arrays = [to_array(wire.value) for wire in wires]
    for n, old in enumerate(like):
        arrays[n] = arrays[n].astype(old.dtype) if is_float(old.dtype) else arrays[n]
    return arrays


@op(
    "If",
    precision="own",
    limits="if its condition depends on data, its branches must agree in their shapes",
)
def branch(
    condition: Wire, *, then_branch: Graph, else_branch: Graph, scope: Scope
) -> tuple[Any, ...]:
    if is_known(condition.value) or (
        condition.roots and condition.roots <= scope.importer.switches
    ):
        return tuple(scope.run(then_branch if scope.host(condition).item() else else_branch, ()))
    scope.importer.has_branches = True
    first: list[Array] = []

    def run(graph: Graph) -> list[Array]:
        try:
            first[:] = _arrays(scope.inside().run(graph, ()), first)
        except (lg.ShapeError, lg.OutOfRangeError) as error:
            raise _UnfitBranch(graph, error) from None
        return list(first)

    chosen = to_array(condition.value).reshape(())
    try:
        return tuple(lg.cond(chosen, lambda: run(then_branch), lambda: run(else_branch)))
    except _UnfitBranch as unfit:
        other, taken = (
            (else_branch, ~chosen) if unfit.graph is then_branch else (then_branch, chosen)
        )
        message = unfit.error.message
    return tuple(extend.checked(x, taken, message) for x in _arrays(scope.run(other, ())))


@op(
    "Loop",
    precision="own",
    limits=f"unrolled, up to {_MAX_UNROLLED} trips, if its values change shape or are sequences",
)
def loop(
    limit: Wire | None = None, going: Wire | None = None, *start: Wire, body: Graph, scope: Scope
) -> tuple[Any, ...]:
    """As in ONNX Runtime, the body can end a loop that was given no first condition."""
    try:
        return _rolled(limit, going, start, body, scope)
    except limits.LimitError:
        raise
    except (lg.ShapeError, lg.CompileError) as error:
        try:
            return _unrolled(limit, going, start, body, scope)
        except ValueError:
            raise error from None


def _rolled(
    limit: Wire | None, going: Wire | None, start: Sequence[Wire], body: Graph, scope: Scope
) -> tuple[Array, ...]:
    carry = _arrays(start)

    def trip(number: Array, carry: Sequence[Array]) -> tuple[Wire, list[Array], list[Array]]:
        inputs = [Wire(number), Wire(np.array(True), frozenset()), *map(Wire, carry)]
        again, *results = scope.inside(number).run(body, inputs)
        return again, _arrays(results[: len(carry)], carry), _arrays(results[len(carry) :])

    def step(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        again, following, _ = trip(state[0], state[2])
        endless.append(isinstance(again.value, np.ndarray) and again.value.item())
        return state[0] + 1, to_array(again.value).reshape(()), following

    def goes_on(state: tuple[Array, Array, list[Array]]) -> Array:
        return (
            state[1] if limit is None else state[1] & (state[0] < to_array(limit.value).reshape(()))
        )

    endless: list[bool] = []
    first = lg.asarray(True) if going is None else to_array(going.value).reshape(())
    with scope.importer.budget.loop(lambda: _fixed_trips(limit, going) if all(endless) else 1):
        count, _, last = lg.while_loop(goes_on, step, (lg.zeros((), lg.int64), first, carry))
    if len(body.outputs) == 1 + len(carry):
        return tuple(last)
    # Results that are stacked need the number of trips first. If the loop itself must find it, it
    # runs twice.
    starts = going is None or ((is_known(going.value) or going.roots) and scope.host(going).item())
    trips: Size = scope.sizes(limit if limit and all(endless) and starts else Wire(count))[0]
    last, stacked = lg.scan(
        lambda carry, n: trip(n, carry)[1:], carry, lg.arange(sizes.positive_part(trips))
    )
    return *last, *stacked


def _fixed_trips(limit: Wire | None, going: Wire | None) -> float:
    """The trips of a loop whose body never ends it, or 1 if they are not known."""
    if going and isinstance(going.value, np.ndarray) and not going.value.item():
        return 0
    if limit is None:
        return math.inf
    return int(limit.value.item()) if isinstance(limit.value, np.ndarray) else 1


def _unrolled(
    limit: Wire | None, going: Wire | None, start: Sequence[Wire], body: Graph, scope: Scope
) -> tuple[Any, ...]:
    most, budget = None if limit is None else scope.host(limit).item(), scope.importer.budget
    again, carry, rows = going or Wire(np.array(True), frozenset()), list(start), []
    for number in itertools.count():
        if (most is not None and number >= most) or not scope.host(again).item():
            break
        if number == _MAX_UNROLLED:
            raise ValueError("too many trips")
        inputs, before = [Wire(np.array(number), frozenset()), again, *carry], budget.nodes
        again, *results = replace(scope, unrolled=(*scope.unrolled, number)).run(body, inputs)
        if most is not None and (again is inputs[1] or _is_true_constant(again)):
            # Nothing ends the loop early, so the trips to come can be counted now.
            left = min(most, _MAX_UNROLLED) - number - 1
            limits.NODES.check(budget.nodes + left * (budget.nodes - before))
        carry = results[: len(start)]
        rows.append(_arrays(results[len(start) :]))
    return *carry, *map(lg.stack, zip(*rows, strict=True))


def _is_true_constant(wire: Wire) -> bool:
    return isinstance(wire.value, np.ndarray) and not wire.operands and bool(wire.value.item())


@op("Scan", precision="own", limits="no `sequence_lens` in opset 8")
def scan(
    *operands: Wire | None,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    directions: Ints | None = None,
    node: Any,
    scope: Scope,
) -> tuple[Array, ...]:
    batched, zeros = node.version < 9, itertools.repeat(0)
    if batched and operands[0]:
        raise ValueError("sequence_lens is not supported")
    arrays = _arrays([wire for wire in operands if wire])
    count = len(arrays) - num_scan_inputs

    def step(
        carry: list[Array], item: tuple[Array, list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        results = scope.inside(item[0]).run(body, list(map(Wire, [*carry, *item[1]])))
        return _arrays(results[:count], carry), _arrays(results[count:])

    def run(sample: Array | int, *arrays: Array) -> tuple[Array, ...]:
        ways = zip(
            arrays[count:],
            scan_input_axes or zeros,
            scan_input_directions or directions or zeros,
            strict=False,
        )
        rows = [
            lg.moveaxis(lg.flip(x, axis=axis) if back else x, axis, 0) for x, axis, back in ways
        ]
        length = rows[0].shape[0]
        # No two samples of a batch number their trips alike, so that their random draws differ.
        numbers = lg.arange(length) + lg.asarray(sample) * length
        with scope.importer.budget.loop(lambda: length if isinstance(length, int) else 1):
            last, stacked = lg.scan(step, list(arrays[:count]), (numbers, rows))
        ways = zip(
            stacked, scan_output_axes or zeros, scan_output_directions or zeros, strict=False
        )
        return *last, *(lg.moveaxis(y[::-1] if back else y, 0, axis) for y, axis, back in ways)

    return lg.vmap(run)(lg.arange(arrays[0].shape[0]), *arrays) if batched else run(0, *arrays)
