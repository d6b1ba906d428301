"""Keeping ops whole through AOTAutograd, which would spell them out or pick a library's kernel.

While a graph is traced, each stands in for an op of our own, `legato::NAME`. Its gradient is
`legato::NAME_backward`, which is lowered by differentiating the lowering of the forward.
Attention alone keeps more than its operands, so that its backward need not run the forward again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree

import legato as lg
from legato import Array
from legato.torch.dynamo.recurrent_ops import CELLS, LAYER_OPS, result_shapes, with_autocast
from legato.torch.lowering.interpreter import Site, example_of, has_dropout, named_arguments
from legato.torch.lowering.substitutes import define, is_transformed
from legato.torch.lowering.validation import COMPOSITE, checked
from legato.torch.ops.attention import attention_backward, attention_forward
from legato.torch.ops.convolution import RESIZINGS

_ATTENTION = "scaled_dot_product_attention.default"
WHOLE = [
    _ATTENTION,
    "stft.default",
    "stft.center",
    "istft.default",
    "layer_norm.default",
    "group_norm.default",
    "rms_norm.default",
    "_weight_norm.default",
    "cross_entropy_loss.default",
    "nll_loss_nd.default",
    *LAYER_OPS,
    "pad.default",
    *(f"{pool}_pool{n}d.default" for pool in ("avg", "max", "adaptive_avg") for n in (1, 2, 3)),
    *RESIZINGS,
]
# Every tensor passes one of these, whether or not it needs a gradient.
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
_DEFAULTS = re.compile(r"=(\[[^\]]*\]|[^,]+)|\*, ")


def split_arguments(op: Any, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of one of our ops, as the original `op` takes them."""
    pairs = list(zip(op._schema.arguments, values, strict=False))
    by_name = {argument.name: x for argument, x in pairs if argument.kwarg_only}
    return [x for argument, x in pairs if not argument.kwarg_only], by_name


