"""Loading a wav2vec2, HuBERT or WavLM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import legato as lg
from legato.models.checkpoint import Checkpoint
from legato.models.frame_synchronous.pieces import Pieces
from legato.models.frame_synchronous.programs import Model
from legato.models.frame_synchronous.recognizer import FrameSynchronous
from legato.models.wav2vec2.config import MODEL_TYPES, Config
from legato.models.wav2vec2.model import Wav2Vec2ForCTC
from legato.models.wav2vec2.vocabulary import longest_match, read_pieces

_CONV = "encoder.pos_conv_embed.conv."
#: PyTorch has two ways to name the parts of a weight norm.
_ALIASES = {
    f"{_CONV}parametrizations.weight.original0": f"{_CONV}weight_g",
    f"{_CONV}parametrizations.weight.original1": f"{_CONV}weight_v",
}


class Wav2Vec2(FrameSynchronous):
    """A wav2vec2, HuBERT or WavLM with a CTC head. Get one from `Wav2Vec2.load`."""

    _model_types = MODEL_TYPES
    _prefixes = tuple(f"{x}." for x in MODEL_TYPES)
    _aliases, _in_float32 = _ALIASES, ".batch_norm."

    @classmethod
    def _read(cls, checkpoint: Checkpoint, dtype: Any) -> tuple[Model, Pieces]:
        config = Config.load(checkpoint)
        pieces = Pieces(read_pieces(checkpoint, config.vocab_size, config.pad_token_id))
        return cls._with_weights(lg.nn.skip_init(Wav2Vec2ForCTC, config), checkpoint, dtype), pieces

    @classmethod
    def _tokenizer(cls, checkpoint: Checkpoint, pieces: Pieces) -> Callable[[str], list[int]]:
        return longest_match(pieces.texts)
