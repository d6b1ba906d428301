"""`legato serve`"""

import os
import sys
from typing import Annotated

import typer

import legato as lg
from legato.cli.options import Device
from legato.serving import cluster
from legato.serving.settings import Limits, Settings

_KEY = "LEGATO_API_KEY"


def serve(
    model: Annotated[
        list[str],
        typer.Option(help="A hub name, folder or GGUF file, or NAME=one. May be given again."),
    ],
    host: Annotated[
        str, typer.Option(help="The address to listen at. Any but loopback needs a key.")
    ] = Settings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one.")
    ] = Settings.port,
    api_key: Annotated[
        str | None, typer.Option(envvar=_KEY, help="What clients must send.")
    ] = None,
    max_upload_mib: Annotated[
        int, typer.Option(min=1, help="The largest upload.")
    ] = Limits.upload_mib,
    max_audio_seconds: Annotated[
        float, typer.Option(min=1, max=1e9, help="The longest recording.")
    ] = Limits.audio_seconds,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most that run or wait at once.")
    ] = Limits.requests,
    max_sessions: Annotated[
        int, typer.Option(min=1, help="The most live sessions.")
    ] = Limits.sessions,
    quantize: Annotated[
        str | None, typer.Option(help="int8, int4 or fp8, for every model.")
    ] = None,
    device: Device = None,
    ray: Annotated[
        str | None, typer.Option(help="Serve on a Ray cluster: its address, auto, or local.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, help="With --ray, how many replicas.", show_default="one for each GPU or 4 cores"
        ),
    ] = None,
) -> None:
    """Serve models with OpenAI's API, and a page for transcripts and live captions."""
    if workers and not ray:
        raise lg.ArgumentError("--workers needs --ray")
    settings = Settings(
        models=_named(model),
        host=host,
        port=port,
        api_key=api_key,
        device=device,
        quantize=quantize,
        limits=Limits(
            upload_mib=max_upload_mib,
            audio_seconds=max_audio_seconds,
            requests=max_requests,
            sessions=max_sessions,
        ),
    )
    try:
        from legato.serving import server
    except ImportError as error:
        problem = f'{error.name} is missing; install legato with its extra "serve"'
        raise lg.DependencyError(problem) from error
    if not ray:
        return server.serve(settings)
    server.require_safe(settings)
    cluster.configure(ray)
    try:
        from legato.serving import replicas
    except ImportError as error:
        raise lg.DependencyError('--ray needs legato\'s extra "ray", for ray[serve]') from error
    if api_key:
        _hide_from_ray(api_key)
    replicas.serve(settings, ray, workers)


def _hide_from_ray(api_key: str) -> None:
    """Ray records the command line, so one with the key is started again without it."""
    given, kept = iter(sys.orig_argv), []
    for argument in given:
        if argument == "--api-key":
            next(given)
        elif not argument.startswith("--api-key="):
            kept.append(argument)
    if kept != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *kept[1:]], os.environ | {_KEY: api_key})
    # The processes of a local cluster would inherit it.
    os.environ.pop(_KEY, None)


def _named(models: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for given in models:
        name, _, source = (given, "", "") if os.path.exists(given) else given.partition("=")
        if not name or named.setdefault(name, source or name) != (source or name):
            raise lg.ArgumentError(f"--model {given} needs a name of its own")
    return named
