"""`legato transcribe`"""

import contextlib
import enum
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import legato as lg
from legato.cli.files import is_hopeless, print_result
from legato.cli.options import Device, printable, tell
from legato.cli.transcription.cluster import on_ray
from legato.cli.transcription.discovery import Search
from legato.cli.transcription.fingerprints import Model
from legato.cli.transcription.live import STANDARD_INPUT, caption
from legato.cli.transcription.output_folder import Outputs
from legato.cli.transcription.progress import Bar
from legato.cli.transcription.workers import Task, Worker
from legato.models import Transcript
from legato.models.arguments import model_dtype
from legato.models.whisper.options import as_temperatures

Format = enum.StrEnum("Format", ["txt", "json", "srt", "vtt"])
Kind = enum.StrEnum("Kind", ["transcribe", "translate"])
Channels = enum.StrEnum("Channels", ["auto", "mix", "each"])

_ON_CPU, _ON_GPU = "openai/whisper-small", "openai/whisper-large-v3-turbo"
# Turbo was not trained to translate, and answers in the language that is spoken.
_TO_TRANSLATE_ON_GPU = "openai/whisper-large-v3"


def _option(text: str, default: str | bool = False, **settings: Any) -> Any:
    return typer.Option(help=text, show_default=default, **settings)


def transcribe(
    audio: Annotated[
        list[Path], typer.Argument(help="Files and folders; - is standard input.", readable=False)
    ],
    model: Annotated[
        str | None, _option("A hub name or a folder.", f"{_ON_GPU} on a GPU, else {_ON_CPU}")
    ] = None,
    language: Annotated[
        str | None, _option("A code such as en.", "the model's, or detected")
    ] = None,
    task: Annotated[
        Kind | None, _option("To translate is into English.", "the model's, or transcribe")
    ] = None,
    format: Annotated[Format, _option("What to write.", True)] = Format.txt,
    output_dir: Annotated[
        Path | None, _option("Write a file for each, and skip finished ones.", readable=False)
    ] = None,
    word_timestamps: Annotated[
        bool, _option("Give each word's time and probability in json.")
    ] = False,
    beam_size: Annotated[int | None, _option("1 is greedy.", "the model's, or 1", min=1)] = None,
    initial_prompt: Annotated[str | None, _option("Text that each recording continues.")] = None,
    hotwords: Annotated[
        list[str] | None, _option("Names and terms to expect, with commas between.")
    ] = None,
    vad: Annotated[bool, _option("Skip what is not speech. Turn it off for song.", True)] = True,
    vad_model: Annotated[
        str | None, _option("A folder with the voice activity detector.", "from the hub")
    ] = None,
    channels: Annotated[
        Channels, _option("Transcribe apart if they differ, their mean, or each alone.", True)
    ] = Channels.auto,
    timestamps: Annotated[bool, _option("Make each sentence a segment.", True)] = True,
    temperature: Annotated[
        list[str] | None,
        _option("One, or those to try on a repetition, with commas.", "0,0.2,...,1"),
    ] = None,
    min_tokens: Annotated[int | None, _option("For each chunk.", min=0)] = None,
    max_tokens: Annotated[int | None, _option("For each chunk. The rest is lost.", min=1)] = None,
    max_line_width: Annotated[int | None, _option("Characters in a subtitle's line.", "42")] = None,
    max_lines: Annotated[int | None, _option("Lines in a subtitle.", "2")] = None,
    max_seconds: Annotated[float | None, _option("How long a subtitle may stay.", "7")] = None,
    batch_size: Annotated[
        int | None, _option("Chunks that are decoded together.", "by device", min=1)
    ] = None,
    dtype: Annotated[str | None, _option("float32, float16 or bfloat16.", "by device")] = None,
    quantize: Annotated[str | None, _option("int8, int4 or fp8.", "none")] = None,
    ray: Annotated[str | None, _option("A Ray cluster, auto or local.", metavar="ADDRESS")] = None,
    workers: Annotated[
        int | None, _option("For --ray.", "one for each GPU or 4 cores", min=1)
    ] = None,
    live: Annotated[bool, _option("Write the text of one pipe as its sound arrives.")] = False,
    sample_rate: Annotated[
        int | None,
        _option("For --live: the pipe has bare 16-bit mono samples at this rate.", min=1),
    ] = None,
    device: Device = None,
) -> None:
    """Turn the speech in audio and video files into text. A bad file does not stop the others.

    Every file with sound in a folder is transcribed, at any depth and whatever its name, and once
    if it has several links. Hidden folders are left out. Without --output-dir, results are printed,
    a line each for txt and json. A full or read-only disk, or a closed standard output, stops the
    run.

    The output folder repeats the layout of what was named. If ann.srt belongs to another recording,
    or legato did not write it, the name is ann.wav.srt, and then ann.wav.2.srt. Each file appears
    whole or not at all, and only one run may write to a folder at a time. A rerun knows a model by
    a hash of its files or by its hub commit, and a recording by its size, its time of change and a
    hash of 256 KiB from all over it; a pipe always counts as changed. A transcript of 0.1.0 counts
    as finished if the model's files are older than it is.

    With --ray, any address but local goes to ray.init, and pipes are refused. When a worker dies,
    each file of its batch is tried again alone, and one that kills three workers is reported.

    With --live, the pipe has WAV or another format that needs no seeking, as from "ffmpeg -i INPUT
    -f wav -" or "arecord -f S16_LE -r 16000". txt is the final text, and on a terminal the partial
    text too. json is a line for each update of either kind.
    """
    if word_timestamps and format == "txt":
        raise lg.ArgumentError("--word-timestamps needs --format json, srt or vtt")
    if sample_rate and not live:
        raise lg.ArgumentError("--sample-rate needs --live")
    if live:
        if len(audio) > 1 or format not in ("txt", "json"):
            raise lg.ArgumentError("--live takes one input, and writes txt or json")
        unused: dict[str, Any] = {
            "--output-dir": output_dir,
            "--ray": ray,
            "--batch-size": batch_size,
        }
        unused |= {"--channels each": channels == "each" or None}
        for flag in _given(unused):
            raise lg.ArgumentError(f"{flag} has no use with --live")
    audio = [STANDARD_INPUT if path == Path("-") else path for path in audio]
    if workers and not ray:
        raise lg.ArgumentError("--workers needs --ray")
    if vad_model and not vad:
        raise lg.ArgumentError("--vad-model has no use with --no-vad")
    layout = {"max_line_width": max_line_width, "max_lines": max_lines, "max_seconds": max_seconds}
    for name in _given(layout) if format not in ("srt", "vtt") else ():
        raise lg.ArgumentError(f"--{name.replace('_', '-')} needs --format srt or vtt")
    # A limit that is out of range should not have to wait for the first transcript.
    Transcript(text="", language=None, segments=[], duration=0).format(format, **_given(layout))
    # An output folder records these, and None is the default in any version.
    options = {
        "language": language,
        "task": task and task.value,
        "word_timestamps": word_timestamps,
        "beam_size": beam_size,
        "initial_prompt": initial_prompt,
        "hotwords": _items(hotwords),
        "vad": (vad_model or None) if vad else False,
        "channels": None if channels == "auto" else channels.value,
        "timestamps": None if timestamps else False,
        "temperature": _temperatures(temperature),
        "min_tokens": min_tokens,
        "max_tokens": max_tokens,
    }
    if is_default := model is None:
        on_gpu = _TO_TRANSLATE_ON_GPU if task == "translate" else _ON_GPU
        model = on_gpu if _has_gpu(device, ray) else _ON_CPU
    assert model is not None
    if live:
        if is_default:
            tell(f"using {model}; --model names another")
        given = _given(options | dict.fromkeys(("word_timestamps", "timestamps", "channels")))
        caption(
            audio[0],
            sample_rate,
            Task(model, device, dtype, format.value, {}, None, False, given, quantize),
        )
        return
    named = len(audio) > 1 or any(map(os.path.isdir, audio))
    if named and not output_dir and format in ("srt", "vtt"):
        raise lg.ArgumentError(f"--format {format} needs --output-dir for more than one file")
    with contextlib.ExitStack() as stack:
        outputs = None
        if output_dir:
            settings = (
                {"dtype": _precision(dtype, device, ray), "quantize": quantize} | options | layout
            )
            outputs = stack.enter_context(
                Outputs(output_dir, format, Model(model), settings, audio)
            )
        search = Search(audio, outputs.transcripts if outputs else ())
        paths = _from_first_readable(_unfinished(search, outputs), search)
        if paths:
            if is_default:
                tell(f"using {model}; --model names another")
            if outputs:
                outputs.prepare()
            job = Task(
                model,
                device,
                dtype,
                format.value,
                _given(layout),
                batch_size,
                bool(outputs),
                _given(options),
                quantize,
            )
            worker = None if ray else Worker(job)
            bar = stack.enter_context(Bar(len(paths)))
            results = (
                worker.transcribe(paths, bar.reached)
                if worker
                else on_ray(job, paths, ray or "", workers)
            )
            for number, text in stack.enter_context(contextlib.closing(results)):
                if error := _deliver(paths[number], text, outputs, format if named else None):
                    search.fail(paths[number], error)
                bar.finished()
    search.summarise()
    raise typer.Exit(int(search.has_failures))


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _items(flags: list[str] | None) -> list[str] | None:
    """Those of a flag that may be repeated, and may hold several with commas between."""
    return [x.strip() for flag in flags or () for x in flag.split(",") if x.strip()] or None


