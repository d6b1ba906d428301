"""A sequence: one prompt and its continuation, as the scheduler follows it."""

from __future__ import annotations

import hashlib
import queue
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from legato.generation.kv_cache import PAGE_SIZE
from legato.generation.sampling import SamplingParams
from legato.generation.storage import NO_BLOCK


@dataclass(frozen=True)
class TokenLogprob:
    """A generated token's log-probability under the model, before any penalty or temperature."""

    token: int
    logprob: float
    #: Those of the likeliest tokens in its place, likeliest first.
    top: dict[int, float]


class Listener(Protocol):
    """What follows a sequence's tokens. It is called on the engine's thread."""

    def add(self, token: int, logprob: TokenLogprob | None) -> bool:
        """Whether that was the last."""

    def end(self, cut_by: str | None) -> None:
        """There can be no more: the text is complete, or this limit cuts it."""


class Constraint(Protocol):
    """What holds a sequence to a grammar."""

    def allowed(self) -> np.ndarray[Any, np.dtype[np.uint32]]:
        """A bitmask of the tokens that may come next."""

    def add(self, token: int) -> bool:
        """Whether the text is now complete."""


class Prefix(NamedTuple):
    """The key under which the first tokens of a sequence are cached."""

    length: int
    digest: bytes


@dataclass(eq=False)
class Call:
    """What the sequences of one call share with the thread that made it."""

    unfinished: int = 0
    #: Gives the caller what is new after a launch. None if it wants only the end.
    report: Callable[[], Any] | None = None
    #: It is called after each event, on the engine's thread.
    notify: Callable[[], object] | None = None
    #: Reports, and at last None or an exception.
    events: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    is_cancelled: bool = False
    #: Its reader is far behind, so its sequences wait and hold no pages.
    is_paused: bool = False

    def tell(self, event: Any) -> None:
        self.events.put(event)
        if self.notify:
            self.notify()


@dataclass(eq=False)
class Sequence:
    #: The prompt, and then what has been generated and read from the device.
    tokens: list[int]
    max_tokens: int
    listener: Listener
    params: SamplingParams = field(default_factory=SamplingParams)
    constraint: Constraint | None = None
    #: Whether its tokens are wanted as they come, for a stream or a stop string.
    is_watched: bool = False
    #: Whether its tokens alone decide its caches. If not, it shares none, and starts again when it
    #: is preempted.
    is_cacheable: bool = True

    call: Call = field(init=False)
    has_ended: bool = field(default=False, init=False)
    #: The tokens that are in the caches once all queued launches have run.
    computed: int = field(default=0, init=False)
    #: The decode steps that are queued and not yet read.
    pending: int = field(default=0, init=False)
    pages: list[int] = field(default_factory=list, init=False)
    slot: int = field(default=NO_BLOCK, init=False)
    #: Lengths at which other sequences part from it, and so want its recurrent state.
    checkpoints: set[int] = field(default_factory=set, init=False)
    _digests: list[bytes] = field(default_factory=lambda: [b""], init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_done(self) -> bool:
        return self.has_ended or self.call.is_cancelled

    @property
    def is_active(self) -> bool:
        return not (self.is_done or self.call.is_paused)

    @property
    def generated(self) -> int:
        """Pending steps count."""
        return len(self.tokens) + self.pending - self.prompt_length

    @property
    def prefill_length(self) -> int:
        """The latest token goes through a decode step."""
        return len(self.tokens) - 1

    @property
    def needs_prefill(self) -> bool:
        return self.computed < self.prefill_length

    def forget_caches(self) -> None:
        self.pages, self.slot, self.computed, self.pending = [], NO_BLOCK, 0, 0
        if not self.is_cacheable:
            del self.tokens[self.prompt_length :]

    def prefix(self, length: int) -> Prefix:
        """Digests are chained page by page, so one stands for all the tokens before it."""
        whole, rest = divmod(length, PAGE_SIZE)
        while len(self._digests) <= whole:
            self._digests.append(self._digest(len(self._digests) - 1, PAGE_SIZE))
        return Prefix(length, self._digest(whole, rest) if rest else self._digests[whole])

    def _digest(self, page: int, count: int) -> bytes:
        tokens = array("i", self.tokens[page * PAGE_SIZE : page * PAGE_SIZE + count])
        return hashlib.sha256(self._digests[page] + tokens.tobytes()).digest()
