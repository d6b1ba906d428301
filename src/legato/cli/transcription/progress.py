"""The progress bar of `legato transcribe`, which shows only on a terminal."""

import contextlib
import datetime
import sys

from rich import progress
from rich.console import Console


class Bar(contextlib.AbstractContextManager["Bar"]):
    def __init__(self, files: int) -> None:
        self._display = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("files{task.description} in"),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            # Results that go to a pipe must stay there.
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
            disable=not sys.stderr.isatty(),
        )
        self._task = self._display.add_task("", total=files)
        self._seconds, self._total = dict[int, float](), 0.0
        self._display.start()

    def __exit__(self, *error: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def reached(self, number: int, seconds: float) -> None:
        self._total += seconds - self._seconds.get(number, 0)
        self._seconds[number] = seconds
        length = datetime.timedelta(seconds=round(self._total))
        self._display.update(self._task, description=f", {length} of audio")

    def finished(self) -> None:
        self._display.advance(self._task)
