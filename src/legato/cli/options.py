"""Options that every command takes, and how a command reports a mistake."""

import sys
from typing import Annotated

import typer

import legato as lg

Device = Annotated[
    str | None,
    typer.Option(help="cuda, cuda:N, cpu or reference.", show_default="cuda if there is a GPU"),
]


def report(error: lg.Error) -> None:
    print(f"legato: error: {' '.join(error.message.split())}", file=sys.stderr)
    if isinstance(error, lg.CompileError) and error.detail:
        print(error.detail, file=sys.stderr)
