"""Whisper on the generation engine, where the windows of several threads join and leave a batch.

A sequence is a window, and all its beams share its pages. Its slot has its cross-attention KV cache
and its search. A prompt goes through decode steps, as a language may be detected in the middle of
it, and no prefix is shared, as every key depends on the audio.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import legato as lg
from legato import Array
from legato.generation import storage
from legato.generation.cache_manager import Copies
from legato.generation.kv_cache import PAGE_SIZE, pages_for, pages_of
from legato.generation.launch import Buckets, Launch, Tokens, ragged_table, rounded, table
from legato.generation.scheduler import Work
from legato.generation.sequence import Sequence, TokenLogprob
from legato.generation.storage import NO_BLOCK, Storage
from legato.models.layers.kv_cache import KVCache
from legato.models.whisper.decoding import STRETCHES, Decoding, Method, State
from legato.models.whisper.logit_filters import DecodeLimits
from legato.models.whisper.model import Paging, WhisperModel
from legato.models.whisper.vocabulary import Vocabulary
from legato.models.whisper.window import WINDOW_FRAMES

# A step with more is bound by reading the cross-attention KV caches, and gains little.
_MAX_WINDOWS = 64
_MIN_SLOTS, _MIN_PAGES = 4, 32


class Job:
    """A window's row of the encoder's output and its settings, and at last its results."""

    def __init__(self, encoded: Array, row: int, settings: tuple[Any, ...]) -> None:
        prompt, limits, temperature = (x[row : row + 1] for x in settings)
        self.inputs = encoded, np.array(row, np.int32), prompt, limits, temperature
        self._start, self._limit = int(prompt[0, 0]), int(DecodeLimits(*limits[0]).limit)
        self.results: list[Any] | None = None

    def add(self, token: int, logprob: TokenLogprob | None) -> bool:
        return self.results is not None

    def end(self, cut_by: str | None) -> None:
        raise lg.OutOfMemoryError("there is no memory for the KV cache of a window")

    def sequence(self) -> Sequence:
        return Sequence([self._start], self._limit - 1, self, is_cacheable=False)


class _Window(NamedTuple):
    """What a slot has beside its cross-attention KV cache."""

    limit_rows: Array
    temperatures: Array
    state: State
    stretches: Array | None


class _Slots(NamedTuple):
    encoder_kv: list[KVCache]
    windows: _Window


class WhisperRunner:
    max_rows = _MAX_WINDOWS
    #: They hold no prefix, and there are some for each `Method`.
    keeps_pools = False

    def __init__(
        self, model: WhisperModel, vocabulary: Vocabulary, method: Method, device: str
    ) -> None:
        self._model, self._beams, self._device = model, method.beams, device
        self._decoding = functools.partial(Decoding, model, vocabulary, method)
        self._tracks_language = method.tracks_language
        self._places = model.config.max_target_positions
        self.kv = Storage(self._empty_pages, _MIN_PAGES, device)
        self.states = Storage(self._empty_slots, _MIN_SLOTS, device)
        self.is_async = device.startswith("cuda")
        self._admit = lg.jit(
            functools.partial(_admit, self._decoding),
            donate_argnames="slots",
            dynamic={"slots": {0: lg.Dim("slots", 1)}, "encoded": {0: lg.Dim("windows", 1)}},
            device=device,
        )
        self._buckets: Buckets | None = None

    def clear(self) -> None:
        self.kv.clear()
        self.states.clear()

    def copy(self, copies: Copies) -> None:
        """Nothing is shared, and a slot is written whole before its first step."""

    def prefill(self, chunks: list[Work]) -> Launch:
        raise AssertionError("a window starts with one token")

    def decode(self, rows: list[Work]) -> Launch:
        jobs: list[Any] = [x.listener for x, _ in rows]
        for job, (sequence, _) in zip(jobs, rows, strict=True):
            if not sequence.computed:
                slot = np.array([sequence.slot], np.int32)
                self.states.arrays = self._admit(self.states.arrays, slot, *job.inputs)
        count = rounded(len(rows)) if self.is_async else len(rows)
        integers = table(((x.slot, x.computed, steps) for x, steps in rows), count, np.int32)
        integers[len(rows) :, 0] = NO_BLOCK
        pages = ragged_table([x.pages for x, _ in rows], count, pages_for(self._places))
        arguments = self.kv.arrays, self.states.arrays.windows, self.states.arrays.encoder_kv
        program = self._programs(*arguments, integers, pages)[count]
        self.kv.arrays, windows, running, results = program(*arguments, integers, pages)
        self.states.arrays = self.states.arrays._replace(windows=windows)

        def read() -> list[Tokens]:
            ended = [n for n, goes_on in enumerate(running.tolist()[: len(rows)]) if not goes_on]
            arrays = [np.asarray(x) for x in results] if ended else []
            for row in ended:
                jobs[row].results = [x[row].tolist() for x in arrays]
            # Which tokens they are is settled only at the end.
            return [[(0, None)] * steps for _, steps in rows]

        return Launch(rows, read)

    def _programs(self, *arguments: Any) -> Buckets:
        if self._buckets is None:
            rows, slots = {0: lg.Dim("rows", 1, self.max_rows)}, {0: lg.Dim("slots", 1)}
            dynamic = {"windows": slots, "encoder_kv": slots, "integers": rows, "page_table": rows}
            jitted = lg.jit(
                functools.partial(_decode, self._decoding),
                donate_argnames=("kv_caches", "windows"),
                dynamic={"kv_caches": {0: lg.Dim("pages", 1)}, **dynamic},
                device=self._device,
            )
            program = jitted.compile(*arguments)
            self._buckets = Buckets(program, self.max_rows, self.is_async, self._beams)
        return self._buckets

    def _empty_pages(self, count: int) -> list[KVCache]:
        return self._empty_caches(count, PAGE_SIZE * self._beams)

    def _empty_caches(self, count: int, length: int) -> list[KVCache]:
        shape = (count, length, self._model.config.d_model)
        return [KVCache.zeros(shape, self._model.dtype) for _ in self._model.decoder.layers]

    def _empty_slots(self, count: int) -> _Slots:
        limits, temperatures = (
            lg.zeros((count, len(DecodeLimits._fields)), lg.int32),
            lg.zeros(count),
        )
        state = self._decoding(limits, temperatures).begin(
            lg.zeros((count, self._places), lg.int32)
        )
        shape = (count, STRETCHES, self._model.config.d_model)
        stretches = lg.zeros(shape, self._model.dtype) if self._tracks_language else None
        window = _Window(limits, temperatures, state, stretches)
        return _Slots(self._empty_caches(count, WINDOW_FRAMES), window)


def _admit(
    make: Callable[[Array, Array], Decoding],
    slots: _Slots,
    slot: Array,
    encoded: Array,
    row: Array,
    prompts: Array,
    limit_rows: Array,
    temperatures: Array,
) -> Any:
    decoding = make(limit_rows, temperatures)
    encoder_kv = decoding.model.decoder.project_kv(encoded[row][None])
    state, stretches = decoding.begin(prompts), decoding.stretch_openings(encoder_kv)
    window = _Window(limit_rows, temperatures, state, stretches)
    return storage.scatter(slots, slot, _Slots(encoder_kv, window))


def _decode(
    make: Callable[[Array, Array], Decoding],
    kv_caches: list[KVCache],
    windows: _Window,
    encoder_kv: list[KVCache],
    integers: Array,
    page_table: Array,
) -> tuple[list[KVCache], Any, Array, tuple[Array, ...]]:
    """Each row of `integers` has a slot, its position, and the most steps to take."""
    slots, starts, steps = lg.unstack(integers, axis=1)
    own: _Window = storage.gather(windows, slots)
    decoding, rows = make(own.limit_rows, own.temperatures), lg.arange(slots.shape[0])

    def is_live(loop: Any) -> Any:
        count, state, _ = loop
        return state.search.running[:, 0] & (count < steps)

    def step(loop: Any) -> Any:
        (count, state, kv_caches), live = loop, is_live(loop)
        position = lg.where(live, starts + count, 0)
        pages = pages_of(page_table, rows, position, live)
        paging = Paging(page_table, pages, lg.maximum(slots, 0)[:, None], live)
        after, kv_caches = decoding.step(state, position[:, None], kv_caches, encoder_kv, paging)
        return count + 1, storage.where_rows(live, after, state), kv_caches

    start = lg.zeros((), lg.int32), own.state, kv_caches
    _, state, kv_caches = lg.while_loop(lambda loop: is_live(loop).any(), step, start)
    windows = windows._replace(state=storage.scatter(windows.state, slots, state))
    return kv_caches, windows, state.search.running[:, 0], decoding.finish(state, own.stretches)
