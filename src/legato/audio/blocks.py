"""What the decoders share."""

from __future__ import annotations

import importlib
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from legato._util.errors import DependencyError

Samples: TypeAlias = np.ndarray[Any, np.dtype[Any]]
#: [frames, channels], and their rate. A decoder gives at least one, which may be empty.
#: They are float32, or int16 if that is how they were stored.
Block: TypeAlias = tuple[Samples, int]

#: Frames read at a time. A header may claim any length, so nothing is allocated on its word.
BLOCK_FRAMES = 1 << 17
#: How the tags start that taggers put before or after any kind of file.
TAGS = (b"ID3", b"TAG", b"APETAGEX")
_SEARCH_BYTES = 1 << 20


class Undecodable(Exception):
    """Its text says why. A decoder raises it only before its first sample."""


class Soundless(Undecodable):
    """The file is no recording, as opposed to a damaged one."""


@dataclass(frozen=True)
class Span:
    """Bytes of an open file: all of it, or one of several files that were joined."""

    descriptor: int
    start: int
    end: int
    #: That of the file's name, which alone identifies formats that have no header.
    suffix: str

    def read(self, position: int, count: int) -> bytes:
        return os.pread(self.descriptor, max(min(count, self.end - position), 0), position)

    def tell(self) -> int:
        """How far a library has read."""
        return os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def find(self, wanted: bytes, position: int) -> Iterator[int]:
        for offset in range(position, self.end, _SEARCH_BYTES):
            piece, found = self.read(offset, _SEARCH_BYTES + len(wanted) - 1), -1
            while (found := piece.find(wanted, found + 1)) >= 0:
                yield offset + found


@dataclass(frozen=True)
class Stop:
    """Where and how a decoder ended."""

    #: No sound before this byte is left to read.
    position: int
    #: Whether it passed over something that it could not decode.
    is_damaged: bool = False
    #: Whether it gave up, or fell short of the stated length. A file joined on explains either.
    is_early: bool = False
    #: FFmpeg's name for the format, if FFmpeg read it.
    demuxer: str | None = None
    #: How many bytes after `position` may belong to what was read, as an index does.
    slack: int = 0


Decoding: TypeAlias = Generator[Block, None, Stop]


def as_floats(block: Samples) -> Samples:
    return block * np.float32(2**-15) if block.dtype == np.int16 else block


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DependencyError(f'audio files need {name}, of legato\'s extra "models"') from error
