"""Pretrained models, written in legato's public API. They need the extra "models"."""

from legato.generation.sequence import TokenLogprob
from legato.models.language.pipeline import LanguageModel
from legato.models.language.reply import Generation
from legato.models.language.tool_calls import ToolCall
from legato.models.recognizer import Recognizer
from legato.models.voice_activity import VoiceActivity
from legato.models.whisper.pipeline import Whisper
from legato.speech.transcript import Segment, Transcript, Word

__all__ = [
    "Generation",
    "LanguageModel",
    "Recognizer",
    "Segment",
    "TokenLogprob",
    "ToolCall",
    "Transcript",
    "VoiceActivity",
    "Whisper",
    "Word",
]
