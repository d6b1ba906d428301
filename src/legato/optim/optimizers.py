"""Gradient transformations. Moments and updates are float32 for an fp16 or bf16 parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dtypes
from legato.ops.core import pytrees
from legato.ops.core.apply import unchanged
from legato.ops.core.arguments import require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, asarray, together, widen
from legato.ops.pointwise.arithmetic import squared_magnitude
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import sqrt
from legato.ops.reduce.reductions import root
from legato.ops.shape.creation import zeros_like
from legato.optim.schedules import Schedule
from legato.optim.transformation import (
    GradientTransformation,
    as_arrays,
    bias_correction,
    first_count,
    increment,
    leaves_beside,
    mask_flags,
    require_state,
    require_transformation,
    scaled,
    storage_rule,
    with_leaves,
    zero_moments,
)
from legato.runtime.saved.pytree_json import known_as

LearningRate: TypeAlias = ArrayLike | Schedule


# Users' files hold these states, so their names and fields must not change.
@known_as("optim.EmptyState")
class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


@known_as("optim.SgdState")
class SgdState(NamedTuple):
    """The steps taken, and the momentum of each parameter, or None if there is none."""

    count: Array  # type: ignore[assignment]
    trace: Any


@known_as("optim.AdamState")
class AdamState(NamedTuple):
    """The steps taken, and the first and second moments of each parameter's gradient."""

    count: Array  # type: ignore[assignment]
    mu: Any
    nu: Any


@known_as("optim.EmaState")
class EmaState(NamedTuple):
    """The steps taken, and the moving average before its bias is corrected."""

    count: Array  # type: ignore[assignment]
    ema: Any


def _step_size(name: str, learning_rate: LearningRate, count: Array) -> Array:
    """Minus the learning rate, in float64."""
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    scalar = asarray(rate, dtypes.float64, count.device)
    require_rank(name, "the learning rate", scalar.shape, 0)
    return -scalar


def sgd(
    learning_rate: LearningRate,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """Gradient descent. `learning_rate` is a number, a scalar array or a schedule.

    With `momentum`, it follows `trace = gradient + momentum * trace`.
    """
    stored_as = storage_rule(accumulator_dtype)

    def init(params: Any) -> SgdState:
        trace = None if momentum is None else zero_moments("sgd", params, stored_as)
        return SgdState(first_count(params), trace)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, SgdState]:
        require_state("sgd", state, SgdState)
        count, trace = as_arrays(state)
        size = _step_size("sgd", learning_rate, count)
        if momentum is None:
            gradients = together(*pytrees.flatten(updates)[0], count)[:-1]
            directions = [widen(as_inexact(g)) for g in gradients]
        else:
            gradients = [widen(g) for g in leaves_beside("sgd", "updates", updates, trace)]
            traces = [
                asarray(g + momentum * widen(old), old.dtype)
                for g, old in zip(gradients, pytrees.flatten(trace)[0], strict=True)
            ]
            directions = [
                g + momentum * widen(new) if nesterov else widen(new)
                for g, new in zip(gradients, traces, strict=True)
            ]
            trace = with_leaves(trace, traces)
        return with_leaves(updates, [scaled(x, size) for x in directions]), SgdState(
            increment(count), trace
        )

    return GradientTransformation(init, update)


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
) -> GradientTransformation:
    """Adam: a step of `learning_rate * mu / (sqrt(nu + eps_root) + eps)`, with unbiased moments.

    `learning_rate` is a number, a scalar array or a schedule. `mu` is kept in `mu_dtype`.
    """
    return _adam("adam", learning_rate, b1, b2, eps, eps_root, mu_dtype, lambda x, *_: x)


def adamw(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: float = 1e-4,
    mask: Any = None,
) -> GradientTransformation:
    """`adam` that also takes `learning_rate * weight_decay` of each parameter away.

    `mask` says which decay: a pytree of bools, one of which may stand for a whole branch, or a
    function from the parameters to such a pytree. `update` needs `params`.
    """

    def decay(directions: list[Array], template: Any, params: Any) -> list[Array]:
        if params is None:
            raise ArgumentError("adamw needs the parameters: call update(updates, state, params)")
        values = leaves_beside("adamw", "params", params, template)
        flags = mask_flags("adamw", mask, params)
        return [
            x + weight_decay * widen(value) if decays else x
            for x, value, decays in zip(directions, values, flags, strict=True)
        ]

    return _adam("adamw", learning_rate, b1, b2, eps, eps_root, mu_dtype, decay)


