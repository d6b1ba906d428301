"""The programs that take a batch of waveforms to timed tokens, and the shapes that they get."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, Protocol

import numpy as np

import legato as lg
from legato.generation.emissions import Emissions
from legato.generation.hotwords import Trie
from legato.generation.launch import rounded
from legato.generation.warmup import compile_programs, grow_arena
from legato.speech.decoder import Request
from legato.speech.frames import FRAME_SAMPLES, SAMPLE_RATE, frames_in
from legato.speech.staging import laid_out, prepared

#: The most frames of `speech` in a chunk.
WINDOW = frames_in(30)
# Audio is given in blocks of so many samples, so that the compiler knows its rows to be aligned.
_BLOCK = 32 * FRAME_SAMPLES
# On a GPU lengths are rounded up to a few multiples of this, as a new shape costs the host about
# as much as ten clips cost the GPU.
_GPU_STEP = 2 * _BLOCK
# A number of rows is rounded up to so many significant bits, for the same reason.
_ROW_BITS = 2
# A batch with more samples is no quicker for each.
_MAX_BATCH_SAMPLES = 1024 * SAMPLE_RATE


class Model(Protocol):
    @property
    def frame_samples(self) -> int:
        """The distance between the encoder's frames."""

    @property
    def heads(self) -> int: ...

    @property
    def elements_per_sample(self) -> float:
        """About the most activations that are in memory at once, beside attention's scores."""

    def __call__(self, audio: lg.Array, samples: lg.Array, trie: Trie | None) -> Emissions:
        """For `audio` [batch, time], of which each row has `samples`, and then even NaNs."""


class Programs:
    def __init__(self, model: Model, dtype: Any, device: str) -> None:
        self.model, self.device, self._on_gpu = model, device, device.startswith("cuda")
        self._jitted = functools.cache(self._jit)
        samples = self.padded_length(WINDOW)
        scores = 3 * model.heads * (samples // model.frame_samples) ** 2
        self.bytes_per_chunk = int((model.elements_per_sample * samples + scores) * dtype.itemsize)

    def padded_length(self, frames: int) -> int:
        """In samples. Chunks that have the same one share batches."""
        return rounded(math.ceil(frames * FRAME_SAMPLES / _GPU_STEP)) * _GPU_STEP

    def capacity(self, length: int) -> int:
        """The most rows of that length."""
        rows = _MAX_BATCH_SAMPLES // length
        return next(n for n in range(rows, 0, -1) if rounded(n, _ROW_BITS) == n)

    def explain(self, target: str | None) -> Any:
        blocks = self.padded_length(WINDOW) // _BLOCK
        specs = lg.Spec([1, blocks, _BLOCK]), lg.Spec([1], lg.int32)
        return self._jitted(1).compile(*specs, (), (), target=target).explain(blocks=blocks)

    def warmup(self, vocab_size: int, batch_size: int) -> None:
        """Compile for every number of rows, with hotwords and without."""
        specs = lg.Spec([1, 1, _BLOCK]), lg.Spec([1], lg.int32)
        builds = [
            functools.partial(self._jitted(most).compile, *specs, fields[:2], fields[2:])
            for most in (*self._row_bounds, None)
            for fields in (Trie.specs(vocab_size), ())
        ]
        compile_programs(builds, self.device)
        if self._on_gpu:
            length = self.padded_length(WINDOW)
            rows = min(rounded(batch_size, _ROW_BITS), self.capacity(length))
            audio = np.zeros((rows, length // _BLOCK, _BLOCK), np.float32)
            grow_arena(lambda: self._for(rows)(audio, np.zeros(rows, np.int32), (), ()).tolist())

    def launch(
        self, trie: Trie | None, pool: Executor, requests: Sequence[Request]
    ) -> Callable[[], list[np.ndarray[Any, Any]]]:
        """Queue a batch. Gives the function that waits for the fields of its `Emissions`."""
        windows = prepared(requests, pool)
        counts = [len(x.samples) * FRAME_SAMPLES - x.padding for x in requests]
        rows, length = len(requests), max(counts) + -max(counts) % _BLOCK
        if self._on_gpu:
            frames = max(length // FRAME_SAMPLES, *(x.usual_length for x in requests))
            rows, length = rounded(rows, _ROW_BITS), self.padded_length(frames)
        spare = rows - len(requests)
        starts = [(row * length, window) for row, window in enumerate(windows)]
        audio = laid_out(starts, (rows, length), pool, self.device)
        samples, fields = np.array(counts + [0] * spare, np.int32), trie or ()
        found = self._for(rows)(audio.reshape(rows, -1, _BLOCK), samples, fields[:2], fields[2:])

        def wait() -> list[np.ndarray[Any, Any]]:
            table = np.asarray(found)[: len(requests)]
            counts = table[:, 0, 0].astype(int)
            used = table[:, 1:, : counts.max()].transpose(1, 0, 2)
            return [counts, *used[:-1].astype(int), used[-1]]

        return wait

    @property
    def _row_bounds(self) -> tuple[int, ...]:
        """One row has a program of its own, in which a transducer's loop can be one kernel."""
        return (1, lg.extend.batch_buckets()[-1]) if self._on_gpu else ()

    def _for(self, rows: int) -> Any:
        return self._jitted(next((bound for bound in self._row_bounds if rows <= bound), None))

    def _jit(self, most: int | None) -> Any:
        rows = {} if most == 1 else {0: lg.Dim("rows", 1, most)}
        blocks = lg.Dim("blocks", 1, self.padded_length(WINDOW) // _BLOCK)
        table = {0: lg.Dim("nodes", 1), 1: lg.Dim("columns", 1)}
        dynamic = {"audio": {**rows, 1: blocks}, "samples": rows, "tables": table}
        return lg.jit(self._transcribe, dynamic=dynamic, device=self.device)

    def _transcribe(self, audio: lg.Array, samples: lg.Array, tables: Any, rest: Any) -> lg.Array:
        """The fields as one array, to be read back at once. float32 holds each exactly."""
        trie = Trie(*tables, *rest) if tables else None
        counts, *rest = self.model(
            audio.reshape(audio.shape[0], audio.shape[1] * _BLOCK), samples, trie
        )
        return lg.stack(
            [x.astype(lg.float32) for x in lg.broadcast_arrays(counts[:, None], *rest)], axis=1
        )
