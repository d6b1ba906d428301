"""Reading and writing audio files."""

from legato.audio.pipe import listen
from legato.audio.reading import NoSoundError, Opened, load, stream
from legato.audio.writing import save

__all__ = ["NoSoundError", "Opened", "listen", "load", "save", "stream"]
