"""Loading Parakeet."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import legato as lg
from legato.models.checkpoint import Checkpoint
from legato.models.frame_synchronous.pieces import Pieces
from legato.models.frame_synchronous.programs import Model
from legato.models.frame_synchronous.recognizer import FrameSynchronous
from legato.models.parakeet.config import MODEL_TYPES, Config
from legato.models.parakeet.model import ParakeetForCTC, ParakeetTransducer
from legato.models.pretrained.tokenizer import Tokenizer


class Parakeet(FrameSynchronous):
    """A Parakeet model with a CTC, RNN-T or TDT head. Get one from `Parakeet.load`."""

    _model_types = MODEL_TYPES
    _prefixes, _in_float32 = ("model.",), ".conv.norm."

    @classmethod
    def _read(cls, checkpoint: Checkpoint, dtype: Any) -> tuple[Model, Pieces]:
        config, tokenizer = Config.load(checkpoint), Tokenizer.load(checkpoint)
        if tokenizer.backend is None:
            raise checkpoint.missing("it has no tokenizer.json")
        pieces = Pieces.of_tokenizer(tokenizer, config.vocab_size, config.blank)
        model: Any = (
            lg.nn.skip_init(ParakeetTransducer, config, config.transducer)
            if config.transducer
            else lg.nn.skip_init(ParakeetForCTC, config)
        )
        return cls._with_weights(model, checkpoint, dtype), pieces

    @classmethod
    def _tokenizer(cls, checkpoint: Checkpoint, pieces: Pieces) -> Callable[[str], list[int]]:
        return functools.partial(Tokenizer.load(checkpoint).encode, add_specials=False)
