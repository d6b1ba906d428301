"""Reading audio files."""

from legato.audio.pipe import listen
from legato.audio.reading import NoSoundError, Opened, load, stream

__all__ = ["NoSoundError", "Opened", "listen", "load", "stream"]
