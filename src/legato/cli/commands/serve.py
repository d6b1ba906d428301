"""`legato serve`"""

import os
from typing import Annotated

import typer

import legato as lg
from legato.cli.options import Device
from legato.serving.settings import Limits, Settings


def serve(
    model: Annotated[
        list[str],
        typer.Option(help="A hub name or a folder, or NAME=either. May be given again."),
    ],
    host: Annotated[
        str, typer.Option(help="The address to listen at. Any but loopback needs a key.")
    ] = Settings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one.")
    ] = Settings.port,
    api_key: Annotated[
        str | None, typer.Option(envvar="LEGATO_API_KEY", help="What clients must send.")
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
    quantize: Annotated[str | None, typer.Option(help="int8 or int4, for language models.")] = None,
    device: Device = None,
    ray: Annotated[
        str | None, typer.Option(help="Serve on a Ray cluster: its address, auto, or local.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="With --ray, how many replicas.", show_default="one for each GPU"),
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
    server.serve(settings)


def _named(models: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for given in models:
        name, _, source = (given, "", "") if os.path.exists(given) else given.partition("=")
        if not name or named.setdefault(name, source or name) != (source or name):
            raise lg.ArgumentError(f"--model {given} needs a name of its own")
    return named