def _adam(
    name: str,
    learning_rate: LearningRate,
    b1: float,
    b2: float,
    eps: float,
    eps_root: float,
    mu_dtype: Any,
    adjust: Callable[[list[Array], Any, Any], list[Array]],
) -> GradientTransformation:
    """`adjust` takes the directions, a pytree of their shapes, and the parameters."""
    for what, decay in (("b1", b1), ("b2", b2)):
        if not isinstance(decay, Array) and not 0 <= decay < 1:
            raise ArgumentError(f"{name}: {what} must be at least 0 and below 1, not {decay}")
    stored_as = storage_rule(mu_dtype)

    def init(params: Any) -> AdamState:
        mu, nu = zero_moments(name, params, stored_as), zero_moments(name, params, dtypes.real_of)
        return AdamState(first_count(params), mu, nu)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, AdamState]:
        require_state(name, state, AdamState)
        state = as_arrays(state)
        size, count = _step_size(name, learning_rate, state.count), increment(state.count)
        first_gain, second_gain = bias_correction(b1, count), bias_correction(b2, count)
        gradients = map(widen, leaves_beside(name, "updates", updates, state.mu))
        mus, nus, directions = [], [], []
        for g, mu, nu in zip(gradients, *(pytrees.flatten(x)[0] for x in state[1:]), strict=True):
            # The step is made from the moments as they are stored, so one kernel does all three.
            mus.append(asarray(b1 * widen(mu) + (1 - b1) * g, mu.dtype))
            nus.append(asarray(b2 * nu + (1 - b2) * squared_magnitude(g), nu.dtype))
            spread = sqrt(scaled(nus[-1], second_gain) + eps_root) + eps
            directions.append(scaled(widen(mus[-1]), first_gain) / spread)
        steps = [scaled(x, size) for x in adjust(directions, state.mu, params)]
        return with_leaves(updates, steps), AdamState(
            count, with_leaves(state.mu, mus), with_leaves(state.nu, nus)
        )

    return GradientTransformation(init, update)


def ema(decay: float, debias: bool = True, accumulator_dtype: Any = None) -> GradientTransformation:
    """The exponential moving average `decay * average + (1 - decay) * updates`, from zero.

    `debias` divides what is returned by `1 - decay ** steps`. To average weights, give `update`
    the parameters.
    """
    if not isinstance(decay, Array) and not (0 <= decay < 1 or (decay == 1 and not debias)):
        raise ArgumentError(f"ema: decay must be at least 0 and below 1, not {decay}")
    stored_as = storage_rule(accumulator_dtype)

    def init(params: Any) -> EmaState:
        return EmaState(first_count(params), zero_moments("ema", params, stored_as))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, EmaState]:
        require_state("ema", state, EmaState)
        count, averages = as_arrays(state)
        count, olds = increment(count), pytrees.flatten(averages)[0]
        pairs = zip(leaves_beside("ema", "updates", updates, averages), olds, strict=True)
        news = [decay * widen(old) + (1 - decay) * widen(x) for x, old in pairs]
        kept = [asarray(new, old.dtype) for new, old in zip(news, olds, strict=True)]
        if debias:
            gain = bias_correction(decay, count)
            news = [scaled(new, gain) for new in news]
        return with_leaves(updates, map(unchanged, news)), EmaState(
            count, with_leaves(averages, kept)
        )

    return GradientTransformation(init, update)


def set_to_zero() -> GradientTransformation:
    """Updates of zero. Under `masked`, it freezes parameters."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return with_leaves(updates, map(zeros_like, pytrees.flatten(updates)[0])), state

    return GradientTransformation(lambda params: EmptyState(), update)


def global_norm(updates: Any) -> Array:
    """The Euclidean norm of all the leaves together. fp16 and bf16 give float32."""
    leaves = together(*pytrees.flatten(updates)[0])
    totals = [squared_magnitude(widen(as_inexact(x))).sum() for x in leaves] or [asarray(0.0)]
    return root(sum(totals[1:], totals[0]))


def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Scale the updates down together, if need be, so that their `global_norm` is `max_norm`."""
    if not isinstance(max_norm, Array) and not max_norm >= 0:
        raise ArgumentError(f"clip_by_global_norm: max_norm must be at least 0, not {max_norm}")

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        leaves = [widen(as_inexact(x)) for x in together(*pytrees.flatten(updates)[0])]
        norm = global_norm(leaves)
        scale = where(norm <= max_norm, 1, max_norm / where(norm == 0, 1, norm))
        return with_leaves(updates, [scaled(x, scale) for x in leaves]), state

    return GradientTransformation(lambda params: EmptyState(), update)


def chain(*args: GradientTransformation) -> GradientTransformation:
    """The transformations one after another. Its state is a tuple of theirs."""
    for part in args:
        require_transformation("chain", part)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, tuple[Any, ...]]:
        if type(state) is not tuple or len(state) != len(args):
            raise DTypeError(f"chain: the state must be the tuple of {len(args)} states from init")
        states = []
        for part, old in zip(args, state, strict=True):
            updates, new = part.update(updates, old, params)
            states.append(new)
        return updates, tuple(states)

    return GradientTransformation(lambda params: tuple(part.init(params) for part in args), update)


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, leaf by leaf, in the dtype of each parameter."""
    leaves, structure = pytrees.flatten(params)
    changes = pytrees.flatten_as("apply_updates: updates", updates, structure)
    values = [together(x, change)[0] for x, change in zip(leaves, changes, strict=True)]
    steps = leaves_beside("apply_updates", "updates", updates, structure.unflatten(values))
    return structure.unflatten(
        [asarray(x + step, x.dtype) for x, step in zip(values, steps, strict=True)]
    )
