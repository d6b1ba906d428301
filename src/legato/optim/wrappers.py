"""Transformations that choose where and when another one applies.

The inner update is always computed, and then kept or dropped element by element. That fuses with
it, whereas a branch would store the updates, and copy the state that it leaves alone.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.graph import Node
from legato.ops.core import pytrees
from legato.ops.core.arguments import as_int, require_function, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, together, widen
from legato.ops.core.tracing import interpret, repeat, stage, tracing
from legato.ops.pointwise.logic import isfinite, where
from legato.ops.reduce.reductions import count_nonzero
from legato.optim.transformation import (
    GradientTransformation,
    as_arrays,
    first_count,
    increment,
    leaves_beside,
    mask_flags,
    require_state,
    require_transformation,
    storage_rule,
    with_leaves,
    zero_moments,
)
from legato.runtime.saved.pytree_json import known_as

#: From the updates, the gradient step and the parameters, to whether to skip and a pytree to keep.
ShouldSkip: TypeAlias = Callable[[Any, Array, Any], tuple[ArrayLike, Any]]


# Users' files hold these states, so their names and fields must not change.
@known_as("optim.MaskedState")
class MaskedState(NamedTuple):
    """The inner state, with None in place of each parameter that the mask leaves out."""

    inner_state: Any


@known_as("optim.ApplyIfFiniteState")
class ApplyIfFiniteState(NamedTuple):
    """How many updates in a row were not finite, whether the last was, and how many in all."""

    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: Any


@known_as("optim.MultiStepsState")
class MultiStepsState(NamedTuple):
    """The gradients gathered since the last inner step, and the inner steps taken."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    acc_grads: Any
    skip_state: Any = ()


def masked(inner: GradientTransformation, mask: Any) -> GradientTransformation:
    """`inner` for the parameters that `mask` selects, with no state for the others.

    `mask` is a pytree of bools, one of which may stand for a whole branch, or a function from the
    parameters or updates to such a pytree. The other updates pass through as they are, so to
    freeze their parameters chain this with `masked(set_to_zero(), the opposite mask)`.
    """
    require_transformation("masked", inner)

    def init(params: Any) -> MaskedState:
        return MaskedState(inner.init(_selected(params, mask_flags("masked", mask, params))))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, MaskedState]:
        require_state("masked", state, MaskedState)
        (leaves, structure), flags = pytrees.flatten(updates), mask_flags("masked", mask, updates)
        if params is not None:
            pytrees.flatten_as("masked: params", params, structure)
            params = _selected(params, flags)
        changed, inner_state = inner.update(_selected(updates, flags), state.inner_state, params)
        triples = zip(flags, structure.flatten_up_to(changed), leaves, strict=True)
        merged = structure.unflatten(new if flag else old for flag, new, old in triples)
        return merged, MaskedState(inner_state)

    return GradientTransformation(init, update)


def _selected(tree: Any, flags: Sequence[bool]) -> Any:
    pairs = zip(pytrees.flatten(tree)[0], flags, strict=True)
    return with_leaves(tree, (x if flag else None for x, flag in pairs))


def _either(applies: Array, new: Any, old: Any) -> Array:
    new, old = together(new, old)
    return where(asarray(applies, None, new.device), asarray(new, old.dtype), old)


def _zero_unless(applies: Array, tree: Any) -> Any:
    leaves = map(asarray, pytrees.flatten(tree)[0])
    return with_leaves(tree, (where(asarray(applies, None, x.device), x, 0) for x in leaves))


def _update_if(
    name: str, applies: Array, inner: GradientTransformation, updates: Any, state: Any, params: Any
) -> tuple[Any, Any]:
    """`inner.update` if `applies`, and else zeros and the same state."""
    (olds, structure), changes = pytrees.flatten(state), pytrees.Holes()

    def run() -> list[Array]:
        changed, following = inner.update(updates, state, params)
        news = pytrees.flatten_as(f"{name}: the inner state", following, structure)
        return [*map(asarray, news), *changes.take(changed)]

    results = _run_if(applies, run, olds)
    changed = changes.fill(results[len(olds) :])
    return _zero_unless(applies, changed), structure.unflatten(results[: len(olds)])


def _run_if(applies: Array, run: Callable[[], list[Array]], olds: Sequence[Any]) -> list[Array]:
    """The results of `run`. Unless `applies`, the first of them are `olds` and the rest are junk.

    Under `jit`, whatever reads a new moment reads it as it is chosen. So the step is made from the
    moments as they are stored, and one kernel does both.
    """
    if not tracing():
        results = run()
        return [*map(functools.partial(_either, applies), results, olds), *results[len(olds) :]]
    graph, closure = stage(run, [])
    places = {
        value: n
        for n, value in enumerate(graph.outputs[: len(olds)])
        if value.node and dtypes.is_inexact(value.type.dtype)
    }

    def step(node: Node, operands: list[Array]) -> list[Array]:
        pairs = zip(node.outputs, repeat(node, operands), strict=True)
        return [_either(applies, x, olds[places[v]]) if v in places else x for v, x in pairs]

    results = interpret(graph, closure, step)
    for n, (value, old) in enumerate(zip(graph.outputs, olds, strict=False)):
        if places.get(value) != n:
            results[n] = _either(applies, results[n], old)
    return results


