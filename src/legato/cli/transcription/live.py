"""`legato transcribe --live`: from a pipe to captions on standard output."""

from __future__ import annotations

import dataclasses
import itertools
import json
import queue
import shutil
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import legato as lg
from legato._util.files import reporting
from legato.cli.files import print_result
from legato.cli.options import printable
from legato.cli.transcription.workers import Task
from legato.models import Update, Word
from legato.speech.frames import SAMPLE_RATE
from legato.speech.scripts import ends_sentence
from legato.speech.subtitles import display_width

STANDARD_INPUT = Path("/dev/stdin")
# The pieces, of about 0.1 s, that may wait. A recorder loses sound if its pipe is not emptied.
_MAX_WAITING, _MAX_AT_ONCE = 6000, 100
_PAUSE_SECONDS = 1
_ERASE_LINE, _DIM, _PLAIN = "\r\x1b[K", "\x1b[2m", "\x1b[0m"


def caption(path: Path, raw_rate: int | None, task: Task) -> None:
    """Ctrl-C makes final what has been heard."""
    pieces: queue.Queue[Any] = queue.Queue(_MAX_WAITING)
    reader = threading.Thread(target=_read, args=(path, raw_rate, pieces), daemon=True)
    reader.start()
    # Input that is no sound should not have to wait for a model to be downloaded.
    if isinstance(first := pieces.get(), Exception):
        raise first
    stream = task.load().live(**task.options)
    show = _print_json if task.format == "json" else _Lines(sys.stdout and sys.stdout.isatty()).show
    batch, ending = [first], None
    try:
        while True:
            batch += (pieces.get() for _ in range(min(pieces.qsize(), _MAX_AT_ONCE)))
            for _, run in itertools.groupby((x for x in batch if isinstance(x, np.ndarray)), len):
                show(stream.push(np.concatenate(list(run), axis=1)))
            if not isinstance(batch[-1], np.ndarray):
                ending = batch[-1]
                break
            batch = [pieces.get()]
    except KeyboardInterrupt as interrupt:
        ending = interrupt
    show(stream.close(), is_last=True)
    if ending:
        raise ending


def _read(path: Path, raw_rate: int | None, pieces: queue.Queue[Any]) -> None:
    """The last item is None, or an error."""
    try:
        with reporting(f"cannot read {path}"):
            # A socket cannot be opened again by its name.
            file = open(0, "rb", 0, closefd=False) if path == STANDARD_INPUT else path.open("rb", 0)  # noqa: SIM115
            file.name = str(path)
        with file:
            for piece in lg.audio.listen(file, SAMPLE_RATE, mono=False, raw_rate=raw_rate):
                pieces.put(piece)
        pieces.put(None)
    except Exception as error:
        pieces.put(error)


def _print_json(updates: Iterable[Update], is_last: bool = False) -> None:
    for update in updates:
        print_result(json.dumps(dataclasses.asdict(update), ensure_ascii=False) + "\n")


class _Lines:
    """Final text, a line for each sentence or stretch. A terminal shows partial text too."""

    def __init__(self, is_terminal: object) -> None:
        self._is_terminal, self._line = is_terminal, ""
        self._last: Word | None = None

    def show(self, updates: Iterable[Update], is_last: bool = False) -> None:
        for update in updates:
            self._redraw("")
            for word in update.words if update.is_final else ():
                self._add(word)
            self._redraw("" if update.is_final else printable(update.text))
        if is_last:
            self._end_line()

    def _add(self, word: Word) -> None:
        last, self._last = self._last, word
        is_full = self._is_terminal and display_width(self._line + word.text) >= _columns()
        if is_full or (last and word.start - last.end >= _PAUSE_SECONDS):
            self._end_line()
        text = printable(word.text if self._line else word.text.lstrip())
        print_result(text)
        self._line += text
        if ends_sentence(word.text, ""):
            self._end_line()

    def _end_line(self) -> None:
        print_result("\n" * bool(self._line))
        self._line = ""

    def _redraw(self, partial: str) -> None:
        if self._is_terminal:
            while partial and display_width(self._line + partial) >= _columns():
                partial = partial[:-1]
            partial = partial if self._line else partial.lstrip()
            print_result(f"{_ERASE_LINE}{self._line}{partial and _DIM + partial + _PLAIN}")


def _columns() -> int:
    return shutil.get_terminal_size().columns
