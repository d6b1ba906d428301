"""Walking a graph of ATen ops inside a trace."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

import legato as lg
from legato import Array, extend
from legato.torch.lowering.registry import Lowering, lowering_of
from legato.torch.lowering.sizes import Size, Sizes, bounds, same
from legato.torch.tensors import TORCH_DTYPES, DType, InputError, as_dtype, to_array

DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
# The ops that a spelled-out norm or GELU can end with.
_ENDINGS = ("add", "div", "mul")
# The most casts, copies and views between a softmax and its matmul.
_MAX_VIEWS = 12
# What a lowering raises for arguments that it does not take, though PyTorch may.
_REFUSALS = (lg.CompileError, lg.DTypeError, lg.TraceError, lg.ArgumentError, lg.ShapeError)
# PyTorch, legato, and the code that FX and the standard library put between them.
_LIBRARIES = (
    *(x.__path__[0] + os.sep for x in (torch, lg)),
    "<eval_with_key>",
    contextlib.__file__,
)
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def example_of(node: fx.Node) -> Any:
    """What PyTorch knows of the node's value: fake tensors and symbolic numbers."""
    return node.meta.get("val")


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of branches and loops too."""
    for inner in module.modules():
        yield from inner.graph.nodes if isinstance(inner, fx.GraphModule) else ()


def is_random(node: fx.Node) -> bool:
    tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return tagged and has_dropout(named_arguments(node.target, node.args, node.kwargs), True)


def is_assertion(node: fx.Node) -> bool:
    assertions = torch.ops.aten._assert_scalar, torch.ops.aten._assert_async
    return getattr(node.target, "overloadpacket", None) in assertions


def has_dropout(arguments: Mapping[str, Any], otherwise: bool = False) -> bool:
    """For an op that has no such argument, `otherwise`."""
    chance = arguments.get("dropout_p", arguments.get("dropout", otherwise))
    return bool(chance) and arguments.get("train") is not False


def is_size_type(argument: Any) -> bool:
    """Whether an argument of a schema takes integers, rather than numbers of any kind."""
    return "int" in str(argument.type)


def is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES)


def describe(node: fx.Node) -> str:
    """The node's name, and the line of the user's that it came from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if is_users_file(frame[0])]
    return f"{node.name} ({os.path.basename(own[-1][0])}:{own[-1][1]})" if own else str(node.name)


def declined_by(error: lg.Error) -> Sequence[fx.Node]:
    """The nodes whose lowerings declined them, in the trace that ended with `error`."""
    return getattr(error, "declined", ())


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the op's schema, in order."""
    return {
        argument.name: args[n]
        if n < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for n, argument in enumerate(op._schema.arguments)
    }


