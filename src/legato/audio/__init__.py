"""Reading audio files."""

from legato.audio.pipe import listen
from legato.audio.reading import NoSoundError, load, stream

__all__ = ["NoSoundError", "listen", "load", "stream"]
