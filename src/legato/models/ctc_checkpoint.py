"""A pretrained CTC recogniser in the form that training needs, and saving it again."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

import legato as lg
from legato._util.files import as_path, replacing, reporting
from legato.models.checkpoint import Checkpoint
from legato.models.frame_synchronous.recognizer import FrameSynchronous
from legato.models.frame_synchronous.spelling import spelt
from legato.models.parakeet.pipeline import Parakeet
from legato.models.pretrained.state_dict import weight_name
from legato.models.pretrained.stored import safetensors_of
from legato.models.wav2vec2.config import MODEL_TYPES
from legato.models.wav2vec2.pipeline import Wav2Vec2

_FAMILIES: dict[str, type[FrameSynchronous]] = {
    "parakeet_ctc": Parakeet,
    **dict.fromkeys(MODEL_TYPES, Wav2Vec2),
}
_SETTINGS = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)


class CTCCheckpoint:
    """A Parakeet, wav2vec2, HuBERT or WavLM with a CTC head, to fine-tune or to align text with.

    Get one from `CTCCheckpoint.load`. Its `model` is an `lg.nn.Module` in float32.
    `model.logits(audio, samples, augment=None)` takes 16 kHz `audio` [batch, time], of which each
    row has `samples`. It gives logits [batch, frames, classes], and each row's number of frames.
    `augment(features, lengths)` may change the encoder's input, [batch, steps, channels], as
    SpecAugment does. There is no dropout, and batch norms use their stored statistics, so leave the
    weights named `running_mean` and `running_var` out of training.
    """

    model: Any
    #: The class of CTC's blank.
    blank: int
    #: How many samples lie between one frame and the next.
    frame_samples: int

    def __init__(self, checkpoint: Checkpoint, family: type[FrameSynchronous]) -> None:
        self._checkpoint, self._family = checkpoint, family
        self.model, self._pieces = family._read(checkpoint, lg.float32)
        self.blank, self.frame_samples = self.model.blank, self.model.frame_samples
        self._tokenize = family._tokenizer(checkpoint, self._pieces)
        self._alphabet = frozenset("".join(self._pieces.texts))
        # Any download is made now, and not after hours of training.
        found = {name: checkpoint.find(name) for name in _SETTINGS}
        self._settings = {name: path for name, path in found.items() if path}

    @classmethod
    def load(cls, name_or_folder: str | os.PathLike[str], device: str | None = None) -> Self:
        """The model in a folder or on the Hugging Face hub, in transformers' layout."""
        checkpoint = Checkpoint(name_or_folder)
        if (name := checkpoint.config.text("model_type")) not in _FAMILIES:
            known = ", ".join(_FAMILIES)
            raise checkpoint.config.invalid(f"it is a {name}; the CTC recognisers are {known}")
        with lg.default_device(device):
            return cls(checkpoint, _FAMILIES[name])

    def encode(self, text: str) -> list[int]:
        """The labels of `text`, in the model's case and without punctuation that it lacks.

        Any other character that it lacks, as most models do digits, is an `ArgumentError`.
        """
        if not isinstance(text, str):
            raise lg.DTypeError(f"encode takes a str, not {type(text).__name__}")
        wanted = spelt(text, self._alphabet)
        labels = self._tokenize(wanted)
        kept = self.decode(labels)
        if len(kept.replace(" ", "")) < len(wanted.replace(" ", "")):
            raise lg.ArgumentError(f"the model's tokens spell {wanted!r:.200} as {kept!r:.200}")
        return labels

    def decode(self, labels: Iterable[int]) -> str:
        """Their text. Blanks have none, and repeats are kept."""
        numbers, count = [int(x) for x in labels], len(self._pieces.texts)
        if not all(0 <= x < count for x in numbers):
            raise lg.OutOfRangeError(f"decode: a label is not one of the {count} classes")
        return " ".join("".join(self._pieces.of(numbers)).split())

    def save(self, folder: str | os.PathLike[str], model: lg.nn.Module) -> None:
        """Write `model` in float32, with this one's settings, for `Recognizer` and transformers.

        Weights that `folder` has are replaced once the new ones are whole. A folder with another
        model's settings is refused.
        """
        place = as_path("save", folder).expanduser()
        if not isinstance(model, lg.nn.Module):
            raise lg.DTypeError(f"save takes a model after the folder, not {type(model).__name__}")
        weights = self.model.load_state_dict(model.state_dict()).state_dict()
        tensors = {}
        for key, stored in safetensors_of(self._checkpoint):
            name = weight_name(key, self._family._prefixes, self._family._aliases)
            tensors[key] = np.asarray(weights[name]) if name in weights else stored.read()
        with reporting(f"cannot save the model in {place}"):
            settings = {name: path.read_bytes() for name, path in self._settings.items()}
            for name in _SETTINGS:
                if (place / name).exists() and (place / name).read_bytes() != settings.get(name):
                    raise OSError(f"it has the {name} of another model")
            place.mkdir(parents=True, exist_ok=True)
            for name, content in settings.items():
                with replacing(place / name) as draft:
                    draft.write_bytes(content)
            _write_weights(place / "model.safetensors", tensors)


def _write_weights(path: Path, tensors: dict[str, Any]) -> None:
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
