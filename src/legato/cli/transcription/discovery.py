"""Finding the recordings that `legato transcribe` was given."""

import mimetypes
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import legato as lg
from legato.cli.options import report, tell

# How many of the files that it counts a line names.
_EXAMPLES = 3


class Search:
    """The files that were named or lie in the folders at any depth, and what became of them."""

    def __init__(self, given: Sequence[Path], transcripts: Collection[str] = ()) -> None:
        self.has_failures = False
        self._soundless: list[Path] = []
        self._hidden_folders: list[Path] = []
        self._named = {os.path.realpath(path) for path in given}
        self._folders: dict[Path, set[str]] = {}
        found: dict[str, Path] = {}
        for path in given:
            inside = list(self._walk(path)) if os.path.isdir(path) else [path]
            pairs = [(os.path.realpath(file), file) for file in inside]
            pairs = [pair for pair in pairs if pair[0] not in transcripts or pair[1] == path]
            if os.path.isdir(path):
                self._folders[path] = {real for real, _ in pairs}
            for real, file in pairs:
                found.setdefault(real, file)
        #: Each once, though several links lead to it.
        self.files = list(found.values())

    def may_hold_sound(self, path: Path) -> bool:
        """A file that turns out to have none is counted."""
        # Opening every file before the first is transcribed would hold up a large collection.
        is_likely = (mimetypes.guess_type("a" + path.suffix)[0] or "").startswith("audio/")
        if self._is_named(path) or (is_likely and not _is_hidden(path) and os.path.isfile(path)):
            return True
        try:
            # A pipe or a device in a folder would wait for ever.
            if os.path.exists(path) and not os.path.isfile(path):
                raise lg.audio.NoSoundError(f"{path}: it is not a regular file")
            next(lg.audio.stream(path, 16000), None)
        except lg.FileError as error:
            # macOS puts a `._talk.wav` that is no recording beside `talk.wav`.
            if isinstance(error, lg.audio.NoSoundError) or path.name.startswith("._"):
                self._soundless.append(path)
                return False
        return True

    def fail(self, path: Path, error: lg.Error) -> None:
        if isinstance(error, lg.audio.NoSoundError) and not self._is_named(path):
            self._soundless.append(path)
        else:
            self._report(error)

    def summarise(self) -> None:
        soundless = set(map(os.path.realpath, self._soundless))
        for folder, files in self._folders.items():
            if files <= soundless:
                self._report(lg.FileError(f"{folder}: the folder has no audio or video files"))
        if visible := sorted(path for path in self._soundless if not _is_hidden(path)):
            tell(_counted(visible, "file", "files", "held no sound"))
        if self._hidden_folders:
            tell(
                _counted(
                    self._hidden_folders, "hidden folder was", "hidden folders were", "left out"
                )
            )

    def _is_named(self, path: Path) -> bool:
        return os.path.realpath(path) in self._named

    def _report(self, error: lg.Error) -> None:
        self.has_failures = True
        report(error)

    def _walk(self, top: Path) -> Iterator[Path]:
        """Hidden folders hold other programs' copies, as `.git` and `.Trash` do."""
        seen = set[str]()

        def unreadable(error: OSError) -> None:
            self._report(lg.FileError(f"{error.filename}: {str(error.strerror).lower()}"))

        for folder, folders, files in os.walk(top, onerror=unreadable, followlinks=True):
            if os.path.realpath(folder) in seen:
                folders.clear()
                continue
            seen.add(os.path.realpath(folder))
            hidden = [Path(folder, name) for name in sorted(folders) if name.startswith(".")]
            self._hidden_folders += [x for x in hidden if not self._is_named(x)]
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(folder, name) for name in sorted(files))


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def _counted(paths: Sequence[Path], one: str, many: str, fact: str) -> str:
    examples = ", ".join([*map(str, paths[:_EXAMPLES]), *["..."] * (len(paths) > _EXAMPLES)])
    return f"{len(paths)} {one if len(paths) == 1 else many} {fact}: {examples}"
