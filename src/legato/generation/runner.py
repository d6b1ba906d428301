"""Running a decoder-only model: its programs, its pools, and the arrays for each launch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.generation import loop
from legato.generation.cache_manager import Copies
from legato.generation.kv_cache import pages_for
from legato.generation.launch import Buckets, Launch, Tokens, ragged_table, rounded, table
from legato.generation.loop import (
    MAX_ROWS,
    MAX_STEPS,
    NO_TOKEN,
    DecodeFloats,
    DecodeRow,
    Features,
    Model,
    PrefillRow,
)
from legato.generation.sampling import Logprobs, Suppression
from legato.generation.scheduler import Work
from legato.generation.sequence import Sequence, TokenLogprob
from legato.generation.storage import NO_BLOCK, Storage
from legato.generation.warmup import Build, compile_programs, grow_arena

_MIN_PAGES, _MIN_SLOTS = 64, 8
# With no KV cache a page only records a prefix, and should outlast the state that is kept for it.
_MIN_EMPTY_PAGES = 2**14
# The pool of states takes less of the memory, since a batch and a prefill work on padded copies.
_STATES_SHARE = 0.25
# Padding a prefill costs more than padding a batch, so its length keeps more significant bits.
_TOKEN_BITS = 4
_MIN_TABLE_WIDTH = 4

Bitmask: TypeAlias = np.ndarray[Any, np.dtype[np.uint32]]


class Runner:
    """With `kv_cache_tokens`, the KV cache has that size. Otherwise it grows as it fills."""

    max_rows = MAX_ROWS

    def __init__(
        self, model: Model, suppression: Suppression, device: str, kv_cache_tokens: int | None
    ) -> None:
        self._model, self._suppression, self._device = model, suppression, device
        with lg.default_device(device):
            self._empty_caches = lg.tree.leaves(model.empty_kv_caches(0))
        least = _MIN_PAGES if self._empty_caches else _MIN_EMPTY_PAGES
        pages = pages_for(kv_cache_tokens) if kv_cache_tokens else least
        self.kv = Storage(model.empty_kv_caches, pages, device, is_fixed=bool(kv_cache_tokens))
        self.states = Storage(model.empty_states, _MIN_SLOTS, device, share=_STATES_SHARE)
        #: Whether launches run beside the host. Only then does it pay to queue ahead, to pad for
        #: the sake of CUDA graphs, and to pack prompts: elsewhere attention stores every score.
        self.is_async = device.startswith("cuda")
        self._programs: dict[Features, Buckets] = {}
        #: After `warmup`, the only ones that run. The cheapest is first, and the last has all.
        self._warm: list[Features] = []
        self._compiling: threading.Thread | None = None
        self.clear()

    def clear(self) -> None:
        """Give back the pools."""
        self.kv.clear()
        self.states.clear()
        #: The recurrent states of the last batch, which go back to their slots when it changes.
        self._batch: tuple[list[int], Any] | None = None
        self._previous: Any = np.zeros((MAX_STEPS, MAX_ROWS), np.int32)
        self._previous_rows: dict[Sequence, int] = {}
        #: For rows with a repetition penalty: the tokens so far, and how many those were.
        self._seen: dict[Sequence, tuple[Bitmask, int]] = {}

    @property
    def keeps_pools(self) -> bool:
        return not (self.kv.is_oversized or self.states.is_oversized)

    @functools.cached_property
    def packs(self) -> bool:
        """Whether a prefill may have several sequences."""
        specs = {lg.Spec([1, x.shape[1], 64, x.shape[3]], x.dtype) for x in self._empty_caches}
        return self.is_async and all(
            lg.extend.has_kernel(lg.nn.attention, x, x, x, device=self._device) for x in specs
        )

    def warmup(self, penalizes: bool, prefill_chunk: int) -> None:
        """Compile for every launch. `penalizes` says whether most requests have a penalty.

        It uses pools of its own, as those of the runner belong to the engine's thread.
        """
        if self._warm:
            return
        warm = [Features(samples, penalizes, False, False) for samples in (False, True)]
        warm.append(Features(True, True, True, True))
        decoders = [self._decoders(x, self._no_steps(x, 1)) for x in reversed(warm)]
        builds: list[Build] = [
            functools.partial(x.__getitem__, rows) for rows in decoders[0].sizes for x in decoders
        ]
        builds.append(functools.partial(self._prefill.compile, *self._idle_prefill(1)))
        builds += [*self.kv.builds(has_rows=False), *self.states.builds(has_rows=True)]
        compile_programs(builds, self._device)
        if self.is_async:
            for features in warm:
                self._run_no_steps(features, 1)
            grow_arena(lambda: self._prefill(*self._idle_prefill(prefill_chunk))[2].tolist())
            grow_arena(lambda: self._run_no_steps(warm[-1], MAX_ROWS))
        self._warm = warm

    def _idle_prefill(self, tokens: int) -> tuple[Any, ...]:
        """The arguments of a prefill that is all padding."""
        rows = [
            PrefillRow(0, n, False, NO_BLOCK) for n in ([tokens, 0] if self.packs else [tokens])
        ]
        tables = np.array(rows, np.int32), self._page_table([[0] * pages_for(tokens)], len(rows))
        return self.kv.zeros(1), self.states.zeros(1), np.zeros(tokens, np.int32), *tables

    def _no_steps(self, features: Features, rows: int) -> tuple[Any, ...]:
        """The arguments of a decode launch that is all padding."""
        return (
            self.kv.zeros(1),
            self.states.zeros(rows),
            np.zeros((rows, len(DecodeRow._fields)), np.int64),
            np.zeros((rows, len(DecodeFloats._fields)), np.float32),
            self._page_table([[]], rows),
            np.zeros((rows, _MIN_TABLE_WIDTH), np.int32),
            np.zeros((MAX_STEPS, MAX_ROWS), np.int32),
            *(
                self._bitmasks(rows, 0) if x else None
                for x in (features.penalizes, features.constrains)
            ),
        )

    def _run_no_steps(self, features: Features, rows: int) -> None:
        _, _, tokens, _ = self._programs[features][rows](*self._no_steps(features, rows))
        tokens.tolist()

    def copy(self, copies: Copies) -> None:
        self.kv.copy(copies.pages)
        if copies.slots:
            self._store_batch()
            self.states.copy(copies.slots)

    def prefill(self, chunks: list[Work]) -> Launch:
        if self.is_async and not self._programs and len(chunks) == 1:
            self._compile_decoder_meanwhile(chunks[0].sequence)
        self._store_batch()
        for group in [chunks] if self.packs else ([chunk] for chunk in chunks):
            pools = self.kv.arrays, self.states.arrays or {}
            self.kv.arrays, states, done = self._prefill(*pools, *self._prefill_tables(group))
            self.states.arrays = states or None

        def read() -> list[Tokens]:
            done.tolist()
            return []

        return Launch([], read)

    def _compile_decoder_meanwhile(self, sequence: Sequence) -> None:
        """One row's loop may be a single kernel, which takes one core as long as all the rest."""
        features = _features([sequence])
        no_steps = self._no_steps(features, 1)
        program = self._decoders(features, no_steps)[1]
        # That plans it. Planning holds the GIL, so it would gain nothing from a thread.
        program.explain()

        def call() -> None:
            # The first real call will meet any error again, and report it.
            with contextlib.suppress(lg.Error, MemoryError):
                program(*no_steps)

        self._compiling = threading.Thread(target=call, name="legato-compile", daemon=False)
        self._compiling.start()

    def _prefill_tables(self, chunks: list[Work]) -> tuple[Any, ...]:
        tokens = [t for x, count in chunks for t in x.tokens[x.computed : x.computed + count]]
        rows = [PrefillRow(x.computed, count, True, x.slot) for x, count in chunks]
        pages = [x.pages[: pages_for(x.computed + count)] for x, count in chunks]
        if self.packs:
            padding = rounded(len(tokens), _TOKEN_BITS) - len(tokens)
            tokens += [0] * padding
            rows.append(PrefillRow(0, padding, False, NO_BLOCK))
            rows += [PrefillRow(0, 0, False, NO_BLOCK)] * (rounded(len(rows), 1) - len(rows))
        page_table = self._page_table(pages, len(rows))
        return np.array(tokens, np.int32), np.array(rows, np.int32), page_table

    def decode(self, rows: list[Work]) -> Launch:
        sequences, params = [x for x, _ in rows], [x.params for x, _ in rows]
        count = rounded(len(rows)) if self.is_async else len(rows)
        needed = _features(sequences)
        features = next((x for x in self._warm if x.covers(needed)), needed)
        if self._compiling:
            self._compiling.join()
        floats = (
            DecodeFloats(x.temperature, x.top_p, x.min_p, x.repetition_penalty) for x in params
        )
        slots = [x.slot for x in sequences] + [NO_BLOCK] * (count - len(rows))
        arguments = (
            self.kv.arrays,
            self._batch_states(slots),
            table(itertools.starmap(self._decode_row, rows), count, np.int64),
            table(floats, count, np.float32),
            self._page_table([x.pages for x in sequences], count),
            ragged_table([x.stop_tokens for x in params], count, _MIN_TABLE_WIDTH, NO_TOKEN),
            self._previous,
            self._seen_tokens(sequences, count) if features.penalizes else None,
            self._allowed_tokens(sequences, count) if features.constrains else None,
        )
        self.kv.arrays, states, tokens, logprobs = self._decoders(features, arguments)[count](
            *arguments
        )
        self._batch = (slots, states) if states else None
        self._previous, self._previous_rows = tokens, {x: n for n, x in enumerate(sequences)}
        self._seen = self._seen if features.penalizes else {}
        return Launch(rows, functools.partial(_read, sequences, tokens, logprobs))

    @functools.cached_property
    def _prefill(self) -> Any:
        rows = {0: lg.Dim("rows", 1)} if self.packs else {}
        return lg.jit(
            functools.partial(loop.prefill, self._model, self.packs),
            donate_argnames=("kv_caches", "states"),
            dynamic={
                "kv_caches": {0: lg.Dim("pages", 1)},
                "states": {0: lg.Dim("slots", 1)},
                "tokens": {0: lg.Dim("time", 1)},
                "table": rows,
                "page_table": {**rows, 1: lg.Dim("width", 1)},
            },
            device=self._device,
        )

    def _decoders(self, features: Features, arguments: tuple[Any, ...]) -> Buckets:
        if features not in self._programs:
            rows = {0: lg.Dim("rows", 1, MAX_ROWS)}
            jitted = lg.jit(
                functools.partial(loop.decode, self._model, self._suppression),
                static_argnames="features",
                donate_argnames=("kv_caches", "states"),
                dynamic={
                    **dict.fromkeys(("states", "integers", "floats", "seen", "allowed"), rows),
                    "kv_caches": {0: lg.Dim("pages", 1)},
                    "page_table": {**rows, 1: lg.Dim("width", 1)},
                    "stop_tokens": {**rows, 1: lg.Dim("stops", 1)},
                },
                device=self._device,
            )
            program = jitted.compile(*arguments, features=features)
            self._programs[features] = Buckets(program, MAX_ROWS, self.is_async)
        return self._programs[features]

    def _page_table(self, pages: list[list[int]], count: int) -> np.ndarray[Any, Any] | None:
        """A GPU's attention skips the padding, and each width costs it a CUDA graph."""
        if not self._empty_caches:
            return None
        return ragged_table(pages, count, _MIN_TABLE_WIDTH, bits=2 if self.is_async else 3)

    def _decode_row(self, sequence: Sequence, steps: int) -> DecodeRow:
        return DecodeRow(
            token=sequence.tokens[-1],
            position=sequence.computed,
            steps=steps,
            previous_steps=sequence.pending,
            previous_row=self._previous_rows[sequence] if sequence.pending else 0,
            generated=sequence.generated,
            min_tokens=sequence.params.min_tokens,
            candidates=sequence.params.candidates(self._model.vocab_size),
            seed=sequence.params.seed,
        )

    def _batch_states(self, slots: list[int]) -> Any:
        if not self.states.block_bytes:
            return {}
        if self._batch and self._batch[0] == slots:
            return self._batch[1]
        self._store_batch()
        return self.states.read(slots)

    def _store_batch(self) -> None:
        if self._batch:
            self.states.write(*self._batch)
            self._batch = None

    def _bitmasks(self, count: int, fill: int) -> Bitmask:
        return np.full((count, -(-self._model.vocab_size // 32)), fill, np.uint32)

    def _seen_tokens(self, sequences: list[Sequence], count: int) -> Bitmask:
        masks, before, self._seen = self._bitmasks(count, 0), self._seen, {}
        for mask, sequence in zip(masks, sequences, strict=False):
            mask[:], known = before.get(sequence, (0, 0))
            new = np.array(sequence.tokens[known:], np.uint32)
            np.bitwise_or.at(mask, new >> 5, np.uint32(1) << (new & 31))
            self._seen[sequence] = mask, len(sequence.tokens)
        return masks

    def _allowed_tokens(self, sequences: list[Sequence], count: int) -> Bitmask:
        masks = self._bitmasks(count, 2**32 - 1)
        for mask, sequence in zip(masks, sequences, strict=False):
            if sequence.constraint:
                mask[:] = sequence.constraint.allowed()[: mask.size]
        return masks


def _features(sequences: list[Sequence]) -> Features:
    return Features(
        samples=any(x.params.temperature for x in sequences),
        penalizes=any(x.params.repetition_penalty != 1 for x in sequences),
        constrains=any(x.constraint for x in sequences),
        logprobs=any(x.params.logprobs is not None for x in sequences),
    )


def _read(sequences: list[Sequence], tokens: lg.Array, logprobs: Logprobs | None) -> list[Tokens]:
    by_row = np.asarray(tokens)[:, : len(sequences)].T.tolist()
    ids, values = map(np.asarray, logprobs) if logprobs else (None, None)

    def logprob(step: int, row: int) -> TokenLogprob | None:
        count = sequences[row].params.logprobs
        if count is None or ids is None or values is None:
            return None
        own, *top = zip(ids[step, row].tolist(), values[step, row].tolist(), strict=True)
        return TokenLogprob(*own, dict(top[:count]))

    return [
        [(token, logprob(step, row)) for step, token in enumerate(new) if token != NO_TOKEN]
        for row, new in enumerate(by_row)
    ]
