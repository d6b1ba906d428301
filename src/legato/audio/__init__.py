"""Reading audio files."""

from legato.audio.reading import load, stream

__all__ = ["load", "stream"]
