"""A user's own CUDA kernel, beside a definition of what it computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from legato._util.errors import ArgumentError, DTypeError
from legato.ir.dim import Size
from legato.ir.graph import Params, TensorType
from legato.ops.core.apply import Composite, listed
from legato.ops.core.arguments import (
    as_int,
    as_size,
    as_sizes,
    exact_key,
    is_hashable,
    require_function,
)
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, beside, device_of

_MAX_THREADS = 1024


@dataclass(frozen=True)
class Kernel:
    """A CUDA C++ kernel, and how to launch it: `blocks` blocks of `threads` threads.

    `source` defines `extern "C" __global__ void name(...)`, whose parameters are a pointer to each
    operand, a pointer to each result, and a `long long` for each of `sizes`. Arrays are dense,
    row-major and aligned to 256 bytes. It must write every element of each result.
    """

    source: str
    name: str
    blocks: Size
    threads: int
    sizes: Sequence[Size] = ()

    def __post_init__(self) -> None:
        if not (
            isinstance(self.source, str) and isinstance(self.name, str) and self.name.isidentifier()
        ):
            raise DTypeError("Kernel takes the source, and then the name of the kernel in it")
        object.__setattr__(self, "blocks", as_size("Kernel", "blocks", self.blocks))
        object.__setattr__(self, "sizes", as_sizes("Kernel", self.sizes))
        if as_int("Kernel", "threads", self.threads, 1) > _MAX_THREADS:
            raise ArgumentError(
                f"Kernel: a block has at most {_MAX_THREADS} threads, not {self.threads}"
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomOp(Composite):
    kernel: Callable[..., Any]

    def __post_init__(self) -> None:
        """A user's op is not registered, so its name may be anything."""

    def kernel_for(self, operands: Sequence[TensorType], params: Params) -> Kernel | None:
        found = self.kernel(*operands, **dict(params["options"]))
        if not isinstance(found, Kernel | None):
            raise DTypeError(
                f"{self.name}: kernel must return a Kernel or None, not {type(found).__name__}"
            )
        return found


def custom_op(
    *, kernel: Callable[..., Kernel | None]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function of arrays, so that on a GPU a kernel of your own runs in its place.

    The function takes arrays by position and hashable options by name, and returns an array or a
    tuple of them. A number passed by position becomes an array, and it may close over no traced
    one. It gives the shapes, runs on other devices, and defines derivatives and `vmap`.

    `kernel` gets the same options, and for each array an object with its `shape`, `size` and
    `dtype`, where a size may be a `Dim`. It returns a `Kernel`, or None to have the function run.
    """
    require_function("custom_op", kernel)

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        require_function("custom_op", function)
        name = getattr(function, "__name__", "custom_op")
        # For each set of options and number of results: whether they came in a tuple.
        tupled: dict[tuple[Any, int], bool] = {}

        def expansion(
            *operands: Array, options: tuple[tuple[str, Any], ...], key: object
        ) -> list[Array]:
            results = function(*operands, **dict(options))
            tupled[key, len(listed(results))] = isinstance(results, Sequence)
            return [asarray(x) for x in listed(results)]

        op = CustomOp(name=name, expansion=expansion, kernel=kernel, keeps_kernel=True, samples=())

        @functools.wraps(function, updated=())
        def call(*operands: Any, **options: Any) -> Any:
            items = tuple(sorted(options.items()))
            if not is_hashable(items):
                raise DTypeError(
                    f"{name}: pass arrays by position; options by name must be hashable"
                )
            key = exact_key(items)
            results = op.many(
                *(beside(x, device_of(operands)) for x in operands), options=items, key=key
            )
            return tuple(results) if tupled[key, len(results)] else results[0]

        return call

    return define