@dataclass(frozen=True)
class Site:
    """What a lowering may need besides the op's arguments."""

    node: fx.Node
    scope: Scope
    #: What PyTorch knows of the result.
    example: Any
    #: The random key, if the op brought its own.
    own_key: Array | None = None

    @property
    def dtype(self) -> DType:
        return as_dtype(self._first.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """A size is None if it is not known yet."""
        return tuple(map(self.scope.sizes.find, self._first.shape))

    @property
    def _first(self) -> Any:
        return self.example[0] if isinstance(self.example, tuple | list) else self.example

    def key(self) -> Array:
        return self.scope.next_key() if self.own_key is None else self.own_key


class Scope:
    """One walk of a graph and its subgraphs."""

    def __init__(self, sizes: Sizes, seed: Array | None = None, is_training: bool = False) -> None:
        self.sizes, self._is_training = sizes, is_training
        self.values: dict[fx.Node, Any] = {}
        #: What the graph asserts of its data: each condition, and what to say if it is false.
        self.assertions: list[tuple[Array, str]] = []
        self._asserted_at: dict[str, str] = {}
        self._key = None if seed is None else lg.random.key(seed)
        self._draws = 0
        self._measured: dict[int, tuple[Array, Size]] = {}
        #: The integers from data that may be negative, as an index may, by their `id`.
        self._signed: dict[int, Array] = {}

    def next_key(self) -> Array:
        assert self._key is not None
        self._draws += 1
        return lg.random.fold_in(self._key, self._draws)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """The graph's results."""
        graph = module.graph
        self.values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.evaluate(module, graph.nodes)
        return self._resolve(graph.output_node().args[0])

    def evaluate(self, module: fx.GraphModule, nodes: Iterable[fx.Node]) -> None:
        """Where lowerings decline, the first one's error is raised, and `declined_by` has all."""
        declined: dict[fx.Node, lg.Error] = {}
        try:
            for node in nodes:
                if node.op == "get_attr":
                    found = operator.attrgetter(node.target)(module)
                    is_tensor = isinstance(found, torch.Tensor)
                    self.values[node] = _constant(found) if is_tensor else found
                elif node.op == "call_function":
                    try:
                        self.values[node] = self.compute(node)
                    except _REFUSALS as error:
                        declined[node] = error
                        if not self._stand_in(node):
                            break
        except Exception:
            if not declined:  # Otherwise the zeros that stand in may be at fault.
                raise
        for first in declined.values():
            vars(first)["declined"] = list(declined)
            raise first

    def _stand_in(self, node: fx.Node) -> bool:
        """Give it zeros if its sizes are known, so that one trace finds all that is declined."""
        example = example_of(node)
        for x in pytree.tree_leaves(example):
            if not torch.is_tensor(x) or any(self.sizes.find(n) is None for n in x.shape):
                return False
        self.values[node] = self.conform(pytree.tree_map(lambda _: None, example), example)
        return True

    def compute(self, node: fx.Node) -> Any:
        example = example_of(node)
        if node.target in DIVISIONS and isinstance(size := self.values.get(node.args[1]), lg.Dim):
            message = f"{describe(node)}: ZeroDivisionError: the divisor {size} is 0"
            extend.require_at_least(extend.max_size(size, -size), 1, message)
        if isinstance(example, torch.SymInt) and (size := self.sizes.find(example)) is not None:
            return size
        args = self._resolve(node.args)
        kwargs = {name: self._resolve(x) for name, x in node.kwargs.items()}
        place, asserted = describe(node), len(self.assertions)
        with extend.label(place):
            result = self.call(node.target, args, kwargs, Site(node, self, example))
            self._asserted_at.update((message, place) for _, message in self.assertions[asserted:])
            result = self.conform(result, example)
            is_wanted = isinstance(result, Array) and self._recognizes(node)
            return extend.recognize(result) if is_wanted else result

    def _recognizes(self, node: fx.Node) -> bool:
        """The backward of a spelled-out op reads its steps, so they would only be done twice."""
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
        if name == "scaled_dot_product_attention":
            return True
        if self._is_training:
            return False
        return name in _ENDINGS or (name in ("bmm", "mm") and _has_own_softmax(node))

    def _resolve(self, argument: Any) -> Any:
        """Its value, in plain lists where FX has its own."""
        if isinstance(argument, list | tuple):
            return list(map(self._resolve, argument))
        return self.values[argument] if isinstance(argument, fx.Node) else argument

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], site: Site) -> Any:
        lowering = lowering_of(op)
        assert lowering is not None
        wanted = _keywords(lowering)
        if isinstance(op, torch._ops.OpOverload):
            given, args, kwargs = named_arguments(op, args, kwargs), [], {}
            for argument in op._schema.arguments:
                value = given[argument.name]
                if is_size_type(argument):
                    value = lg.tree.map(self.as_size, value)
                if not argument.kwarg_only:
                    args.append(value)
                elif argument.name in wanted:
                    kwargs[argument.name] = value
        return lowering(*args, **kwargs, **({"site": site} if "site" in wanted else {}))

    def as_size(self, number: Any) -> Any:
        """A number from data is read back, once."""
        if not isinstance(number, Array):
            return number
        if id(number) not in self._measured:
            if id(number) in self._signed:
                above, below = (extend.measure(lg.maximum(x, 0)) for x in (number, -number))
                self._measured[id(number)] = number, above - below
            else:
                self._measured[id(number)] = number, extend.measure(number)
        return self._measured[id(number)][1]

    def conform(self, result: Any, example: Any) -> Any:
        if isinstance(example, tuple | list):
            return [self.conform(*pair) for pair in zip(result, example, strict=True)]
        if not isinstance(example, torch.Tensor):
            is_integer = isinstance(example, torch.SymInt) and isinstance(result, Array)
            if is_integer and bounds(example)[0] < 0:
                self._signed[id(result)] = result
            return result
        dtype = as_dtype(example.dtype)
        if result is None:
            sizes = map(self.sizes.find, example.shape)
            return lg.zeros([0 if size is None else size for size in sizes], dtype)
        return self.sizes.conform(cast(result, dtype), example.shape)

    def checked(self, results: Sequence[Array]) -> list[Array]:
        """`results`, which fail as at a bad index unless the assertions so far hold."""
        guarded = list(results)
        for n, result in enumerate(results):
            for holds, message in self.assertions:
                place = self._asserted_at.get(message)
                with extend.label(place) if place else contextlib.nullcontext():
                    text = message.removeprefix(f"{place}: ")
                    guarded[n] = extend.checked(guarded[n], holds, text)
            # A result with no elements is never computed, and so checks nothing.
            if is_nonzero(result.size):
                break
        self.assertions.clear()
        return guarded


