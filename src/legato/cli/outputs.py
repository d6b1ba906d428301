"""A folder of transcripts, which remembers what each was made from.

Its `.legato.jsonl` has a line before and after each file is written, and the last line for a
`source`, a `format` and a `task` counts. `source` and `output` are paths from the folder.
`recording` has the source's size and time of change. `made_with` is null until the file is whole.
`sha256` lists what the file may hold if nobody else has changed it.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import legato as lg
from legato.cli.files import failing_as, replacing
from legato.cli.options import tell

_LEDGER = ".legato.jsonl"
_KEY = ("source", "format", "task")


class Outputs(contextlib.AbstractContextManager["Outputs"]):
    """`given` are the files and folders that were named, whose layout the folder repeats."""

    def __init__(
        self, folder: Path, kind: str, settings: Mapping[str, Any], given: Sequence[Path]
    ) -> None:
        self._folder, self._kind, self.settings = folder, kind, settings
        tops = (os.path.abspath(x if os.path.isdir(x) else x.parent) for x in given)
        self._top = os.path.commonpath(list(tops))
        self._entries: dict[tuple[str, ...], dict[str, Any]] = {}
        self._recordings: dict[Path, dict[str, int]] = {}
        with failing_as(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            self._ledger = (folder / _LEDGER).open("a+b")
            self._lock()
            self._ledger.seek(0)
            for line in self._ledger:
                # A line may have been cut short as it was written.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    if not (os.path.isabs(entry["output"]) or ".." in Path(entry["output"]).parts):
                        self._entries[tuple(entry[field] for field in _KEY)] = entry
        self._taken = {entry["output"].casefold() for entry in self._entries.values()}

    def _lock(self) -> None:
        try:
            fcntl.flock(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._ledger.close()
            raise lg.FileError(f"another legato transcribe is writing to {self._folder}") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def __exit__(self, *error: object) -> None:
        self._ledger.close()

    def made_with(self, source: Path) -> Mapping[str, Any] | None:
        """The settings of its transcript, if that is there and is of the file as it is now."""
        try:
            status = source.stat()
        except OSError:
            return None
        self._recordings[source] = {"bytes": status.st_size, "modified": status.st_mtime_ns}
        entry = self._entries.get(self._key(source), {})
        is_current = entry.get("recording") == self._recordings[source]
        is_there = is_current and (self._folder / entry["output"]).is_file()
        return entry.get("made_with") if is_there else None

    def write(self, source: Path, text: str) -> None:
        """A transcript that cannot be made again is kept, and the new one gets another name:
        one that someone has corrected, or one of a recording that has since changed."""
        entry, content = self._entries.get(self._key(source), {}), text.encode()
        name, new = entry.get("output", ""), hashlib.sha256(content).hexdigest()
        is_current = entry.get("recording") == self._recordings.get(source)
        replaceable = [new, *(entry.get("sha256", ()) if is_current else ())]
        with failing_as(f"cannot write the transcript of {source}"):
            exists = name and os.path.lexists(self._folder / name)
            old = [hashlib.sha256((self._folder / name).read_bytes()).hexdigest()] if exists else []
            if not name or (old and old[0] not in replaceable):
                kept, name, old = name, self._free_name(source), []
                if kept:
                    tell(f"{self._folder / kept} is kept, and the new transcript is {name}")
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Were the run to stop before the second line, the next would know the file for its own.
        self._note(source, {"output": name, "made_with": None, "sha256": [*old, new]})
        with replacing(self._folder / name) as file:
            file.write(content)
        self._note(source, {"output": name, "made_with": self.settings, "sha256": [new]})

    def _key(self, source: Path) -> tuple[str, ...]:
        path = os.path.relpath(os.path.realpath(source), os.path.realpath(self._folder))
        return path, self._kind, self.settings["task"]

    def _free_name(self, source: Path) -> str:
        """`talk.srt`, or else `talk.mp3.srt`, `talk.mp3.2.srt` and so on."""
        whole = os.path.relpath(os.path.abspath(source), self._top)
        stems = [os.path.splitext(whole)[0], whole], (f"{whole}.{n}" for n in itertools.count(2))
        names = (f"{stem}.{self._kind}" for stem in itertools.chain(*stems))
        free = (name for name in names if name.casefold() not in self._taken)
        return next(name for name in free if not os.path.lexists(self._folder / name))

    def _note(self, source: Path, facts: Mapping[str, Any]) -> None:
        key = self._key(source)
        recording = self._recordings.get(source)
        entry = {**dict(zip(_KEY, key, strict=True)), "recording": recording, **facts}
        self._entries[key] = entry
        self._taken.add(facts["output"].casefold())
        with failing_as(f"cannot write {self._folder / _LEDGER}"):
            self._ledger.write(b"\n" + json.dumps(entry).encode())
            self._ledger.flush()
