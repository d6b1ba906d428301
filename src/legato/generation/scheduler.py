"""Continuous batching: which sequences run, and what each gets in the next launch.

Sequences start in the order in which they came. When pages run short the youngest is preempted: it
waits again, and later prefills whatever of its tokens is no longer cached.
"""

from collections import deque
from typing import NamedTuple

from legato.generation.cache_manager import CacheManager, Copies, page_ends
from legato.generation.loop import MAX_STEPS
from legato.generation.sequence import Prefix, Sequence

# A stream gets its tokens this many at a time. Fewer come sooner, and cost the host more.
_STREAM_STEPS = 4
# With more streams than this, the host would hold the device up, so they get a whole launch's.
_FEW_STREAMS = 16


class Work(NamedTuple):
    """So many tokens to prefill, or so many decode steps."""

    sequence: Sequence
    length: int


class Scheduler:
    def __init__(self, cache: CacheManager, max_rows: int) -> None:
        self.cache, self._max_rows = cache, max_rows
        self.waiting: deque[Sequence] = deque()
        #: Oldest first.
        self.running: list[Sequence] = []
        #: Those that do not fit even alone. The engine ends them.
        self.too_long: list[Sequence] = []

    @property
    def has_work(self) -> bool:
        return bool(self.running) or any(x.is_active or x.is_done for x in self.waiting)

    @property
    def is_decoding(self) -> bool:
        return any(x.generated for x in self.running)

    def retire(self) -> None:
        """Take back the pages of those that have ended or paused, once their tokens are read."""
        for sequence in [x for x in self.running if not (x.is_active or x.pending)]:
            self._take_off(sequence)

    def admit(self) -> Copies:
        """Start waiting sequences while there is room."""
        copies, coming = Copies([], []), dict[Prefix, Sequence]()
        for sequence in self.running if self.waiting else ():
            coming |= _coming(sequence)
        passed = sharers = 0
        while passed < len(self.waiting) and len(self.running) + sharers < self._max_rows:
            sequence = self.waiting[passed]
            if sequence.is_done:
                del self.waiting[passed]
            elif sequence.call.is_paused:
                passed += 1
            elif self._awaits_prefix(sequence, coming):
                passed, sharers = passed + 1, sharers + 1
            # A page to spare for each running row keeps the newcomer from being preempted at once.
            elif self.cache.attach(sequence, len(self.running), copies):
                del self.waiting[passed]
                self.running.append(sequence)
                coming |= _coming(sequence)
            elif self.running:
                break
            else:
                del self.waiting[passed]
                self.too_long.append(sequence)
        return copies

    def next_prefill(self, budget: int) -> list[Work]:
        """Chunks of up to `budget` tokens in all.

        The shortest go first, so that a long prompt holds up no other.
        """
        wanting = (x for x in self.running if x.needs_prefill and x.is_active)
        chunks = []
        for sequence in sorted(wanting, key=lambda x: x.prefill_length - x.computed):
            ends = (x for x in sequence.checkpoints if x > sequence.computed)
            if length := min(
                min(ends, default=sequence.prefill_length) - sequence.computed, budget
            ):
                chunks.append(Work(sequence, length))
                budget -= length
        return chunks

    def prefilled(self, chunks: list[Work]) -> Copies:
        copies, starts = Copies([], []), [(x, x.computed) for x, _ in chunks]
        for sequence, length in chunks:
            sequence.computed += length
        self.cache.publish(starts, copies)
        return copies

    def next_decode(self) -> list[Work]:
        ready = [x for x in self.running if _can_decode(x)]
        most = _STREAM_STEPS if 0 < sum(x.is_watched for x in ready) <= _FEW_STREAMS else MAX_STEPS
        # A grammar must see each token before it can say what may follow.
        most = 1 if any(x.constraint for x in ready) else most
        rows = []
        for sequence in ready:
            if not (steps := self._make_room(sequence, most)):
                break
            rows.append(Work(sequence, steps))
        return rows

    def _make_room(self, sequence: Sequence, most: int) -> int:
        """The steps that it can take. With none, younger sequences sit this launch out too."""
        wanted = min(most, sequence.max_tokens - sequence.generated)
        while sequence.pages:
            if steps := self.cache.extend(sequence, wanted):
                return steps
            youngest = self.running[-1]
            if youngest.pending:
                break
            if len(self.running) == 1:
                self.too_long.append(sequence)
                break
            self._take_off(youngest)
        return 0

    def _take_off(self, sequence: Sequence) -> None:
        """Out of the running ones, and to the head of the queue if it has more to do."""
        self.cache.detach(sequence)
        self.running.remove(sequence)
        if not sequence.is_done:
            self.waiting.appendleft(sequence)

    def _awaits_prefix(self, sequence: Sequence, coming: dict[Prefix, Sequence]) -> bool:
        """Whether it should wait for a prefix of its own that another is about to compute."""
        shared = None
        start = self.cache.cached(sequence)[0] if coming else sequence.prefill_length
        for prefix in map(sequence.prefix, page_ends(start, sequence.prefill_length)):
            if prefix not in coming:
                break
            shared = prefix
        if shared and self.cache.slots:
            coming[shared].checkpoints.add(shared.length)
        return shared is not None


def _coming(sequence: Sequence) -> dict[Prefix, Sequence]:
    if not sequence.is_active:
        return {}
    lengths = page_ends(sequence.computed, sequence.prefill_length)
    return dict.fromkeys(map(sequence.prefix, lengths), sequence)


def _can_decode(sequence: Sequence) -> bool:
    is_ready = sequence.is_active and not sequence.needs_prefill
    return is_ready and sequence.generated < sequence.max_tokens
