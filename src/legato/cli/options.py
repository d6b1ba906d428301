"""Options that every command takes, and how a command reports a mistake."""

import sys
from typing import Annotated

import typer

import legato as lg

Device = Annotated[
    str | None,
    typer.Option(help="cuda, cuda:N, cpu or reference.", show_default="cuda if there is a GPU"),
]


def tell(message: str) -> None:
    print(f"legato: {message}", file=sys.stderr)


def report(error: lg.Error) -> None:
    # A line of Python would be our own, but a label names a node of the user's model.
    label = error.source.name if error.source and not error.source.line else ""
    text = error.message if label in error.message else f"{label}: {error.message}"
    tell(f"error: {' '.join(text.split())}")
    if isinstance(error, lg.CompileError) and error.detail:
        print(error.detail, file=sys.stderr)
