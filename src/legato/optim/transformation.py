"""`GradientTransformation`, and the handling of pytrees and counts that all of them share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ops.core import pytrees
from legato.ops.core.arguments import require_shape
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, device_of, to_host, together
from legato.ops.pointwise.arithmetic import minimum
from legato.ops.pointwise.transcendental import expm1, log
from legato.ops.shape.creation import zeros

_MAX_COUNT = np.iinfo(np.int32).max


class Update(Protocol):
    def __call__(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]: ...


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(updates, state, params=None)` new ones of both."""

    init: Callable[[Any], Any]
    update: Update


def leaves_beside(name: str, what: str, tree: Any, template: Any) -> list[Array]:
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


def as_arrays(tree: Any) -> Any:
    leaves, structure = pytrees.flatten(tree)
    return structure.unflatten(together(*leaves))


def with_leaves(tree: Any, leaves: Iterable[Array | None]) -> Any:
    return pytrees.flatten(tree)[1].unflatten(leaves)


def zero_moments(name: str, params: Any, dtype_for: Callable[[DType], DType]) -> Any:
    """Zeros for each parameter, on its device."""
    leaves, structure = pytrees.flatten(params)
    moments, usual = [], device_of(leaves)
    for leaf in leaves:
        x, device = (leaf, leaf.device) if isinstance(leaf, Array) else (to_host(leaf), usual)
        if not dtypes.is_inexact(x.dtype):
            raise DTypeError(f"{name}: parameters must be floating or complex, not {x.dtype}")
        moments.append(zeros(x.shape, dtype_for(dtypes.widened(x.dtype)), device=device))
    return structure.unflatten(moments)


def storage_rule(dtype: Any) -> Callable[[DType], DType]:
    """The rule that keeps real moments in `dtype`, unless that is None."""
    if dtype is None:
        return lambda usual: usual
    chosen = dtypes.as_dtype(dtype)
    if dtypes.kind(chosen) != "float":
        raise DTypeError(f"an optimizer keeps its moments in a floating dtype, not {chosen}")
    return lambda usual: chosen if dtypes.kind(usual) == "float" else usual


def first_count(params: Any) -> Array:
    return asarray(0, dtypes.int32, device_of(pytrees.flatten(params)[0]))


def increment(count: Array) -> Array:
    return minimum(count, _MAX_COUNT - 1) + 1


def require_state(name: str, state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise DTypeError(
            f"{name}: the state must be the {kind.__name__} from init, not {type(state).__name__}"
        )


def scaled(x: Array, scalar: Array) -> Array:
    """A product in the precision of `x`, and on its device."""
    return x * asarray(scalar, dtypes.real_of(x.dtype), x.device)


def bias_correction(decay: float, count: Array) -> Array:
    """`1 / (1 - decay ** count)`, in float64."""
    return -1 / expm1(log(asarray(decay, dtypes.float64, count.device)) * count)


def require_transformation(name: str, value: Any) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise DTypeError(f"{name} takes gradient transformations, not {type(value).__name__}")


def mask_flags(name: str, mask: Any, params: Any) -> list[bool]:
    """Whether `mask`, a pytree of bools or a function that gives one, selects each leaf."""
    # A module of bools is callable too.
    if callable(mask) and not isinstance(mask, pytrees.Record):
        mask = mask(params)
    flags, structure = pytrees.flatten(True if mask is None else mask)
    try:
        flags = pytrees.broadcast_leaves(flags, structure, params)
    except ValueError:
        raise DTypeError(
            f"{name}: the mask {pytrees.describe(structure)} does not fit the parameters "
            f"{pytrees.describe(pytrees.flatten(params)[1])}"
        ) from None
    for flag in flags:
        if isinstance(flag, str) or getattr(flag, "ndim", 0) > 0:
            found = repr(flag) if isinstance(flag, str) else f"an array of shape {list(flag.shape)}"
            raise DTypeError(f"{name}: the mask takes one bool for a parameter, not {found}")
    return list(map(bool, flags))
