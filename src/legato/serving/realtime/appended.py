"""Audio that a client has appended, and that the model has not been given yet."""

from collections import deque

# An append counts for this much beside its audio, so that tiny ones cannot pile up.
_APPEND_BYTES = 64


class Appended:
    """It remembers where each append ended."""

    def __init__(self) -> None:
        self._data, self._taken = bytearray(), 0
        self._ends: deque[int] = deque()

    def __len__(self) -> int:
        return len(self._data)

    @property
    def nbytes(self) -> int:
        return len(self._data) + _APPEND_BYTES * len(self._ends)

    def add(self, data: bytes) -> None:
        if data:
            self._data += data
            self._ends.append(self._taken + len(self._data))

    def take(self, least: int, sample_bytes: int) -> bytearray:
        """The fewest appends that have `least` bytes, or else all, in whole samples."""
        count = 0
        while self._ends and count < max(least, sample_bytes):
            count = self._ends.popleft() - self._taken
        piece = self._data[: count - count % sample_bytes]
        del self._data[: len(piece)]
        self._taken += len(piece)
        return piece