def apply_if_finite(
    inner: GradientTransformation, max_consecutive_errors: int
) -> GradientTransformation:
    """`inner`, except that updates with a NaN or an infinity give zeros and leave its state alone.

    After `max_consecutive_errors` of those in a row it gives up, and applies the next.
    """
    require_transformation("apply_if_finite", inner)
    limit = as_int("apply_if_finite", "max_consecutive_errors", max_consecutive_errors, 0)

    def init(params: Any) -> ApplyIfFiniteState:
        streak, total = first_count(params), first_count(params)
        return ApplyIfFiniteState(streak, streak == 0, total, inner.init(params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, ApplyIfFiniteState]:
        require_state("apply_if_finite", state, ApplyIfFiniteState)
        *leaves, streak, total = together(
            *pytrees.flatten(updates)[0], state.notfinite_count, state.total_notfinite
        )
        checks = (isfinite(x).all() for x in leaves)
        finite = functools.reduce(operator.and_, checks, asarray(True, None, streak.device))
        streak, total = where(finite, 0, increment(streak)), where(finite, total, increment(total))
        updates, inner_state = _update_if(
            "apply_if_finite", finite | (streak > limit), inner, updates, state.inner_state, params
        )
        return updates, ApplyIfFiniteState(streak, finite, total, inner_state)

    return GradientTransformation(init, update)


def skip_not_finite(updates: Any, gradient_step: ArrayLike, params: Any) -> tuple[Array, Any]:
    """A `should_skip_update_fn` for `MultiSteps`, which skips updates with a NaN or an infinity."""
    *leaves, step = together(*pytrees.flatten(updates)[0], gradient_step)
    count = sum((count_nonzero(~isfinite(x)) for x in leaves), asarray(0, None, step.device))
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


class MultiSteps:
    """Gradient accumulation: `opt` takes one step for each k updates, and the others give zeros.

    `every_k_schedule` is k, or a function from the steps of `opt` so far to k. `opt` gets the mean
    of the updates, or without `use_grad_mean` their sum. They are gathered in `accumulator_dtype`,
    by default the parameter's and at least float32.

    `should_skip_update_fn(updates, gradient_step, params)` gives a bool and a pytree, which becomes
    the state's `skip_state`. An update for which the bool is true does not count.
    """

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | Callable[[Array], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: ShouldSkip | None = None,
        accumulator_dtype: Any = None,
    ) -> None:
        require_transformation("MultiSteps", opt)
        if not callable(every_k_schedule):
            every_k_schedule = as_int("MultiSteps", "every_k_schedule", every_k_schedule, 1)
        if should_skip_update_fn is not None:
            require_function("MultiSteps: should_skip_update_fn", should_skip_update_fn)
        self.inner_opt, self._every_k, self._averages = opt, every_k_schedule, use_grad_mean
        self._should_skip, self._stored_as = should_skip_update_fn, storage_rule(accumulator_dtype)

    def init(self, params: Any) -> MultiStepsState:
        gathered, step = zero_moments("MultiSteps", params, self._stored_as), first_count(params)
        skip_state = self._should_skip(gathered, step, params)[1] if self._should_skip else ()
        inner_state = self.inner_opt.init(params)
        return MultiStepsState(first_count(params), step, inner_state, gathered, skip_state)

    def update(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, MultiStepsState]:
        require_state("MultiSteps", state, MultiStepsState)
        seen, step, gathered = as_arrays((state.mini_step, state.gradient_step, state.acc_grads))
        olds = pytrees.flatten(gathered)[0]
        pairs = zip(leaves_beside("MultiSteps", "updates", updates, gathered), olds, strict=True)
        news = [self._gather(widen(x), widen(old), seen) for x, old in pairs]

        k = self._every_k(step) if callable(self._every_k) else self._every_k
        counted, skip_state = increment(seen), ()
        # A state that was saved under a larger k has passed the point of equality.
        emits = counted >= k
        require_rank("MultiSteps", "the result of every_k_schedule", emits.shape, 0)
        if self._should_skip:
            skips, skip_state = self._should_skip(updates, step, params)
            skips = asarray(skips, None, step.device)
            if skips.ndim or skips.dtype != dtypes.bool_:
                raise DTypeError(
                    f"MultiSteps: should_skip_update_fn must give one bool, not {skips._type}"
                )
            emits, counted = emits & ~skips, where(skips, seen, counted)
            news = [_either(skips, old, new) for old, new in zip(olds, news, strict=True)]

        updates, inner_state = _update_if(
            "MultiSteps",
            emits,
            self.inner_opt,
            with_leaves(updates, news),
            state.inner_opt_state,
            params,
        )
        kept = (asarray(new, old.dtype) for new, old in zip(news, olds, strict=True))
        return updates, MultiStepsState(
            where(emits, 0, counted),
            where(emits, increment(step), step),
            inner_state,
            _zero_unless(~emits, with_leaves(gathered, kept)),
            skip_state,
        )

    def has_updated(self, state: MultiStepsState) -> Array:
        """Whether the last update that counted was a step of the inner optimizer."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformation:
        return GradientTransformation(self.init, self.update)

    def _gather(self, new: Array, old: Array, seen: Array) -> Array:
        if not self._averages:
            return old + new
        return old + (new - old) / asarray(seen + 1, dtypes.real_of(old.dtype), old.device)
