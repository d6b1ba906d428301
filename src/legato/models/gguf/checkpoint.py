"""A GGUF model, which answers for the JSON files of a folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import legato as lg
from legato.models.checkpoint import Checkpoint
from legato.models.gguf.architectures import read_config, scoped
from legato.models.gguf.header import Header, read_header
from legato.models.gguf.locate import PART, Location, locate
from legato.models.gguf.tensors import TensorReader
from legato.models.gguf.vocabulary import tokenizer_files
from legato.models.pretrained.added_tokens import Json
from legato.models.pretrained.stored import Shapes, Stored
from legato.models.settings import Settings

_CONFIG, _TEMPLATE = "config.json", "tokenizer.chat_template"


def open_checkpoint(name_or_path: str | os.PathLike[str]) -> Checkpoint:
    """In either format."""
    if isinstance(name_or_path, str | os.PathLike):
        name = os.fspath(name_or_path)
        if location := locate(name):
            return GGUFCheckpoint(name, location)
    return Checkpoint(name_or_path)


class GGUFCheckpoint(Checkpoint):
    def __init__(self, name: str, location: Location) -> None:
        self.name, self.folder = name, location.path
        header = self._joined(location)
        self._metadata = Settings(header.metadata, functools.partial(self.invalid, _CONFIG))
        self._reader = TensorReader(header.tensors, self.invalid)
        self._config = read_config(self._metadata, header.tensors, self._reader.floats)

    def tensors(self, shapes: Shapes, dtype: Any) -> Iterator[tuple[str, Stored]]:
        return self._reader.stored(self._config, shapes, dtype)

    @property
    def config(self) -> Settings:
        return Settings(self._config, self._metadata.invalid)

    def find(self, file: str) -> Path | None:
        return self.folder if file in self._files else None

    def settings(self, file: str, *, required: bool = True) -> Settings:
        return Settings(self._files.get(file, {}), self._metadata.invalid)

    def invalid(self, file: str, problem: object) -> lg.FileError:
        return super().invalid("its metadata" if file.endswith(".json") else file, problem)

    @functools.cached_property
    def _files(self) -> dict[str, Json]:
        metadata = self._metadata
        templates = {"default": metadata.text(_TEMPLATE)}
        templates["tool_use"] = metadata.text(f"{_TEMPLATE}.tool_use")
        return tokenizer_files(scoped(metadata, "tokenizer.ggml."), templates)

    def _header(self, path: Path) -> Header:
        return read_header(path, functools.partial(self.invalid, path.name))

    def _joined(self, location: Location) -> Header:
        """With the tensors of every part, whichever part was named."""
        file, given = location.path.name, self._header(location.path)
        split = Settings(given.metadata, functools.partial(self.invalid, file))
        if (count := split.count("split.count", 1, 99999)) <= 1:
            return given
        if not (match := PART.fullmatch(file)) or int(match[3]) != count:
            wanted = f"-00001-of-{count:05}.gguf"
            raise split.invalid(f"it is one of {count} parts, so its name must end as in {wanted}")
        joined = Header({}, {})
        for n in range(count):
            path = location.sibling(f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}")
            if not os.path.lexists(path):
                raise self.missing(f"it has no {path.name}")
            metadata, tensors = given if path.name == file else self._header(path)
            if metadata.get("split.no") != n or joined.tensors.keys() & tensors.keys():
                raise self.invalid(path.name, f"it is not part {n + 1} of this model")
            joined.metadata.update({} if n else metadata)
            joined.tensors.update(tensors)
        return joined
