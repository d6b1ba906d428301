"""The logits of given tokens, with caches that belong to the caller."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.generation.kv_cache import Positions, pages_for
from legato.models.language.model import CausalLM, KVCaches, RecurrentStates
from legato.models.language.sampling_params import require_room, token_ids


@dataclass(frozen=True)
class State:
    """The caches after some tokens."""

    batch: int
    length: int
    _model: CausalLM = field(repr=False)
    #: The first page of every row, then the second, and so on.
    _kv_caches: KVCaches = field(repr=False)
    _recurrent_states: RecurrentStates = field(repr=False)


class Scorer:
    def __init__(self, model: CausalLM, device: str) -> None:
        self._model, self._device = model, device
        dynamic: dict[str, Any] = {
            "tokens": {1: lg.Dim("time", 1)},
            "page_table": {1: lg.Dim("width", 1)},
            "kv_caches": {0: "pages"},
        }
        self._forward = lg.jit(
            functools.partial(_forward, _with_exact_inputs(model)), dynamic=dynamic, device=device
        )

    def logits(self, tokens: Any, state: State | None) -> tuple[Array, State]:
        model = self._model
        ids = token_ids(tokens, model.vocab_size)
        if ids.ndim not in (1, 2) or not ids.size:
            shape = list(ids.shape)
            raise lg.ShapeError(f"tokens must be [time] or [batch, time], not empty; got {shape}")
        rows = np.atleast_2d(ids)
        batch, time = rows.shape
        if state is None:
            with lg.default_device(self._device):
                state = State(batch, 0, model, model.empty_kv_caches(0), model.empty_states(batch))
        if not (isinstance(state, State) and state._model is model):
            raise lg.ArgumentError("state must come from this model's logits")
        if state.batch != batch:
            raise lg.ShapeError(f"the state has {state.batch} rows, but tokens has {batch}")
        length = state.length + time
        require_room(model.config, length)
        pages = None
        if state._kv_caches:
            pages = np.arange(pages_for(length) * batch, dtype=np.int32).reshape(-1, batch).T.copy()
        start, caches = (
            np.array(state.length, np.int32),
            (state._kv_caches, state._recurrent_states),
        )
        logits, *after = self._forward(rows, start, pages, *caches)
        return logits.reshape(*ids.shape, model.vocab_size), State(batch, length, model, *after)


def _with_exact_inputs(model: CausalLM) -> CausalLM:
    """Scores are to be those of a decode step, which rounds no activations to FP8."""

    def is_quantized(layer: Any) -> bool:
        return isinstance(layer, lg.nn.QuantizedLinear)

    exact: CausalLM = lg.tree.map(
        lambda x: x.replace(fp8_input=False) if is_quantized(x) else x, model, is_leaf=is_quantized
    )
    return exact


def _forward(
    model: CausalLM,
    tokens: Array,
    start: Array,
    page_table: Array | None,
    kv_caches: KVCaches,
    states: RecurrentStates,
) -> tuple[Array, KVCaches, RecurrentStates]:
    def grown(cache: Array) -> Array:
        assert page_table is not None
        return lg.pad(cache, [(0, page_table.size - cache.shape[0]), (0, 0), (0, 0), (0, 0)])

    batch, time = tokens.shape
    starts, is_live = lg.broadcast_to(start, (batch,)), lg.ones(batch, lg.bool)
    positions = Positions.batched(starts, time, is_live, page_table)
    hidden, kv_caches, states = model(tokens, positions, lg.tree.map(grown, kv_caches), states)
    return model.logits(hidden), kv_caches, states
