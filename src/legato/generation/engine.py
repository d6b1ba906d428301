"""The engine: one thread that takes sequences from any other, and runs them in shared batches.

The thread exists only while there is work. Callers never touch the scheduler or the pools, so a
Ctrl-C cannot leave those half changed. On a GPU each launch is queued before the last is read.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

import legato as lg
from legato.generation.cache_manager import CacheManager
from legato.generation.launch import Launch, ModelRunner, Tokens
from legato.generation.scheduler import Scheduler
from legato.generation.sequence import Call, Sequence

T = TypeVar("T")

# The tokens of one prefill, which bound the arena. Between two decode launches there are at most so
# many while a row is in the middle of its text, and so many while none is.
_PREFILL_CHUNK, _BUSY_PREFILL, _IDLE_PREFILL = 2048, 1024, 4096
# The CPU takes a second or more for so many, so a longer prompt lets others in after each such.
_CPU_PREFILL_CHUNK = 512
# A stream with so many reports unread pauses, until its reader has caught up.
_MAX_UNREAD = 16


class Engine:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        #: Guards `_inbox` and `_thread`. All else belongs to that thread.
        self._lock = lg.extend.Lock()
        self._inbox: list[Sequence] = []
        self._thread: threading.Thread | None = None
        self._reset()
        _engines.add(self)

    def run(
        self, sequences: list[Sequence], report: Callable[[], T] | None = None
    ) -> Generator[T, None, None]:
        """Generate until every listener has had its last token. Closing this cancels the rest.

        It yields what `report` gives after each launch, on the engine's thread.
        """
        call = Call(len(sequences), report)
        try:
            if sequences:
                yield from self.reports(self.submit(sequences, call))
        finally:
            call.is_cancelled = True

    def submit(self, sequences: list[Sequence], call: Call) -> Call:
        for sequence in sequences:
            sequence.call = call
        self._wake(sequences)
        return call

    def reports(self, call: Call) -> Generator[Any, None, None]:
        """Those of a call that was submitted, until its end."""
        while True:
            with self._lock:
                if call.events.empty() and call.is_paused:
                    call.is_paused = False
                    self._wake([])
            if _exiting.is_set() and threading.current_thread() is threading.main_thread():
                while call.events.empty():
                    self._turn()
            if (event := call.events.get()) is None:
                return
            if isinstance(event, BaseException):
                raise event
            yield event

    def poll(self, call: Call) -> list[Any]:
        """Its events so far, without waiting."""
        with self._lock:
            events = [call.events.get() for _ in range(call.events.qsize())]
            if call.is_paused:
                call.is_paused = False
                self._wake([])
        return events

    def join(self) -> None:
        """Wait until the engine is idle."""
        while thread := self._thread:
            thread.join()

    @property
    def used_blocks(self) -> int:
        """The pages and recurrent states that sequences hold."""
        cache = self._scheduler.cache
        return cache.pages.used + (cache.slots.used if cache.slots else 0)

    @property
    def prefill_chunk(self) -> int:
        """The most tokens in one prefill."""
        return _PREFILL_CHUNK if self._runner.is_async else min(_PREFILL_CHUNK, _CPU_PREFILL_CHUNK)

    def _wake(self, sequences: list[Sequence]) -> None:
        with self._lock:
            self._inbox += sequences
            if not (self._thread or _exiting.is_set()):
                thread = threading.Thread(target=self._serve, name="legato-engine", daemon=True)
                thread.start()
                self._thread = thread

    def _reset(self, waiting: Iterable[Sequence] = ()) -> None:
        runner = self._runner
        runner.clear()
        slots = runner.states.reserve if runner.states.block_bytes else None
        self._scheduler = Scheduler(CacheManager(runner.kv.reserve, slots), runner.max_rows)
        self._scheduler.waiting += waiting
        self._unread: Launch | None = None
        #: Those for which memory is being taken, and which fail if there is none.
        self._at_stake: list[Sequence] = []

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():  # A Ctrl-C fell in `_wake`.
                return
        while True:
            has_worked = self._turn()
            with self._lock:
                if _exiting.is_set() or not (has_worked or self._inbox or self._scheduler.has_work):
                    self._thread = None
                    return

    def _turn(self) -> bool:
        """Whether there was anything to do."""
        with self._lock:
            self._scheduler.waiting += self._inbox
            self._inbox.clear()
        try:
            self._scheduler.retire()
            if self._scheduler.has_work or self._unread:
                self._step()
                return True
            if not self._runner.keeps_pools:
                self._reset(self._scheduler.waiting)
        except BaseException as error:  # Whatever it is, callers must not wait for ever.
            self._fail(error)
        return False

    def _step(self) -> None:
        scheduler, runner = self._scheduler, self._runner
        launch = self._prefill()
        self._at_stake = scheduler.running[-1:]
        if rows := scheduler.next_decode():
            self._at_stake = [row.sequence for row in rows]
            launch = runner.decode(rows)
            for sequence, steps in rows:
                sequence.computed += steps
                sequence.pending += steps
        self._at_stake = []
        while scheduler.too_long:
            self._cut(scheduler.too_long[-1])
            scheduler.too_long.pop()
        before, self._unread = self._unread, launch
        if before:
            self._read(before)
        if launch and (not runner.is_async or any(x.constraint for x, _ in rows)):
            self._unread = None
            self._read(launch)

    def _prefill(self) -> Launch | None:
        """Those that waited for a prefix are admitted as soon as it is queued."""
        scheduler, runner, launch = self._scheduler, self._runner, None
        budget = _BUSY_PREFILL if scheduler.is_decoding else _IDLE_PREFILL
        while True:
            self._at_stake = list(islice((x for x in scheduler.waiting if x.is_active), 1))
            runner.copy(scheduler.admit())
            if not (chunks := scheduler.next_prefill(min(budget, self.prefill_chunk))):
                return launch
            self._at_stake = [chunk.sequence for chunk in chunks]
            launch = runner.prefill(chunks)
            runner.copy(scheduler.prefilled(chunks))
            budget -= sum(chunk.length for chunk in chunks)
            if not runner.is_async and chunks[-1].length == _CPU_PREFILL_CHUNK:
                return launch

    def _read(self, launch: Launch) -> None:
        calls: dict[Call, None] = {}
        for (sequence, steps), tokens in zip(launch.rows, launch.read(), strict=True):
            sequence.pending -= steps
            sequence.tokens += [token for token, _ in tokens]
            if not sequence.is_done:
                calls[sequence.call] = None
                try:
                    _deliver(sequence, tokens)
                except Exception as error:
                    _abort(sequence.call, error)
        for call in calls:
            self._report(call)

    def _report(self, call: Call) -> None:
        with self._lock:
            if call.report:
                call.tell(call.report())
            if not call.unfinished:
                call.tell(None)
            call.is_paused |= call.events.qsize() >= _MAX_UNREAD

    def _cut(self, sequence: Sequence) -> None:
        if sequence.generated:
            sequence.listener.end("kv_cache")
            _finish(sequence)
            self._report(sequence.call)
        else:
            problem = (
                f"there is no memory for the caches of {len(sequence.tokens)} tokens of prompt"
            )
            _abort(sequence.call, lg.OutOfMemoryError(problem))

    def _fail(self, error: BaseException) -> None:
        """The pools may be gone, so sequences that do not fail start again from their tokens."""
        scheduler = self._scheduler
        is_contained = isinstance(error, MemoryError) and self._at_stake
        failed = [*self._at_stake, *(() if is_contained else scheduler.running)]
        for sequence in (*(failed or scheduler.waiting), *scheduler.too_long):
            _abort(sequence.call, error)
        for sequence in scheduler.running:
            sequence.forget_caches()
        self._reset([*scheduler.running, *scheduler.waiting])

    def _after_fork(self) -> None:
        """The child has no engine thread, which may have stopped at any point."""
        if self._thread:
            error = lg.Error("the process forked while this was being generated")
            for sequence in (*self._inbox, *self._scheduler.running, *self._scheduler.waiting):
                _abort(sequence.call, error)
            self._thread = None
            self._reset()


def _deliver(sequence: Sequence, tokens: Tokens) -> None:
    for token, logprob in tokens:
        is_last = sequence.listener.add(token, logprob)
        if sequence.constraint and sequence.constraint.add(token):
            sequence.listener.end(None)
        elif not is_last:
            continue
        return _finish(sequence)


def _finish(sequence: Sequence) -> None:
    sequence.has_ended = True
    sequence.call.unfinished -= 1


def _abort(call: Call, error: BaseException) -> None:
    if not call.is_cancelled:
        call.is_cancelled = True
        call.tell(error)


def _stop_threads() -> None:
    """Python must not end in the middle of a launch. Later calls run on the main thread."""
    _exiting.set()
    for engine in list(_engines):
        engine.join()


def _forget_threads() -> None:
    for engine in list(_engines):
        engine._after_fork()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_exiting = threading.Event()
atexit.register(_stop_threads)
os.register_at_fork(after_in_child=_forget_threads)
