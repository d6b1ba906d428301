"""Gradient transformations. Moments and updates are float32 for an fp16 or bf16 parameter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ops.core import pytrees
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, asarray, device_of, to_host, together, widen
from legato.ops.pointwise.arithmetic import minimum, squared_magnitude
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import expm1, log, sqrt
from legato.ops.reduce.reductions import root
from legato.ops.shape.creation import zeros
from legato.optim.schedules import Schedule
from legato.runtime.saved.pytree_json import known_as

LearningRate: TypeAlias = ArrayLike | Schedule

_MAX_COUNT = np.iinfo(np.int32).max


class Update(Protocol):
    def __call__(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]: ...


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(updates, state, params=None)` new ones of both."""

    init: Callable[[Any], Any]
    update: Update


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


def _beside(name: str, what: str, tree: Any, template: Any) -> list[Array]:
    """The leaves of `tree`, which must match those of `template`, on their devices."""
    wanted, structure = pytrees.flatten(template)
    leaves = pytrees.flatten_as(f"{name}: {what}", tree, structure)
    arrays = []
    for path, leaf, model in zip(structure.paths(), leaves, wanted, strict=True):
        array = together(leaf, model)[0]
        place = "".join(f"[{key!r}]" for key in path)
        require_shape(name, what + place, array.shape, model.shape)
        arrays.append(array)
    return arrays


def _arrays(tree: Any) -> Any:
    leaves, structure = pytrees.flatten(tree)
    return structure.unflatten(together(*leaves))


def _like(tree: Any, leaves: Sequence[Array]) -> Any:
    return pytrees.flatten(tree)[1].unflatten(leaves)


def _moments(name: str, params: Any, dtype_for: Callable[[DType], DType]) -> Any:
    """Zeros for each parameter, on its device."""
    leaves, structure = pytrees.flatten(params)
    moments, usual = [], device_of(leaves)
    for leaf in leaves:
        x, device = (leaf, leaf.device) if isinstance(leaf, Array) else (to_host(leaf), usual)
        if not dtypes.is_inexact(x.dtype):
            raise DTypeError(f"{name}: parameters must be floating or complex, not {x.dtype}")
        moments.append(zeros(x.shape, dtype_for(dtypes.widened(x.dtype)), device=device))
    return structure.unflatten(moments)


def _stored_as(dtype: Any) -> Callable[[DType], DType]:
    """The rule that keeps real moments in `dtype`, unless that is None."""
    if dtype is None:
        return lambda usual: usual
    chosen = dtypes.as_dtype(dtype)
    if dtypes.kind(chosen) != "float":
        raise DTypeError(f"an optimizer keeps its moments in a floating dtype, not {chosen}")
    return lambda usual: chosen if dtypes.kind(usual) == "float" else usual


def _first_count(params: Any) -> Array:
    return asarray(0, dtypes.int32, device_of(pytrees.flatten(params)[0]))


def _next(count: Array) -> Array:
    return minimum(count, _MAX_COUNT - 1) + 1


