"""Layers with the arguments, weight names and initial distributions of `torch.nn`'s."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.nn.module import Module, skips_init
from legato.ops import random
from legato.ops.core.arguments import (
    as_choice,
    as_float,
    as_int,
    as_ints,
    as_sizes,
    require_rank,
    require_shape,
)
from legato.ops.core.array import Array, ArrayLike, ShapeLike
from legato.ops.core.conversion import asarray
from legato.ops.linalg.matmul import linear
from legato.ops.nn.conv.convolution import conv1d, conv2d
from legato.ops.nn.embedding import embedding
from legato.ops.nn.norms import layer_norm, rms_norm
from legato.ops.nn.recurrent.lstm_gru import lstm
from legato.ops.pointwise.logic import where
from legato.ops.shape.creation import arange
from legato.ops.shape.padding import pad
from legato.ops.shape.views import concat, stack
from legato.runtime.signature import Spec

#: `pad`'s name for each of PyTorch's modes.
_PADDING_MODES = {"zeros": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Initializer:
    """Makes one layer's weights, each from its own fold of `key`."""

    def __init__(
        self, layer: Module, device: str | None, dtype: Any, key: ArrayLike | None = None
    ) -> None:
        self._name, self._device, self._key = type(layer).__name__, device, key
        self._dtype = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
        self._numbers = itertools.count()

    def size(self, what: str, value: Any) -> int:
        return as_int(self._name, what, value, 0)

    def full(self, shape: Sequence[int], value: float) -> Any:
        return self._made(shape, lambda: np.full(shape, value, self._dtype))

    def normal(self, shape: Sequence[int]) -> Any:
        return self._made(shape, lambda: random.normal(self._next_key(), shape, self._dtype))

    def uniform(self, shape: Sequence[int], fan_in: int) -> Any:
        bound = fan_in**-0.5 if fan_in else 0.0
        return self._made(
            shape, lambda: random.uniform(self._next_key(), shape, self._dtype, -bound, bound)
        )

    def _made(self, shape: Sequence[int], values: Callable[[], ArrayLike]) -> Array | Spec:
        if skips_init.get():
            return Spec(shape, self._dtype)
        return asarray(values(), device=self._device)

    def _next_key(self) -> Array:
        if self._key is None:
            raise ArgumentError(
                f"{self._name} needs key=lg.random.key(seed) for its initial weights; "
                "to load them instead, build the model with lg.nn.skip_init"
            )
        return random.fold_in(self._key, next(self._numbers))


class Linear(Module):
    """`x @ weight.T + bias`, for `x` [..., in_features].

    `weight` [out_features, in_features] and `bias` start uniform within `in_features ** -0.5`.
    """

    weight: Array
    bias: Array | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        key: ArrayLike | None = None,
    ) -> None:
        init = _Initializer(self, device, dtype, key)
        self.in_features = init.size("in_features", in_features)
        self.out_features = init.size("out_features", out_features)
        self.weight = init.uniform((out_features, in_features), in_features)
        self.bias = init.uniform((out_features,), in_features) if bias else None

    def __call__(self, x: ArrayLike) -> Array:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """The rows of `weight` [num_embeddings, embedding_dim], which starts standard normal.

    The row `padding_idx` starts as zeros, and gets no gradient.
    """

    weight: Array

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: Any = None,
        key: ArrayLike | None = None,
    ) -> None:
        init = _Initializer(self, device, dtype, key)
        self.num_embeddings = count = init.size("num_embeddings", num_embeddings)
        self.embedding_dim = init.size("embedding_dim", embedding_dim)
        if padding_idx is not None:
            if not -count <= as_int("Embedding", "padding_idx", padding_idx) < count:
                raise ArgumentError(f"Embedding: padding_idx {padding_idx} is not of {count} rows")
            padding_idx = int(padding_idx) % count
        self.padding_idx = padding_idx
        self.weight = init.normal((count, embedding_dim))
        if padding_idx is not None and isinstance(self.weight, Array):
            rows = arange(count, device=self.weight.device)[:, None]
            self.weight = where(rows == padding_idx, 0, self.weight)

    def __call__(self, indices: ArrayLike) -> Array:
        return embedding(indices, self.weight, self.padding_idx)


