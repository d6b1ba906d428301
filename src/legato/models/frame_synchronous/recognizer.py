"""The loading and the options that every CTC and transducer family has."""

from __future__ import annotations

import abc
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeVar, cast

import legato as lg
from legato.generation.hotwords import Trie
from legato.models.arguments import as_hotwords, model_dtype
from legato.models.checkpoint import Checkpoint
from legato.models.frame_synchronous.decoder import FrameSynchronousDecoder
from legato.models.frame_synchronous.pieces import Pieces
from legato.models.frame_synchronous.programs import Model, Programs
from legato.models.pretrained.quantizer import require_kind
from legato.models.pretrained.state_dict import Tensor, load_weights
from legato.models.recognizer import Recognizer
from legato.models.recognizer_quantization import quantized

_Module = TypeVar("_Module", bound=lg.nn.Module)
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,8})*")
# How many lists of hotwords keep their trie on the device.
_TRIES = 8


class FrameSynchronous(Recognizer):
    """Its own options are `hotwords`, `timestamps` and `word_timestamps`.

    It neither detects a language nor can be told one, so `language` only labels the result.
    """

    #: What stored names may start with, and other names for the rest.
    _prefixes: ClassVar[Sequence[str]]
    _aliases: ClassVar[Mapping[str, str]] = MappingProxyType({})
    #: In the names of weights that need float32's range, as a batch norm's variance does.
    _in_float32: ClassVar[str]

    def __init__(self, programs: Programs, pieces: Pieces) -> None:
        super().__init__(programs.device)
        self._programs, self._pieces = programs, pieces
        build = functools.partial(Trie.of, pieces=pieces.texts, device=programs.device)
        self._trie = functools.lru_cache(_TRIES)(build)

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        device: str | None = None,
        *,
        quantize: str | None = None,
    ) -> Self:
        require_kind(quantize)
        with lg.default_device(device) as place:
            precision = model_dtype(cls.__name__, dtype, place, lg.float16)
            model, pieces = cls._read(Checkpoint(name_or_folder), precision)
            model = quantized(cast(Any, model), quantize)
        return cls(Programs(model, precision, place), pieces)

    def explain(self, *, target: str | None = None) -> Any:
        """`Program.explain` for one chunk of 30 s, on this device or for the GPU `target`."""
        return self._programs.explain(target)

    @classmethod
    @abc.abstractmethod
    def _read(cls, checkpoint: Checkpoint, dtype: Any) -> tuple[Model, Pieces]: ...

    @classmethod
    @abc.abstractmethod
    def _tokenizer(cls, checkpoint: Checkpoint, pieces: Pieces) -> Callable[[str], list[int]]:
        """From a text with only the characters of `pieces`, to its tokens."""

    @classmethod
    def _with_weights(cls, model: _Module, checkpoint: Checkpoint, dtype: Any) -> _Module:
        def prepare(name: str, tensor: Tensor) -> lg.Array:
            return lg.asarray(tensor, lg.float32 if cls._in_float32 in name else dtype)

        return load_weights(model, checkpoint, cls._prefixes, {}, prepare, cls._aliases)

    def _warmup(self, batch_size: int) -> None:
        self._programs.warmup(len(self._pieces.texts), batch_size)

    def _decoder(
        self,
        language: str | None = None,
        hotwords: str | Iterable[str] | None = (),
        timestamps: bool = True,
        word_timestamps: bool = False,
    ) -> FrameSynchronousDecoder:
        if not (language is None or (isinstance(language, str) and _LANGUAGE.fullmatch(language))):
            raise lg.ArgumentError(f"language must be a code such as 'en', not {language!r:.80}")
        trie = self._trie(phrases) if (phrases := tuple(as_hotwords(hotwords))) else None
        return FrameSynchronousDecoder(
            self._programs, self._pieces, trie, language, bool(timestamps)
        )
