"""Pretrained models, written in legato's public API. They need the extra "models"."""

from legato.models.language.pipeline import LanguageModel
from legato.models.language.reply import Generation
from legato.models.recognizer import Recognizer
from legato.models.voice_activity import VoiceActivity
from legato.models.whisper.pipeline import Whisper
from legato.speech.transcript import Segment, Transcript, Word

__all__ = [
    "Generation",
    "LanguageModel",
    "Recognizer",
    "Segment",
    "Transcript",
    "VoiceActivity",
    "Whisper",
    "Word",
]
