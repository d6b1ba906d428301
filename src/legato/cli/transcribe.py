"""`legato transcribe`"""

import contextlib
import enum
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import legato as lg
from legato.cli import recordings
from legato.cli.options import Device, report, tell
from legato.cli.outputs import Outputs
from legato.cli.progress import Bar
from legato.cli.transcribing import Task, Worker, on_ray

Format = enum.StrEnum("Format", ["txt", "json", "srt", "vtt"])
Kind = enum.StrEnum("Kind", ["transcribe", "translate"])


def _option(text: str, default: str | bool = False, **settings: Any) -> Any:
    return typer.Option(help=text, show_default=default, **settings)


def transcribe(
    audio: Annotated[list[Path], typer.Argument(help="Files and folders.", readable=False)],
    model: Annotated[str, _option("A hub name or a folder.", True)] = "openai/whisper-tiny",
    language: Annotated[str | None, _option("A code such as en.", "detected")] = None,
    task: Annotated[Kind, _option("To translate is into English.", True)] = Kind.transcribe,
    format: Annotated[Format, _option("What to write.", True)] = Format.txt,
    output_dir: Annotated[
        Path | None, _option("Write a file for each, and skip finished ones.", readable=False)
    ] = None,
    word_timestamps: Annotated[bool, _option("Time each word, and fit segments to them.")] = False,
    beam_size: Annotated[int, _option("1 is greedy.", True, min=1)] = 1,
    initial_prompt: Annotated[str | None, _option("Text that each recording continues.")] = None,
    batch_size: Annotated[int, _option("Files that are decoded together.", True, min=1)] = 16,
    dtype: Annotated[str | None, _option("float32, float16 or bfloat16.", "by device")] = None,
    ray: Annotated[str | None, _option("A Ray cluster, or local.", metavar="ADDRESS")] = None,
    workers: Annotated[int | None, _option("For --ray.", "one for each GPU", min=1)] = None,
    device: Device = None,
) -> None:
    """Turn the speech in audio and video files into text. A bad file does not stop the others."""
    if word_timestamps and format == "txt":
        raise lg.ArgumentError("--word-timestamps needs --format json, srt or vtt")
    if workers and not ray:
        raise lg.ArgumentError("--workers needs --ray")
    options = {
        "language": language,
        "task": task.value,
        "word_timestamps": word_timestamps,
        "beam_size": beam_size,
        "initial_prompt": initial_prompt,
    }
    failures: list[lg.Error] = []

    def fail(error: lg.Error) -> None:
        failures.append(error)
        report(error)

    paths = recordings.find(audio, fail)
    named = len(audio) > 1 or any(map(os.path.isdir, audio))
    if named and not output_dir and format in ("srt", "vtt"):
        raise lg.ArgumentError(f"--format {format} needs --output-dir for more than one file")
    with contextlib.ExitStack() as stack:
        outputs = None
        if output_dir:
            outputs = stack.enter_context(
                Outputs(output_dir, format, {"model": model, "dtype": dtype} | options, audio)
            )
            paths = _unfinished(paths, outputs)
        paths = _from_first_readable(paths, fail)
        if paths:
            job = Task(model, device, dtype, format.value, batch_size, bool(outputs), options)
            worker = None if ray else Worker(job)
            bar = stack.enter_context(Bar(len(paths)))
            results = (
                worker.transcribe(paths, bar.heard)
                if worker
                else on_ray(job, paths, ray or "", workers)
            )
            for number, text in stack.enter_context(contextlib.closing(results)):
                try:
                    _deliver(paths[number], text, outputs, format if named else None)
                except lg.Error as error:
                    fail(error)
                bar.finished()
    raise typer.Exit(int(bool(failures)))


def _unfinished(paths: Sequence[Path], outputs: Outputs) -> list[Path]:
    earlier = {path: outputs.made_with(path) for path in paths}
    left = [path for path in paths if earlier[path] != outputs.settings]
    if len(left) < len(paths):
        tell(f"{len(paths) - len(left)} of {len(paths)} are finished already")
    if count := sum(earlier[path] is not None for path in left):
        tell(f"{count} of {len(paths)} had another model or other options, and are done again")
    return left


def _from_first_readable(paths: list[Path], fail: Callable[[lg.Error], None]) -> list[Path]:
    """A mistyped name should not have to wait for a model to be downloaded."""
    for number, path in enumerate(paths):
        try:
            # A pipe can be read only once.
            if os.path.isfile(path) or not os.path.exists(path):
                next(lg.audio.stream(path, 16000), None)
            return paths[number:]
        except lg.FileError as error:
            fail(error)
    return []


def _deliver(path: Path, text: str | lg.Error, outputs: Outputs | None, label: str | None) -> None:
    """`label` is the format, if what is printed must say which file it is of."""
    if isinstance(text, lg.Error):
        raise text if path.name in text.message else lg.FileError(f"{path}: {text.message}")
    if outputs:
        outputs.write(path, text)
        return
    name = os.fsencode(path).decode(errors="replace")
    if label == "json":
        text = json.dumps({"file": name} | json.loads(text), ensure_ascii=False) + "\n"
    content = f"{name}: {text}" if label == "txt" else text
    # Transcripts are UTF-8 wherever they go.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        print(content, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise lg.FileError(f"cannot print the transcript of {name}: {error.strerror}") from None
