"""What runs on the device: a prefill, and a few steps of the decode loop."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import legato as lg
from legato import Array
from legato.generation import storage
from legato.generation.kv_cache import Positions
from legato.generation.sampling import (
    MAX_LOGPROBS,
    Logprobs,
    Sampler,
    Suppression,
    penalize_repetition,
    unpack_bits,
)

#: The most sequences that run at once, and the most decode steps in a launch. More steps cost the
#: host less, and make a new sequence wait longer.
MAX_ROWS, MAX_STEPS = 256, 8
#: In place of the token of a row that has ended.
NO_TOKEN = -1


class Model(Protocol):
    """`kv_caches` and `states` are pytrees of arrays, whose first axes are pages and sequences."""

    @property
    def vocab_size(self) -> int: ...

    def __call__(
        self, tokens: Array, positions: Positions, kv_caches: Any, states: Any
    ) -> tuple[Array, Any, Any]: ...

    def logits(self, hidden: Array) -> Array: ...

    def empty_kv_caches(self, pages: int) -> Any: ...

    def empty_states(self, sequences: int) -> Any: ...


class PrefillRow(NamedTuple):
    """A row of the table that `prefill` is given."""

    start: Any
    length: Any
    is_live: Any
    slot: Any


class DecodeRow(NamedTuple):
    """A row of the table of integers that `decode` is given."""

    #: The latest token, and its position.
    token: Any
    position: Any
    #: The most steps to take.
    steps: Any
    #: If the launch before has not been read yet: the steps that the row had there, and its number.
    #: The last of those gives the latest token.
    previous_steps: Any
    previous_row: Any
    generated: Any
    min_tokens: Any
    candidates: Any
    seed: Any


class DecodeFloats(NamedTuple):
    """A row of the table of floats that `decode` is given."""

    temperature: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any


class Features(NamedTuple):
    """What some row of a batch needs. Each combination is a program."""

    samples: bool
    penalizes: bool
    constrains: bool
    logprobs: bool

    def covers(self, other: Features) -> bool:
        """A feature changes nothing for a row that does not use it, but costs time."""
        return all(has or not wants for has, wants in zip(self, other, strict=True))


class _Loop(NamedTuple):
    step: Array
    latest: Array
    is_live: Array
    kv_caches: Any
    states: Any
    seen: Array | None
    tokens: Array
    logprobs: Logprobs | None


def prefill(
    model: Model,
    is_packed: bool,
    kv_caches: Any,
    states: Any,
    tokens: Array,
    table: Array,
    page_table: Array | None,
) -> tuple[Any, Any, Array]:
    """The pools after `tokens` [time], and something small to wait for.

    A prompt's last token is left to `decode`, so there are no logits to compute.
    """
    rows, time = PrefillRow(*lg.unstack(table, axis=1)), tokens.shape[0]
    if is_packed:
        positions = Positions.packed(rows.start, rows.length, time, rows.is_live != 0, page_table)
    else:
        positions = Positions.batched(rows.start, time, rows.is_live != 0, page_table)
    _, kv_caches, own = model(tokens[None], positions, kv_caches, storage.gather(states, rows.slot))
    return kv_caches, storage.scatter(states, rows.slot, own), positions.kv_length


def decode(
    model: Model,
    suppression: Suppression,
    kv_caches: Any,
    states: Any,
    integers: Array,
    floats: Array,
    page_table: Array | None,
    stop_tokens: Array,
    previous: Array,
    seen: Array | None,
    allowed: Array | None,
    features: Features,
) -> tuple[Any, Any, Array, Logprobs | None]:
    """Step until every row has had its steps or one of its `stop_tokens`.

    Gives the caches, the tokens as [MAX_STEPS, MAX_ROWS], and any log-probabilities. `previous` is
    the tokens of the launch before, so that this one can be queued before the host has them.
    `seen` and `allowed` are bitmasks: the tokens that the host knows of, and those that may come.
    """
    *narrow, seed = lg.unstack(integers, axis=1)
    rows = DecodeRow(*(x.astype(lg.int32) for x in narrow), seed)  # type: ignore[call-arg]
    settings, size = DecodeFloats(*lg.unstack(floats, axis=1)), model.vocab_size
    sampler = Sampler(
        settings.temperature, settings.top_p, settings.min_p, rows.candidates, rows.seed
    )
    ids = lg.arange(size, dtype=lg.int32)

    def goes_on(token: Array, steps_taken: Any) -> Any:
        return (steps_taken < rows.steps) & ~(token[:, None] == stop_tokens).any(axis=1)

    def step(loop: _Loop) -> _Loop:
        positions = Positions.batched(rows.position + loop.step, 1, loop.is_live, page_table)
        hidden, kv_caches, states = model(
            loop.latest[:, None], positions, loop.kv_caches, loop.states
        )
        raw = logits = model.logits(hidden)[:, 0]
        count, seen, logprobs = rows.generated + loop.step, loop.seen, loop.logprobs
        if seen is not None:
            logits = penalize_repetition(logits, seen, settings.repetition_penalty[:, None])
        logits = suppression.apply(logits, count, rows.min_tokens)
        if allowed is not None:
            logits = lg.where(unpack_bits(allowed, size), logits, -lg.inf)
        chosen = sampler.sample(logits, count) if features.samples else logits.argmax(-1)
        chosen = chosen.astype(lg.int32)

        def record(history: Array, new: Array) -> Array:
            return lg.dynamic_update_slice(history, new[None], (loop.step, *[0] * new.ndim))

        return _Loop(
            step=loop.step + 1,
            latest=chosen,
            is_live=loop.is_live & goes_on(chosen, loop.step + 1),
            kv_caches=kv_caches,
            states=states,
            seen=None if seen is None else seen | (ids == chosen[:, None]),
            tokens=record(loop.tokens, lg.where(loop.is_live, chosen, NO_TOKEN)),
            logprobs=logprobs and lg.tree.map(record, logprobs, Logprobs.of(raw, chosen)),
        )

    is_pending = rows.previous_steps > 0
    unread = lg.where(is_pending, previous[:, rows.previous_row], NO_TOKEN)
    last = previous[lg.maximum(rows.previous_steps - 1, 0), rows.previous_row]
    if seen is not None:
        seen = unpack_bits(seen, size) | (unread[..., None] == ids).any(axis=0)
    shape = (MAX_STEPS, integers.shape[0], 1 + min(MAX_LOGPROBS, size))
    start = _Loop(
        step=lg.zeros((), lg.int32),
        latest=lg.where(is_pending, lg.maximum(last, 0), rows.token),
        is_live=lg.where(is_pending, (last != NO_TOKEN) & goes_on(last, 0), rows.steps > 0),
        kv_caches=kv_caches,
        states=states,
        seen=seen,
        tokens=lg.full((MAX_STEPS, MAX_ROWS), NO_TOKEN, dtype=lg.int32),
        logprobs=Logprobs(lg.zeros(shape, lg.int32), lg.zeros(shape))
        if features.logprobs
        else None,
    )
    end: _Loop = lg.while_loop(lambda loop: loop.is_live.any(), step, start)
    return end.kv_caches, end.states, end.tokens, end.logprobs