def _require_state(name: str, state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise DTypeError(
            f"{name}: the state must be the {kind.__name__} from init, not {type(state).__name__}"
        )


def _step_size(name: str, learning_rate: LearningRate, count: Array) -> Array:
    """Minus the learning rate, in float64."""
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    scalar = asarray(rate, dtypes.float64, count.device)
    require_rank(name, "the learning rate", scalar.shape, 0)
    return -scalar


def _times(x: Array, scalar: Array) -> Array:
    """A product in the precision of `x`, and on its device."""
    return x * asarray(scalar, dtypes.real_of(x.dtype), x.device)


def sgd(
    learning_rate: LearningRate,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """Gradient descent. `learning_rate` is a number, a scalar array or a schedule.

    With `momentum`, it follows `trace = gradient + momentum * trace`.
    """
    stored_as = _stored_as(accumulator_dtype)

    def init(params: Any) -> SgdState:
        trace = None if momentum is None else _moments("sgd", params, stored_as)
        return SgdState(_first_count(params), trace)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, SgdState]:
        _require_state("sgd", state, SgdState)
        count, trace = _arrays(state)
        size = _step_size("sgd", learning_rate, count)
        if momentum is None:
            gradients = together(*pytrees.flatten(updates)[0], count)[:-1]
            directions = [widen(as_inexact(g)) for g in gradients]
        else:
            gradients = [widen(g) for g in _beside("sgd", "updates", updates, trace)]
            traces = [
                asarray(g + momentum * widen(old), old.dtype)
                for g, old in zip(gradients, pytrees.flatten(trace)[0], strict=True)
            ]
            directions = [
                g + momentum * widen(new) if nesterov else widen(new)
                for g, new in zip(gradients, traces, strict=True)
            ]
            trace = _like(trace, traces)
        return _like(updates, [_times(x, size) for x in directions]), SgdState(_next(count), trace)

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
        values = _beside("adamw", "params", params, template)
        flags = _flags(mask(params) if callable(mask) else mask, params)
        return [
            x + weight_decay * widen(value) if decays else x
            for x, value, decays in zip(directions, values, flags, strict=True)
        ]

    return _adam("adamw", learning_rate, b1, b2, eps, eps_root, mu_dtype, decay)


def _flags(mask: Any, params: Any) -> list[bool]:
    """Whether `mask` selects each leaf of `params`."""
    flags, structure = pytrees.flatten(True if mask is None else mask)
    try:
        flags = pytrees.broadcast_leaves(flags, structure, params)
    except ValueError:
        raise DTypeError(
            f"adamw: the mask {pytrees.describe(structure)} does not fit the parameters "
            f"{pytrees.describe(pytrees.flatten(params)[1])}"
        ) from None
    return list(map(bool, flags))


def _unbias(decay: float, count: Array) -> Array:
    """`1 / (1 - decay ** count)`, in float64."""
    return -1 / expm1(log(asarray(decay, dtypes.float64, count.device)) * count)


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
    stored_as = _stored_as(mu_dtype)

    def init(params: Any) -> AdamState:
        mu, nu = _moments(name, params, stored_as), _moments(name, params, dtypes.real_of)
        return AdamState(_first_count(params), mu, nu)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, AdamState]:
        _require_state(name, state, AdamState)
        state = _arrays(state)
        size, count = _step_size(name, learning_rate, state.count), _next(state.count)
        first_gain, second_gain = _unbias(b1, count), _unbias(b2, count)
        gradients = map(widen, _beside(name, "updates", updates, state.mu))
        mus, nus, directions = [], [], []
        for g, mu, nu in zip(gradients, *(pytrees.flatten(x)[0] for x in state[1:]), strict=True):
            # The step is made from the moments as they are stored, so one kernel does all three.
            mus.append(asarray(b1 * widen(mu) + (1 - b1) * g, mu.dtype))
            nus.append(asarray(b2 * nu + (1 - b2) * squared_magnitude(g), nu.dtype))
            spread = sqrt(_times(nus[-1], second_gain) + eps_root) + eps
            directions.append(_times(widen(mus[-1]), first_gain) / spread)
        steps = [_times(x, size) for x in adjust(directions, state.mu, params)]
        return _like(updates, steps), AdamState(count, _like(state.mu, mus), _like(state.nu, nus))

    return GradientTransformation(init, update)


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
        return _like(updates, [_times(x, scale) for x in leaves]), state

    return GradientTransformation(lambda params: EmptyState(), update)


def chain(*args: GradientTransformation) -> GradientTransformation:
    """The transformations one after another. Its state is a tuple of theirs."""
    for part in args:
        if not (hasattr(part, "init") and hasattr(part, "update")):
            raise DTypeError(f"chain takes gradient transformations, not {type(part).__name__}")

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
    steps = _beside("apply_updates", "updates", updates, structure.unflatten(values))
    return structure.unflatten(
        [asarray(x + step, x.dtype) for x, step in zip(values, steps, strict=True)]
    )
