"""Giving sequences pages and recurrent states, and sharing those of a common prefix.

Full pages are shared. A last page that is not full is copied, so a prompt that comes again needs no
prefill at all, and gets the same bits. A recurrent state holds for one length only, so snapshots
are kept where a prefill or a sequence ended, and where sequences were seen to part.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from legato.generation.block_pool import BlockPool
from legato.generation.kv_cache import PAGE_SIZE, pages_for
from legato.generation.sequence import Sequence
from legato.generation.storage import NO_BLOCK


class Copies(NamedTuple):
    """Pairs of blocks, from and to, that must be copied before the next launch."""

    pages: list[tuple[int, int]]
    slots: list[tuple[int, int]]


def page_ends(start: int, end: int) -> Iterator[int]:
    """The lengths above `start` that fill a page, up to `end`, and then that."""
    yield from range((start // PAGE_SIZE + 1) * PAGE_SIZE, end, PAGE_SIZE)
    if end > start:
        yield end


class CacheManager:
    """`reserve_slots` is None for a model with no recurrent state."""

    def __init__(
        self, reserve_pages: Callable[[int], int], reserve_slots: Callable[[int], int] | None
    ) -> None:
        self.pages = BlockPool(reserve_pages)
        self.slots = BlockPool(reserve_slots) if reserve_slots else None

    def cached(self, sequence: Sequence) -> tuple[int, list[int]]:
        """How many of the tokens that it would prefill are in the KV cache, and in which pages."""
        wanted, pages = sequence.prefill_length, []
        for length in range(PAGE_SIZE, wanted + 1, PAGE_SIZE):
            if (page := self.pages.find(sequence.prefix(length))) is None:
                break
            pages.append(page)
        whole = len(pages) * PAGE_SIZE
        for length in range(min(whole + PAGE_SIZE - 1, wanted), whole, -1):
            if (page := self.pages.find(sequence.prefix(length))) is not None:
                return length, [*pages, page]
        return whole, pages

    def attach(self, sequence: Sequence, spare: int, copies: Copies) -> bool:
        """Give it room for the tokens that it has, unless under `spare` pages would be left."""
        known, found = self.cached(sequence)
        length, snapshot = self._snapshot(sequence, known) if self.slots else (known, NO_BLOCK)
        shared = found[: length // PAGE_SIZE]
        self.pages.share(shared)
        own = self.pages.allocate(pages_for(len(sequence.tokens)) - len(shared), spare)
        slots = self.slots.allocate(1) if self.slots and own else [NO_BLOCK]
        if not (own and slots):
            self.pages.release([*shared, *(own or ())])
            return False
        # A source that has been evicted just now is still whole, until the next launch.
        if length % PAGE_SIZE:
            copies.pages.append((found[len(shared)], own[0]))
        if self.slots:
            copies.slots.append((snapshot, slots[0]))
        sequence.pages, sequence.slot, sequence.computed = shared + own, slots[0], length
        sequence.checkpoints = {known} if known - length >= PAGE_SIZE else set()
        return True

    def extend(self, sequence: Sequence, steps: int) -> int:
        """Make room for so many decode steps, or for those that can have it. Gives their number."""
        if (missing := pages_for(sequence.computed + steps) - len(sequence.pages)) > 0:
            sequence.pages += self.pages.allocate(missing) or ()
        return min(steps, len(sequence.pages) * PAGE_SIZE - sequence.computed)

    def publish(self, prefilled: list[tuple[Sequence, int]], copies: Copies) -> None:
        """Offer others what these sequences have computed since the lengths beside them."""
        snapshots = []
        for sequence, start in prefilled:
            self._publish_pages(sequence, start)
            is_wanted = sequence.computed in sequence.checkpoints or not sequence.needs_prefill
            if self.slots and is_wanted and (slots := self.slots.allocate(1)):
                self.slots.publish(sequence.prefix(sequence.computed), slots[0])
                copies.slots.append((sequence.slot, slots[0]))
                snapshots += slots
        if self.slots:
            self.slots.release(snapshots)

    def detach(self, sequence: Sequence) -> None:
        """Take back its blocks, which stay cached. None of its steps may be pending."""
        # A row that stopped early took fewer steps than were queued.
        valid = sequence.prefill_length if sequence.is_cacheable else 0
        sequence.computed = min(sequence.computed, valid)
        self._publish_pages(sequence, 0)
        self.pages.release(sequence.pages)
        if self.slots:
            if sequence.computed:
                self.slots.publish(sequence.prefix(sequence.computed), sequence.slot)
            self.slots.release([sequence.slot])
        sequence.forget_caches()

    def _publish_pages(self, sequence: Sequence, start: int) -> None:
        for length in page_ends(start, sequence.computed):
            self.pages.publish(sequence.prefix(length), sequence.pages[pages_for(length) - 1])

    def _snapshot(self, sequence: Sequence, most: int) -> tuple[int, int]:
        """The longest of its prefixes up to `most` that has a recurrent state, and that slot."""
        assert self.slots
        for length in sorted({x.length for x in self.slots.keys if x.length <= most}, reverse=True):
            if (slot := self.slots.find(sequence.prefix(length))) is not None:
                return length, slot
        return 0, NO_BLOCK
