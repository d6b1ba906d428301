"""Finding the recordings that `legato transcribe` was given."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import legato as lg

# What counts as a recording inside a folder. A file that is named may have any ending.
_ENDINGS = (
    "3g2 3ga 3gp 3gpp aac ac3 aif aifc aiff amr ape asf au avi awb bwf caf dss dts eac3 flac flv "
    "m2ts m4a m4b m4r m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts mxf oga ogg ogv opus rf64 "
    "sph spx ts tta vob w64 wav wave weba webm wma wmv wv"
)


def find(paths: Sequence[Path], report: Callable[[lg.Error], None]) -> list[Path]:
    """The files, and the recordings in the folders at any depth, each once."""
    found: dict[str, Path] = {}
    for path in paths:
        inside = list(_walk(path, report)) if os.path.isdir(path) else [path]
        if not inside:
            report(lg.FileError(f"{path}: the folder has no audio or video files"))
        for file in inside:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _walk(top: Path, report: Callable[[lg.Error], None]) -> Iterator[Path]:
    """Hidden files are left out: macOS puts a `._talk.wav` that is no audio beside `talk.wav`."""
    endings, seen = set(_ENDINGS.split()), set[str]()

    def unreadable(error: OSError) -> None:
        report(lg.FileError(f"{error.filename}: {str(error.strerror).lower()}"))

    for folder, folders, files in os.walk(top, onerror=unreadable, followlinks=True):
        if os.path.realpath(folder) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in files if not name.startswith(".")):
            if Path(name).suffix[1:].lower() in endings:
                yield Path(folder, name)