class _WholeOp:
    """Our two ops for one of ATen's. They take all its arguments by position, and then a seed."""

    def __init__(self, full_name: str) -> None:
        family, overload = full_name.split(".")
        self.original = getattr(getattr(torch.ops.aten, family), overload)
        name = family if overload == "default" else f"{family}_{overload}"
        listed, results = str(self.original._schema).partition("(")[2].rsplit(") -> ", 1)
        self._parameters = f"{_DEFAULTS.sub('', listed)}, Tensor? seed"
        self.forward = define(f"{name}({self._parameters}) -> {results}", self._fake, self._lower)
        self.backward = self._define_backward(name)

    def _define_backward(self, name: str) -> Any:
        return define(
            f"{name}_backward(Tensor[] grads, bool[] needed, {self._parameters}) -> Tensor[]",
            _fake_gradients,
            self._lower_backward,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_transformed():
            results = self.original.decompose(*args, **kwargs)
            # The usual kernel is registered under this alias, and only found by it.
            key = DispatchKey.Autograd
            return (
                self.original._op_dk(key, *args, **kwargs) if results is NotImplemented else results
            )
        return self._call(named_arguments(self.original, args, kwargs))

    def _call(self, given: dict[str, Any]) -> Any:
        device = next(iter(given.values())).device
        seed = torch.randint(2**62, (), device=device) if has_dropout(given) else None
        return self._apply([*given.values(), seed])

    def _apply(self, values: Sequence[Any]) -> Any:
        return _Differentiable.apply(self, values, *_tensors(values))

    def _fake(self, *values: Any) -> Any:
        # The original gives the strides that the user's code was traced with.
        args, kwargs = split_arguments(self.original, values)
        results = self.original.decompose(*args, **kwargs)
        results = self.original(*args, **kwargs) if results is NotImplemented else results
        return pytree.tree_map(torch.empty_like, results)

    def _lower(self, *values: Any, site: Site) -> Any:
        key = None if values[-1] is None else lg.random.key(values[-1])
        own = dataclasses.replace(site, own_key=key)
        return site.scope.call(self.original, *split_arguments(self.original, values), own)

    def _lower_backward(
        self, grads: Sequence[Array], needed: Sequence[bool], *values: Any, site: Site
    ) -> Any:
        leaves, structure = lg.tree.flatten(values)
        places = [n for n, x in enumerate(leaves) if isinstance(x, Array)]
        places = [n for n, wanted in zip(places, needed, strict=True) if wanted]
        examples = list(map(example_of, site.node.args[0]))

        def forward(*arrays: Array) -> list[Array]:
            varied = dict(zip(places, arrays, strict=True))
            given = lg.tree.unflatten(structure, [varied.get(n, x) for n, x in enumerate(leaves)])
            results = self._lower(*given, site=dataclasses.replace(site, example=examples))
            return list(site.scope.conform(lg.tree.leaves(results), examples))

        return lg.vjp(forward, *(leaves[n] for n in places))[1](list(grads))


class _Attention(_WholeOp):
    """Where a gradient is wanted, its forward also gives the statistics of the softmax."""

    def _define_backward(self, name: str) -> Any:
        self.keeping = define(
            f"{name}_forward({self._parameters}) -> (Tensor, Tensor, Tensor)",
            self._fake_kept,
            attention_forward,
        )
        return define(
            f"{name}_backward(Tensor grad, Tensor[] kept, bool[] needed, {self._parameters}) "
            "-> Tensor[]",
            lambda grad, *rest: _fake_gradients(*rest),
            attention_backward,
        )

    def _apply(self, values: Sequence[Any]) -> Any:
        if torch.is_grad_enabled() and any(x.requires_grad for x in _tensors(values)):
            return _KeepingStatistics.apply(self, values, *_tensors(values))
        return self.forward(*values)

    def _fake_kept(self, *values: Any) -> tuple[Tensor, ...]:
        result = self._fake(*values)
        wide = torch.promote_types(result.dtype, torch.float32)
        return result, *(result.new_empty(result.shape[:-1], dtype=wide) for _ in range(2))


class _Recurrence(_WholeOp):
    """`nn.LSTM`, `nn.GRU` or `nn.RNN`, with all its layers."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_transformed():  # Dynamo makes a graph break of this error.
            raise NotImplementedError("legato has no recurrent layer for torch.func or forward AD")
        given = named_arguments(self.original, args, kwargs)
        return with_autocast(self.original.__name__, given, self._call)

    def _fake(self, *values: Any) -> Any:
        return result_shapes(named_arguments(self.original, values, {}))


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _fake_gradients(grads: Sequence[Tensor], needed: Sequence[bool], *values: Any) -> list[Tensor]:
    return [
        torch.empty_like(x) for x, wanted in zip(_tensors(values), needed, strict=True) if wanted
    ]


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, op: _WholeOp, values: Sequence[Any], *tensors: Tensor) -> Any:
        ctx.op, ctx.values = op, values
        ctx.save_for_backward(*tensors)
        return op.forward(*values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, ctx.saved_tensors, list(grads))


class _KeepingStatistics(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, op: _Attention, values: Sequence[Any], *tensors: Tensor) -> Any:
        ctx.op, ctx.values = op, values
        kept = op.keeping(*values)
        ctx.save_for_backward(*kept, *tensors)
        return kept[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, row_max, log_row_sum, *tensors = ctx.saved_tensors
        return _gradients(ctx, tensors, grad, [result, row_max, log_row_sum])


def _gradients(ctx: Any, tensors: Sequence[Tensor], *first: Any) -> tuple[Tensor | None, ...]:
    """What the op's backward gives, which takes `first` before its other arguments."""
    saved, needed = iter(tensors), ctx.needs_input_grad[2:]
    values = pytree.tree_map_only(Tensor, lambda _: next(saved), ctx.values)
    found = iter(ctx.op.backward(*first, list(needed), *values))
    return None, None, *(next(found) if wanted else None for wanted in needed)


@functools.cache
def _whole_ops() -> list[_WholeOp]:
    kinds = {_ATTENTION: _Attention, **dict.fromkeys(LAYER_OPS, _Recurrence)}
    return [kinds.get(name, _WholeOp)(name) for name in WHOLE]


@contextlib.contextmanager
def _replaced(op: Any, keys: Sequence[Any], kernel: Any) -> Iterator[None]:
    """Only PyTorch's Python dispatcher is changed, which eager code in other threads never uses."""
    before = dict(op.py_kernels)
    op.py_kernels.update(dict.fromkeys(keys, kernel))
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


@contextlib.contextmanager
def _spelled_as(kernels: Mapping[Any, Any]) -> Iterator[None]:
    """Replace what each of these composite ops is made of."""
    with contextlib.ExitStack() as stack:
        for op, kernel in kernels.items():
            stack.enter_context(_replaced(op, [DispatchKey.CompositeImplicitAutograd], kernel))
            # With symbolic sizes, fake tensors look in this table first.
            if op in decomposition_table:
                stack.callback(decomposition_table.__setitem__, op, decomposition_table[op])
                decomposition_table[op] = kernel
        yield


def _recurrences() -> list[_WholeOp]:
    return [op for op in _whole_ops() if isinstance(op, _Recurrence)]


def recurrences_by_shape() -> contextlib.AbstractContextManager[None]:
    """For an exported program, in which the layers stay ATen's ops."""
    return _spelled_as(CELLS | {op.original: op._fake for op in _recurrences()})


@contextlib.contextmanager
def keeping_recurrences_whole() -> Iterator[None]:
    """For Dynamo too, which would otherwise unroll them and guard on the number of steps."""
    layers = {op.original: op for op in _recurrences()}
    with _spelled_as(CELLS | layers), contextlib.ExitStack() as stack:
        for original, op in layers.items():
            stack.enter_context(_replaced(original, _KEYS, op))
        yield


@contextlib.contextmanager
def keeping_whole() -> Iterator[None]:
    with keeping_recurrences_whole(), enable_python_dispatcher(), contextlib.ExitStack() as stack:
        for op in _whole_ops():
            stack.enter_context(_replaced(op.original, _KEYS, op))
        key = DispatchKey.CompositeImplicitAutograd
        for aten_op in COMPOSITE:
            kernel = aten_op.py_kernels.get(key) or functools.partial(aten_op._op_dk, key)
            stack.enter_context(_replaced(aten_op, [key], checked(aten_op, kernel)))
        yield
