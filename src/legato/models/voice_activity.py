"""Getting the voice activity detector, and using it on its own."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import legato as lg
from legato.models.arguments import require_count
from legato.models.checkpoint import hub_file
from legato.speech import vad
from legato.speech.channels import candidates
from legato.speech.frames import FRAME_RATE, SAMPLE_RATE, runs
from legato.speech.source import centred, sections
from legato.speech.staging import Inline

_NAME = "onnx-community/pyannote-segmentation-3.0"
_FILE = "onnx/model.onnx"
_VARIABLE = "LEGATO_VAD_MODEL"


class VoiceActivity(vad.Detector):
    """Finds where there is speech. Get one from `VoiceActivity.load`."""

    @classmethod
    def load(
        cls, name_or_folder: str | os.PathLike[str] | None = None, device: str | None = None
    ) -> VoiceActivity:
        """pyannote's segmentation model in ONNX: a hub name, a folder with it, or the file itself.

        The default is what the variable LEGATO_VAD_MODEL names, or else the model on the hub.
        """
        if not isinstance(name_or_folder, str | os.PathLike | None):
            raise lg.DTypeError(f"a detector is a hub name or a folder, not {name_or_folder!r}")
        name = os.environ.get(_VARIABLE) or _NAME if name_or_folder is None else name_or_folder
        return cls(_find(os.fspath(name)), device)

    def __call__(self, audio: Any, sample_rate: int = SAMPLE_RATE) -> list[tuple[float, float]]:
        """The start and end in seconds of each stretch of speech, in any channel of `audio`.

        That is a path, or floats at `sample_rate` as [time] or [channels, time].
        """
        found, duration = [], 0.0
        for section in map(centred, sections(audio, require_count("sample_rate", sample_rate, 1))):
            probability = np.zeros(section.powers.shape[1], np.float32)
            for channel in candidates(section, "auto").channels.values():
                places = list(vad.windows(channel.powers))
                samples = channel.spliced
                windows = [vad.Window(samples, x.start, x.stop) for x, _ in places]
                rows = self.launch(windows, Inline())() if windows else []
                probability = np.maximum(probability, vad.stitched(len(probability), places, rows))
            found.append(probability[section.own])
            duration = section.duration or 0.0
        speech = runs(vad.is_speech(np.concatenate(found)))
        return [(start / FRAME_RATE, min(end / FRAME_RATE, duration)) for start, end in speech]


def _find(name: str) -> Path:
    place = Path(os.path.expanduser(name))
    if not place.exists():
        return hub_file(name, _FILE)
    for path in (place, place / _FILE, place / Path(_FILE).name):
        if path.is_file():
            return path
    raise lg.MissingFileError(f"cannot load the model {name!r}: it has no {_FILE} or model.onnx")


def detector_for(choice: Any, device: str) -> VoiceActivity | None:
    """What the option `vad` asks for."""
    if isinstance(choice, VoiceActivity):
        return choice
    if isinstance(choice, bool | np.bool_):
        return _usual(os.environ.get(_VARIABLE), device) if choice else None
    if not isinstance(choice, str | os.PathLike):
        raise lg.DTypeError(f"vad must be True, False, a folder or a VoiceActivity, not {choice!r}")
    path = _find(os.fspath(choice))
    return _loaded(path.absolute(), path.stat().st_mtime_ns, device)


@functools.lru_cache(8)
def _loaded(path: Path, modified_ns: int, device: str) -> VoiceActivity:
    return VoiceActivity(path, device)


@functools.cache
def _usual(named: str | None, device: str) -> VoiceActivity | None:
    """One that the user named must be there. Without the hub's, a process says so once."""
    try:
        return VoiceActivity.load(named or None, device)
    except (lg.FileError, lg.DependencyError) as error:
        if named:
            raise
        cure = (
            f". Run this once with the network, or copy {_FILE} of {_NAME} into a folder and name "
            f"that in {_VARIABLE}"
        )
        warnings.warn(
            f"speech is told from other sound by its level alone, as there is no voice activity "
            f"detector ({error.message}){cure if isinstance(error, lg.FileError) else ''}",
            RuntimeWarning,
            stacklevel=1,
        )
        return None
