"""A folder of transcripts, which remembers what each was made from.

Its `.legato.jsonl` has a line before and after each file is written, and the last line for a
`source`, a `format` and a `task` counts. `source` and `output` are paths from the folder.
`recording` has the source's size and time of change, and `content` its inode's time of change and
a hash of samples of it. `made_with` has the options, where null or none is the default, and the
model's `fingerprint`. It is null until the file is whole.
`sha256` lists what the file may hold if nobody else has changed it.
The lines of 0.1.0 have no `content` and no `fingerprint`.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import legato as lg
from legato._util.files import remove_abandoned_drafts, reporting
from legato.cli.files import replacing
from legato.cli.options import tell
from legato.cli.transcription.fingerprints import Model, sample_hash, status_of

_LEDGER = ".legato.jsonl"
_KEY = ("source", "format", "task")
_DEFAULTS_OF_0_1 = {"task": "transcribe", "beam_size": 1}


class Outputs(contextlib.AbstractContextManager["Outputs"]):
    """`given` are the files and folders that were named, whose layout the folder repeats."""

    def __init__(
        self,
        folder: Path,
        kind: str,
        model: Model,
        options: dict[str, Any],
        given: Sequence[Path],
    ) -> None:
        self._folder, self._kind, self._model, self._options = folder, kind, model, options
        tops = (os.path.abspath(x if os.path.isdir(x) else x.parent) for x in given)
        self._top = os.path.commonpath(list(tops))
        self._entries: dict[tuple[str, ...], dict[str, Any]] = {}
        #: Of each recording, from before it was read.
        self._statuses: dict[Path, os.stat_result | None] = {}
        outputs = set[str]()
        with reporting(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            self._ledger = (folder / _LEDGER).open("a+b")
            self._lock()
            self._noted_ns = os.fstat(self._ledger.fileno()).st_mtime_ns
            self._ledger.seek(0)
            for line in self._ledger:
                # A line may have been cut short as it was written.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    if not (os.path.isabs(entry["output"]) or ".." in Path(entry["output"]).parts):
                        self._entries[tuple(entry[field] for field in _KEY)] = entry
                        outputs.add(entry["output"])
        self._taken = {entry["output"].casefold() for entry in self._entries.values()}
        self._real_folder = os.path.realpath(folder)
        #: The real paths of the transcripts that earlier runs wrote.
        self.transcripts = {os.path.join(self._real_folder, name) for name in outputs}
        for parent in {folder, *((folder / name).parent for name in outputs)}:
            remove_abandoned_drafts(parent)
            _remove_drafts_of_0_1(parent)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._ledger.close()
            raise lg.FileError(f"another legato transcribe is writing to {self._folder}") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def __exit__(self, *error: object) -> None:
        # Every line was flushed, so only one whose failure has been reported can be left.
        with contextlib.suppress(OSError):
            self._ledger.close()

    def has_transcript(self, source: Path) -> bool:
        """Whether a whole one is there, of the recording as it is now."""
        self._statuses[source] = status_of(source)
        entry = self._entries.get(self._key(source), {})
        is_whole = isinstance(entry.get("made_with"), dict) and self._is_of(entry, source)
        return is_whole and os.path.isfile(self._folder / entry["output"])

    def is_made_alike(self, source: Path) -> bool:
        """Whether the transcript that is there was made with this model and these options."""
        entry = self._entries[self._key(source)]
        earlier = entry["made_with"]
        if "fingerprint" in earlier:
            is_same_model = earlier["fingerprint"] == self._model.fingerprint
            return is_same_model and all(earlier.get(k) == v for k, v in self._options.items())
        # With no fingerprint, the model is the same if its files are older than the transcript.
        # With no dtype, that was the default of a device that is not known.
        earlier = earlier | {"dtype": earlier.get("dtype") or self._options["dtype"]}
        with reporting(f"cannot read the transcript of {source}"):
            written_ns = min((self._folder / entry["output"]).stat().st_mtime_ns, self._noted_ns)
        given = {key: value for key, value in self._options.items() if value is not None}
        wanted = self._options | {"model": self._model.name, **_DEFAULTS_OF_0_1} | given
        is_alike = all(earlier.get(key) == value for key, value in wanted.items())
        if not is_alike or self._model.changed_ns > written_ns:
            return False
        self._note(source, entry["output"], entry.get("sha256", []), is_whole=True)
        return True

    def prepare(self) -> None:
        """Call it before the model is loaded, whose files may change during a long run."""
        if not os.access(self._folder, os.W_OK):
            raise lg.FileError(f"cannot write to {self._folder}: it is read-only")
        _ = self._model.fingerprint

    def write(self, source: Path, text: str) -> None:
        """A transcript that cannot be made again is kept, and the new one gets another name:
        one that someone has corrected, or one of a recording that has since changed."""
        entry, content = self._entries.get(self._key(source), {}), text.encode()
        name, new = entry.get("output", ""), hashlib.sha256(content).hexdigest()
        replaceable = [new, *(entry.get("sha256", ()) if self._is_of(entry, source) else ())]
        with reporting(f"cannot write the transcript of {source}"):
            exists = name and os.path.lexists(self._folder / name)
            old = [hashlib.sha256((self._folder / name).read_bytes()).hexdigest()] if exists else []
            if not name or (old and old[0] not in replaceable):
                kept, name, old = name, self._free_name(source), []
                if kept:
                    tell(f"{self._folder / kept} is kept, and the new transcript is {name}")
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Were the run to stop before the second line, the next would know the file for its own.
        self._note(source, name, [*old, new], is_whole=False)
        with replacing(self._folder / name) as file:
            file.write(content)
        self._note(source, name, [new], is_whole=True)

    def _key(self, source: Path) -> tuple[str, ...]:
        path = os.path.relpath(os.path.realpath(source), self._real_folder)
        return path, self._kind, self._options["task"] or "transcribe"

    def _is_of(self, entry: Mapping[str, Any], source: Path) -> bool:
        status, content = self._statuses[source], entry.get("content")
        if not status or entry.get("recording") != _recording(status):
            return False
        # A copy can keep the size and the time, but no program can set the inode's time.
        if not isinstance(content, dict) or content.get("changed") == status.st_ctime_ns:
            return True
        return content.get("sample") == sample_hash(source)

    def _free_name(self, source: Path) -> str:
        """`talk.srt`, or else `talk.mp3.srt`, `talk.mp3.2.srt` and so on."""
        whole = os.path.relpath(os.path.abspath(source), self._top)
        stems = [os.path.splitext(whole)[0], whole], (f"{whole}.{n}" for n in itertools.count(2))
        names = (f"{stem}.{self._kind}" for stem in itertools.chain(*stems))
        free = (name for name in names if name.casefold() not in self._taken)
        return next(name for name in free if not os.path.lexists(self._folder / name))

    def _note(self, source: Path, output: str, hashes: Sequence[str], is_whole: bool) -> None:
        key, status = self._key(source), self._statuses[source]
        model = {"model": self._model.name, "fingerprint": self._model.fingerprint}
        self._entries[key] = entry = {
            **dict(zip(_KEY, key, strict=True)),
            "recording": status and _recording(status),
            "content": status and _content(source, status),
            "output": output,
            "made_with": {**model, **self._options} if is_whole else None,
            "sha256": hashes,
        }
        self._taken.add(output.casefold())
        with reporting(f"cannot write {self._folder / _LEDGER}"):
            self._ledger.write(b"\n" + json.dumps(entry).encode())
            self._ledger.flush()


def _remove_drafts_of_0_1(folder: Path) -> None:
    """Those have no lock, and are named for their process."""
    with contextlib.suppress(OSError):
        for found in map(re.compile(r"\.legato-([0-9]+)\.tmp").fullmatch, os.listdir(folder)):
            if found and not os.path.exists(f"/proc/{found[1]}"):
                (folder / found[0]).unlink()


def _recording(status: os.stat_result) -> dict[str, int]:
    return {"bytes": status.st_size, "modified": status.st_mtime_ns}


def _content(source: Path, before: os.stat_result) -> dict[str, Any]:
    """A recording that changed as it was being transcribed gets no hash, and so matches nothing."""
    sample, now = sample_hash(source), status_of(source)
    is_same = now and now.st_ctime_ns == before.st_ctime_ns
    return {"changed": before.st_ctime_ns, "sample": sample if is_same else None}
