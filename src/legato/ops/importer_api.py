"""What an importer of other libraries' models needs, beyond the functions of arrays."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from legato._util.errors import ArgumentError, OutOfRangeError
from legato._util.source import Source, attributed_to
from legato.ir import builder, dim, dtypes
from legato.ir.dim import Size
from legato.ops.core import pytrees
from legato.ops.core.apply import apply
from legato.ops.core.arguments import as_axis, as_int, as_shape, replaced, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype, require_within, together
from legato.ops.indexing import gather, nonzero_unique
from legato.ops.pointwise import logic
from legato.ops.shape import creation, views

_MAX_SIZE = 2**48


def min_size(a: Size, b: Size) -> Size:
    """The lesser of two sizes, either of which may be dynamic."""
    return dim.minimum(a, b)


def max_size(a: Size, b: Size) -> Size:
    """The greater of two sizes, either of which may be dynamic."""
    return dim.maximum(a, b)


def size_names(size: Size) -> set[str]:
    """The names of the dynamic sizes that `size` is made of."""
    return dim.names_in([size])


def size_at(size: Size, sizes: Mapping[str, int]) -> int:
    """The value of `size` when its names have these values."""
    for name in size_names(size) - sizes.keys():
        raise ArgumentError(f"size_at: {size} needs a value for {name}")
    return dim.evaluate(size, sizes)


def require_at_least(a: Size, b: Size, message: str) -> None:
    """Raise a `ShapeError` unless `a >= b`: now if that is decided, and else at each call."""
    builder.require_at_least(a, b, message)


def checked(x: ArrayLike, holds: ArrayLike, message: str) -> Array:
    """`x`, which fails with `message`, as at a bad index, unless the scalar `holds` is true.

    Only what is used is checked, so go on with the result.
    """
    array, condition = together(x, holds)
    require_rank("checked", "the condition", condition.shape, 0)
    failed = require_within(astype(logic.logical_not(condition), dtypes.int32), 0, 0, message)
    return logic.where(failed == 0, array, creation.zeros_like(array))


def measure(count: ArrayLike, name: str = "size") -> Size:
    """The value of an integer scalar, as a size. Under `jit` the host waits to read it.

    A negative one fails as a bad index does.
    """
    array = asarray(count)
    gather.require_integers("measure", array._type)
    require_rank("measure", "the count", array.shape, 0)
    message = f"{name} is negative or huge, and so cannot be a size"
    checked = require_within(astype(array, dtypes.int64), 0, _MAX_SIZE, message)
    return nonzero_unique.measured(name, lambda: checked, None)


def narrow(x: ArrayLike, axis: int, start: Size, count: Size, step: int = 1) -> Array:
    """`count` slices along `axis`. Unlike indexing it clamps nothing, so the size stays `count`."""
    array, step = asarray(x), as_int("narrow", "step", step)
    axis, (count,) = as_axis("narrow", axis, array.ndim), as_shape("narrow", [count])
    length = array.shape[axis]
    message = f"narrow: {count} slices from {start} in steps of {step} do not fit in {length}"
    # The ends of no slices at all lie one step beyond each other.
    if not dim.same(count, 0):
        low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        builder.require_at_least(low, 0, message, OutOfRangeError)
        builder.require_at_least(length - 1, high, message, OutOfRangeError)
    return apply(
        views.slice_p,
        array,
        starts=replaced([0] * array.ndim, axis, start),
        steps=replaced([1] * array.ndim, axis, step),
        shape=replaced(array.shape, axis, count),
    )


def label(text: str) -> AbstractContextManager[None]:
    """Have errors and profiles name what is done inside by `text`, in place of a line of Python."""
    return attributed_to(Source(str(text), 0, ""))


def is_tracing() -> bool:
    """Whether ops are being recorded, as inside `jit`."""
    return builder.current_builder.get() is not None


@contextmanager
def untraced() -> Iterator[None]:
    """Run ops at once, even inside `jit`. Their results are constants to it."""
    token = builder.current_builder.set(None)
    try:
        yield
    finally:
        builder.current_builder.reset(token)


def named_results(results: Any, names: Sequence[str] = ()) -> list[tuple[str, Any]]:
    """A program's results with its `output_names`, or else with their dotted paths.

    A path starts with "output" unless the results are a dict or a named tuple.
    """
    if names:
        return list(zip(names, pytrees.flatten(results)[0], strict=True))
    has_keys = isinstance(results, dict) or hasattr(results, "_fields")
    return pytrees.named_leaves(results, "" if has_keys else "output")


class AnyName(inspect.Parameter):
    """A parameter whose name need not be an identifier."""

    __slots__ = ("_label",)

    def __init__(self, name: str, kind: Any, **options: Any) -> None:
        super().__init__("x", kind, **options)
        self._label = name

    @property
    def name(self) -> str:
        return self._label


class Named:
    """`function`, for `jit` to make a program whose arguments and results have any names.

    It gets its arguments by position, and gives an array for each of `outputs`.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self._function, self.__name__, self.outputs = function, name, tuple(outputs)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([AnyName(x, kind) for x in inputs])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*self.__signature__.bind(*args, **kwargs).args)