def _normalized_shape(init: _Initializer, shape: ShapeLike) -> tuple[int, ...]:
    return tuple(init.size("a size", size) for size in as_sizes("normalized_shape", shape))


class LayerNorm(Module):
    """`layer_norm` over the last axes. `weight` starts as ones, and `bias` as zeros."""

    weight: Array | None
    bias: Array | None

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        init = _Initializer(self, device, dtype)
        self.normalized_shape = shape = _normalized_shape(init, normalized_shape)
        self.eps = as_float("LayerNorm", "eps", eps)
        self.weight = init.full(shape, 1) if elementwise_affine else None
        self.bias = init.full(shape, 0) if elementwise_affine and bias else None

    def __call__(self, x: ArrayLike) -> Array:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` over the last axes. `weight` starts as ones."""

    weight: Array | None

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        init = _Initializer(self, device, dtype)
        self.normalized_shape = shape = _normalized_shape(init, normalized_shape)
        self.eps = None if eps is None else as_float("RMSNorm", "eps", eps)
        self.weight = init.full(shape, 1) if elementwise_affine else None

    def __call__(self, x: ArrayLike) -> Array:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class _Conv(Module):
    weight: Array
    bias: Array | None
    _rank = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
        *,
        key: ArrayLike | None = None,
    ) -> None:
        init, name = _Initializer(self, device, dtype, key), type(self).__name__
        per_axis = functools.partial(as_ints, name, count=self._rank)
        self.in_channels = init.size("in_channels", in_channels)
        self.out_channels = init.size("out_channels", out_channels)
        self.kernel_size = per_axis("kernel_size", kernel_size, least=1)
        self.stride = per_axis("stride", stride, least=1)
        self.dilation = per_axis("dilation", dilation, least=1)
        self.groups = as_int(name, "groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{name}: {groups} groups do not divide {in_channels} and {out_channels} channels"
            )
        if isinstance(padding, str):
            as_choice(name, "padding", padding, ("valid", "same"))
            if padding == "same" and max(self.stride) > 1:
                raise ArgumentError(f'{name}: the padding "same" needs a stride of 1')
        self.padding = (
            padding if isinstance(padding, str) else per_axis("padding", padding, least=0)
        )
        as_choice(name, "padding_mode", padding_mode, tuple(_PADDING_MODES))
        self.padding_mode = padding_mode
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = init.uniform(shape, math.prod(shape[1:]))
        self.bias = init.uniform(shape[:1], math.prod(shape[1:])) if bias else None

    def __call__(self, x: ArrayLike) -> Array:
        padding: Any = self.padding
        if (mode := _PADDING_MODES[self.padding_mode]) and padding != "valid":
            spans = (d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True))
            totals = spans if padding == "same" else (2 * n for n in padding)
            widths, x = [(n // 2, n - n // 2) for n in totals], asarray(x)
            x, padding = pad(x, [(0, 0)] * (x.ndim - self._rank) + widths, mode), 0
        convolve = conv1d if self._rank == 1 else conv2d
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """`conv1d` of [N, C, T], with `weight` [out_channels, in_channels / groups, kernel_size].

    That and `bias` start uniform within the inverse square root of the inputs to an output.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    _rank = 1


class Conv2d(_Conv):
    """`Conv1d` for [N, C, H, W]. Each size may be one for both axes, or a pair."""

    _rank = 2


class LSTM(Module):
    """Stacked layers of `lstm`, whose weights start uniform within `hidden_size ** -0.5`.

    They are `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`, and so on for each
    layer, with `_reverse` after those of the second direction. With a `proj_size`, each also has a
    `weight_hr_l0`, and `h` and the outputs have that size.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: Any = None,
        *,
        key: ArrayLike | None = None,
    ) -> None:
        init = _Initializer(self, device, dtype, key)
        self.input_size = init.size("input_size", input_size)
        self.hidden_size = init.size("hidden_size", hidden_size)
        self.proj_size = init.size("proj_size", proj_size)
        if proj_size and proj_size >= hidden_size:
            raise ArgumentError(
                f"LSTM: proj_size must be below the hidden_size of {hidden_size}, not {proj_size}"
            )
        self.num_layers = as_int("LSTM", "num_layers", num_layers, 1)
        self.bias, self.batch_first = bool(bias), bool(batch_first)
        self.dropout, self.bidirectional = as_float("LSTM", "dropout", dropout), bool(bidirectional)
        if not 0 <= self.dropout <= 1:
            raise ArgumentError(f"LSTM: dropout must be from 0 to 1, not {dropout}")
        gates, outputs = 4 * hidden_size, proj_size or hidden_size
        directions = 1 + self.bidirectional
        for layer, direction in itertools.product(range(num_layers), range(directions)):
            inputs = directions * outputs if layer else input_size
            biases = [(gates,)] * (2 * self.bias)
            shapes = [(gates, inputs), (gates, outputs), *biases, (proj_size, hidden_size)]
            for name, shape in zip(self._names(layer, direction), shapes, strict=False):
                setattr(self, name, init.uniform(shape, hidden_size))

    def __call__(
        self,
        x: ArrayLike,
        hx: tuple[ArrayLike, ArrayLike] | None = None,
        *,
        lengths: ArrayLike | None = None,
        key: ArrayLike | None = None,
    ) -> tuple[Array, tuple[Array, Array]]:
        """The last layer's outputs, and the last `(h, c)` as [layers * directions, B, H].

        `x` is [T, B, F], or [B, T, F] if `batch_first`, and B may be left out throughout. `hx` is
        the first `(h, c)`, and `lengths` is as for `lstm`. Dropout applies only with a `key`.
        """
        x, directions = asarray(x), 1 + self.bidirectional
        require_rank("LSTM", "the input", x.shape, 2, 3)
        if not (hx is None or (isinstance(hx, tuple | list) and len(hx) == 2)):
            raise ArgumentError("LSTM: hx must be a pair, (h, c)")
        is_batched, first = x.ndim == 3, [asarray(part) for part in hx or ()]
        y = x[None] if not is_batched else x if self.batch_first else x.transpose(1, 0, 2)
        sizes = self.proj_size or self.hidden_size, self.hidden_size
        shapes = [(self.num_layers * directions, *y.shape[:is_batched], size) for size in sizes]
        for part, shape in zip(first, shapes, strict=False):
            require_shape("LSTM", "each of hx", part.shape, shape)

        last: list[tuple[Array, Array]] = []
        for layer in range(self.num_layers):
            if layer and key is not None:
                y = random.dropout(y, self.dropout, key=random.fold_in(key, layer))
            outputs = []
            for direction in range(directions):
                weights = [getattr(self, name) for name in self._names(layer, direction)]
                w_hr = weights.pop() if self.proj_size else None
                state: Any = [s[len(last)].reshape(y.shape[0], s.shape[-1]) for s in first]
                output, end = lstm(
                    y,
                    *weights,
                    w_hr=w_hr,
                    state=state or None,
                    lengths=lengths,
                    reverse=bool(direction),
                )
                outputs.append(output)
                last.append(end)
            y = concat(outputs, axis=-1)
        h, c = (stack([end[n] for end in last]).reshape(shapes[n]) for n in range(2))
        return y[0] if not is_batched else y if self.batch_first else y.transpose(1, 0, 2), (h, c)

    def _names(self, layer: int, direction: int) -> list[str]:
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias]
        kinds += ["weight_hr"] * bool(self.proj_size)
        return [f"{kind}_l{layer}{'_reverse' * direction}" for kind in kinds]
