"""The ops that can be imported. Each is a function whose annotations say how it takes its operands.

Inputs go to its parameters by position, and attributes by name, so one parameter serves for an
attribute that later became an input. It returns a value or a tuple of them, or `NotImplemented` for
ONNX's own definition to be used.

    Array   on the device
    Data    the same, but a NumPy array if all such operands are known, so it may only be moved
    Value   as it is
    Sizes   a list of ints and dynamic sizes
    Ints    a list of ints
    Host    a NumPy array
    Wire    with where it came from

A parameter `node` gets the `Node`, and `scope` the `Scope`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from legato.onnx.shapes.sizes import Size

Data: TypeAlias = Any
Sizes: TypeAlias = list[Size]
Ints: TypeAlias = list[int]
#: How an op runs in a model that was narrowed to half precision. By default it is narrow if all
#: but its constants are. It may also be so if any operand is narrow or a weight, or be always wide,
#: or see to that itself.
Precision: TypeAlias = Literal["follow", "weighted", "wide", "own"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    signature: inspect.Signature
    precision: Precision
    #: Whether it is cheap arithmetic, which is done at import if its operands are known.
    folds: bool
    #: What it cannot do, for the table of ops.
    limits: str


OPS: dict[str, Op] = {}


def op(
    *names: str, precision: Precision = "follow", folds: bool = False, limits: str = ""
) -> Callable[[F], F]:
    def register(function: F) -> F:
        definition = Op(function, inspect.signature(function), precision, folds, limits)
        OPS.update(dict.fromkeys(names, definition))
        return function

    return register


def refuse(**options: object) -> None:
    """Raise if a node has any of these inputs, outputs or attributes, which are not served."""
    if given := [name for name, x in options.items() if x is not None and x is not False]:
        raise ValueError(f"legato does not support its {' or '.join(given)}")
