"""Random ops. They draw afresh at each call; `Scope.key` says from which stream."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import legato as lg
from legato import Array, extend
from legato.onnx import limits
from legato.onnx.importer.graphs import Node, as_dtype
from legato.onnx.importer.registry import Ints, op
from legato.onnx.importer.values import Value, Wire, to_array

if TYPE_CHECKING:
    from legato.onnx.importer.walk import Scope

_OWN_STREAM = "not ONNX Runtime's stream"


@op("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", limits=_OWN_STREAM)
def draw(
    like: Value | None = None,
    *,
    shape: Ints | None = None,
    dtype: int = 0,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    low: float = 0.0,
    high: float = 1.0,
    node: Node,
    scope: Scope,
) -> Array:
    key, size = scope.key(seed), shape if like is None else like.shape
    wanted = as_dtype(dtype) if dtype else lg.float32 if like is None else like.dtype
    if "Normal" in node.op:
        return lg.random.normal(key, size or (), wanted) * scale + mean
    return lg.random.uniform(key, size or (), wanted, low, high)


@op("Bernoulli", limits=_OWN_STREAM)
def bernoulli(p: Array, *, dtype: int = 0, seed: float | None = None, scope: Scope) -> Array:
    return lg.random.bernoulli(scope.key(seed), p).astype(as_dtype(dtype) if dtype else p.dtype)


@op("Multinomial", limits=_OWN_STREAM)
def multinomial(
    logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, scope: Scope
) -> Array:
    shape = sample_size, logits.shape[0]
    limits.check_shape((*shape, logits.shape[1]))
    # ONNX Runtime never draws a class whose logit is not finite, and gives their count if none is.
    finite = lg.isfinite(logits)
    draws = lg.random.categorical(scope.key(seed), lg.where(finite, logits, -lg.inf), shape=shape)
    return lg.where(finite.any(1), draws, lg.asarray(logits.shape[1])).T.astype(as_dtype(dtype))


@op("Dropout", precision="own", limits=_OWN_STREAM)
def dropout(
    x: Wire,
    ratio: Any = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    node: Node,
    scope: Scope,
) -> tuple[Wire | Array, Array]:
    if node.version < 12:
        # ONNX leaves this mask open, and ONNX Runtime gives zeros.
        return x, lg.zeros(x.value.shape, lg.bool if node.version >= 10 else x.value.dtype)
    if training is None or (isinstance(training, np.ndarray) and not training):
        return x, lg.ones(x.value.shape, lg.bool)
    array = to_array(x.value)
    rate = lg.where(to_array(training), 0.5 if ratio is None else to_array(ratio), 0).reshape(())
    rate = extend.checked(rate, (rate >= 0) & (rate < 1), "the ratio must be from 0 to below 1")
    kept = lg.random.uniform(scope.key(seed), array.shape) >= rate
    return lg.where(kept, array / (1 - rate), 0).astype(array.dtype), kept
