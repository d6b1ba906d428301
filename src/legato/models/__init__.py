"""Pretrained models, written in legato's public API. They need the extra "models"."""

from legato.models.language.model import LanguageModel
from legato.models.language.reply import Generation
from legato.models.whisper.model import Whisper
from legato.models.whisper.transcript import Segment, Transcript, Word

__all__ = ["Generation", "LanguageModel", "Segment", "Transcript", "Whisper", "Word"]
