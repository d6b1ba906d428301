"""Loading Parakeet."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato.models.checkpoint import Checkpoint
from legato.models.frame_synchronous.pieces import Pieces
from legato.models.frame_synchronous.programs import Model
from legato.models.frame_synchronous.recognizer import FrameSynchronous, load_model
from legato.models.parakeet.config import MODEL_TYPES, Config
from legato.models.parakeet.model import ParakeetForCTC, ParakeetTransducer
from legato.models.pretrained.tokenizer import Tokenizer


class Parakeet(FrameSynchronous):
    """A Parakeet model with a CTC, RNN-T or TDT head. Get one from `Parakeet.load`."""

    _model_types = MODEL_TYPES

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
        return load_model(model, checkpoint, ["model."], dtype, in_float32=[".conv.norm."]), pieces
