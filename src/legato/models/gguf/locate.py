"""Which GGUF file a path or a hub name means."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import legato as lg
from legato.models.checkpoint import download, optional

#: The name of one part of a model that is split.
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_HUB_FILE = re.compile(r"([\w-][\w.-]*/[\w.-]+)/(.+\.gguf)", re.IGNORECASE)
_HUB_TAG = re.compile(r"([\w-][\w.-]*/[\w.-]+):([\w.-]+)")
_HUB_REPO = re.compile(r"[\w-][\w.-]*/[\w.-]*[-_]gguf", re.IGNORECASE)
# A vision tower, and the statistics that a quantiser was given.
_NOT_MODELS = ("mmproj", "imatrix")


class Location(NamedTuple):
    path: Path
    #: Gives the path of a file beside it, and downloads that if need be.
    sibling: Callable[[str], Path]


def locate(name: str) -> Location | None:
    """None if `name` is left to mean a model in transformers' layout."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        has_safetensors = os.path.exists(path / "config.json") and any(path.glob("*.safetensors"))
        files = [] if has_safetensors else _models(x.name for x in path.glob("*"))
        return Location(path / _only(name, files), path.joinpath) if files else None
    if os.path.lexists(path):
        return Location(path, path.with_name) if _is_gguf(path) else None
    is_mistyped_path = os.path.isdir(path.parent)
    if not is_mistyped_path and (match := _HUB_FILE.fullmatch(name)):
        return _on_hub(match[1], match[2])
    if _HUB_REPO.fullmatch(name) and not name.lower().endswith(".gguf"):
        files = _cached(name) or _listed(name)
        return _on_hub(name, _only(name, files)) if files else None
    if match := _HUB_TAG.fullmatch(name):
        repo, tag = match.groups()
        # A tag that ends the name comes first, so that Q6_K is not also Q6_K_L.
        ends = re.compile(rf"(^|[-./_]){re.escape(tag)}(-00001-of-\d+)?\.gguf$", re.IGNORECASE)
        files = list(filter(ends.search, _cached(repo))) or _listed(repo)
        if not (tagged := list(filter(ends.search, files))):
            raise _missing(name, f"no file's name ends in {tag}; it has {_some(files)}")
        return _on_hub(repo, _only(name, tagged))
    if name.lower().endswith(".gguf"):
        raise _missing(name, "there is no such file")
    return None


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if path.suffix.lower() != ".gguf" and path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return path.suffix.lower() == ".gguf"


def _models(files: Iterable[str]) -> list[str]:
    """With one part for each model that is split."""
    models: dict[str, str] = {}
    for file in sorted(files):
        base = PurePosixPath(file).name.lower()
        if base.endswith(".gguf") and base[0] != "." and not base.startswith(_NOT_MODELS):
            models.setdefault(PART.sub(r"\1-\3", file), file)
    return list(models.values())


def _only(name: str, files: list[str]) -> str:
    if len(files) > 1:
        problem = f"it has {_some(files)}; name one, as in {name.partition(':')[0]}/{files[0]}"
        raise lg.FileError(f"cannot load the model {name!r}: {problem}")
    return files[0]


def _some(files: list[str]) -> str:
    return f"{', '.join(files):.1000}" or "no GGUF file"


def _missing(name: str, problem: str) -> lg.MissingFileError:
    return lg.MissingFileError(f"cannot load the model {name!r}: {problem}")


def _cached(repo: str) -> list[str]:
    cache = Path(optional("huggingface_hub").constants.HF_HUB_CACHE)
    snapshots = (cache / f"models--{repo.replace('/', '--')}").glob("snapshots/*")
    return _models(x.relative_to(root).as_posix() for root in snapshots for x in root.rglob("*"))


def _listed(repo: str) -> list[str]:
    hub = optional("huggingface_hub")
    try:
        return _models(hub.list_repo_files(repo))
    except Exception as error:  # The HTTP client's errors have no base in common.
        problem = f"the Hugging Face hub did not list its files ({type(error).__name__})"
        raise _missing(repo, f"there is no such folder, and {problem}") from None


def _on_hub(repo: str, file: str) -> Location:
    def fetch(file: str, commit: str | None) -> Path:
        if found := download(repo, file, commit):
            return found
        raise _missing(repo, f"it has no {file}")

    inner = PurePosixPath(file)
    if ".." in inner.parts or inner.is_absolute():
        raise _missing(f"{repo}/{file}", "there is no such file")
    path = fetch(file, None)
    # A snapshot is named for its commit, so all parts are of one version of the model.
    commit = path.parents[len(inner.parts) - 1].name
    return Location(path, lambda other: fetch(str(inner.with_name(other)), commit))
