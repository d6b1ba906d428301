"""`legato transcribe`"""

import functools
from pathlib import Path
from typing import Annotated

import typer

import legato as lg
from legato.cli.options import Device, report
from legato.models import Whisper

_SAMPLE_RATE = 16000


def transcribe(
    audio: Annotated[list[Path], typer.Argument(help="Audio files.", readable=False)],
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = "openai/whisper-tiny",
    language: Annotated[
        str | None, typer.Option(help="A code such as en.", show_default="detected")
    ] = None,
    device: Device = None,
) -> None:
    """Print the speech in audio files, a line for each. Several get their names in front."""
    # Loaded after the first file is read, so that a mistyped name does not wait for a download.
    whisper = functools.cache(lambda: Whisper.load(model, device=device))
    failed = False
    for path in audio:
        try:
            samples, _ = lg.audio.load(path, _SAMPLE_RATE)
        except lg.FileError as error:
            report(error)
            failed = True
            continue
        text = whisper().transcribe(samples, language).text
        print(f"{path}: {text}" if len(audio) > 1 else text, flush=True)
    raise typer.Exit(int(failed))