def _temperatures(flags: list[str] | None) -> list[float] | None:
    try:
        return list(as_temperatures([float(x) for x in _items(flags) or ()])) if flags else None
    except ValueError:
        wanted = "numbers of at least 0, with commas between"
        raise lg.ArgumentError(f"--temperature must be {wanted}, not {flags}") from None


def _has_gpu(device: str | None, ray: str | None) -> bool:
    """Opening a GPU would take a worker's memory. A remote cluster is taken to have GPUs."""
    if ray:
        return (device or (lg.devices()[0] if ray == "local" else "cuda")).startswith("cuda")
    with lg.default_device(device) as place:
        return place.startswith("cuda")


def _precision(dtype: str | None, device: str | None, ray: str | None) -> str:
    """The dtype that the model will run in."""
    if ray and not dtype:
        return "float16" if _has_gpu(device, ray) else "float32"
    with lg.default_device("reference" if dtype else device) as place:
        return str(model_dtype("A recogniser", dtype, place, lg.float16))


def _unfinished(search: Search, outputs: Outputs | None) -> list[Path]:
    made = {path for path in search.files if outputs and outputs.has_transcript(path)}
    paths = [path for path in search.files if path in made or search.may_hold_sound(path)]
    left = [
        path for path in paths if not (outputs and path in made and outputs.is_made_alike(path))
    ]
    if len(left) < len(paths):
        tell(f"{len(paths) - len(left)} of {len(paths)} are finished already")
    if count := len(made.intersection(left)):
        tell(f"{count} of {len(paths)} had another model or other options, and are done again")
    return left


def _from_first_readable(paths: list[Path], search: Search) -> list[Path]:
    """A mistyped name should not have to wait for a model to be downloaded."""
    for number, path in enumerate(paths):
        try:
            # A pipe can be read only once.
            if os.path.isfile(path) or not os.path.exists(path):
                next(lg.audio.stream(path, 16000), None)
            return paths[number:]
        except lg.FileError as error:
            search.fail(path, error)
    return []


def _deliver(
    path: Path, text: str | lg.Error, outputs: Outputs | None, label: str | None
) -> lg.Error | None:
    """It gives an error that concerns this file alone, and raises one that concerns all.

    `label` is the format, if what is printed must say which file it is of.
    """
    if isinstance(text, lg.Error):
        return text if f"{path}: " in text.message else lg.FileError(f"{path}: {text.message}")
    if outputs:
        try:
            outputs.write(path, text)
        except lg.FileError as error:
            if is_hopeless(error):
                raise
            return error
    elif label == "json":
        name = os.fsencode(path).decode(errors="replace")
        print_result(json.dumps({"file": name} | json.loads(text), ensure_ascii=False) + "\n")
    else:
        print_result(f"{printable(str(path))}: {text}" if label == "txt" else text)
    return None