def _has_own_softmax(matmul: fx.Node) -> bool:
    """Whether nothing else needs the weights of an attention that may end here."""
    node = matmul.all_input_nodes[0]
    for _ in range(_MAX_VIEWS):
        # Assertions and sizes only look at its type.
        readers = [
            x
            for x in node.users
            if x.op == "output" or pytree.tree_any(torch.is_tensor, example_of(x))
        ]
        if len(readers) > 1 or not node.all_input_nodes:
            return False
        if node.target is torch.ops.aten._softmax.default:
            return True
        node = node.all_input_nodes[0]
    return False


def provided(result: Array, holds: Array | bool, message: str) -> Array:
    """`result`, of an op that eager PyTorch refuses unless all of `holds` is true."""
    if isinstance(holds, Array):
        return extend.checked(result, holds.all() | (lg.asarray(result.size) == 0), message)
    if not holds:
        raise InputError(message)
    return result


def require_fit(number: Any, dtype: torch.dtype) -> None:
    """Refuse a Python number that eager PyTorch does not fill a tensor of `dtype` with."""
    if isinstance(number, int | float | complex):
        try:
            with _disable_current_modes():
                torch.full((2,), number, dtype=dtype, device="cpu")
        except RuntimeError as error:
            raise InputError(f"{number}: {error}") from None


def fitted(number: Any, dtype: DType) -> Array:
    """`cast`, for a number that must fit `dtype`. A symbolic integer is checked at each call."""
    require_fit(number, TORCH_DTYPES[dtype])
    result = cast(number, dtype)
    is_narrow = dtype == lg.float16 or (dtype.kind in "iu" and dtype.itemsize < 8)
    if isinstance(number, Array | lg.Dim) and is_narrow:
        wide = lg.asarray(number, lg.float64)
        limits = lg.finfo(dtype) if dtype == lg.float16 else lg.iinfo(dtype)
        # PyTorch lets a negative number wrap around in an unsigned dtype.
        holds = (wide >= (limits.min or -limits.max)) & (wide <= limits.max)
        holds = holds | ~lg.isfinite(wide) if dtype == lg.float16 else holds
        return provided(result, holds, f"a value cannot be converted to {dtype} without overflow")
    return result


def is_nonzero(number: Any) -> bool:
    """Whether that is known while tracing."""
    if isinstance(number, lg.Dim):
        return same(extend.max_size(number, 1), number)
    return not isinstance(number, Array) and number != 0


def cast(x: Any, dtype: DType) -> Array:
    """An array or a number as `dtype`. As in PyTorch, an imaginary part is dropped."""
    array = lg.asarray(x if isinstance(x, Array | lg.Dim) else np.asarray(x))
    if array.dtype.kind == "c" and dtype.kind not in "cb":
        array = array.real
    if array.dtype != dtype == lg.float8_e4m3fn and _saturates_e4m3():
        array = lg.clip(array.astype(lg.float32), lg.finfo(dtype).min, lg.finfo(dtype).max)
    return array if array.dtype == dtype else array.astype(dtype)


@functools.cache
def _saturates_e4m3() -> bool:
    """Newer releases do. Older ones overflow to NaN, as legato does."""
    with _disable_current_modes():
        return not torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def widen(x: Array) -> Array:
    return x.astype(lg.float32) if x.dtype in (lg.float16, lg.bfloat16) else x


def is_one(size: Size) -> bool:
    return same(size, 1)


def _constant(tensor: torch.Tensor) -> Array:
    with extend.untraced():
        host = np.asarray(to_array(tensor.cpu(), "reference"))
    return lg.asarray(host)


@functools.cache
def _keywords(lowering: Lowering | Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(lowering).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
