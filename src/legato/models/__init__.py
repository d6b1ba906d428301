"""Pretrained models, written in legato's public API. They need the extra "models"."""

from legato.generation.sequence import TokenLogprob
from legato.models.ctc_checkpoint import CTCCheckpoint
from legato.models.language.pipeline import LanguageModel
from legato.models.language.reply import Generation
from legato.models.language.tool_calls import ToolCall
from legato.models.parakeet.pipeline import Parakeet
from legato.models.recognizer import Recognizer
from legato.models.voice_activity import VoiceActivity
from legato.models.wav2vec2.pipeline import Wav2Vec2
from legato.models.whisper.pipeline import Whisper
from legato.speech.live.stream import LiveStream, Update
from legato.speech.transcript import Segment, Transcript, Word

__all__ = [
    "CTCCheckpoint",
    "Generation",
    "LanguageModel",
    "LiveStream",
    "Parakeet",
    "Recognizer",
    "Segment",
    "TokenLogprob",
    "ToolCall",
    "Transcript",
    "Update",
    "VoiceActivity",
    "Wav2Vec2",
    "Whisper",
    "Word",
]
