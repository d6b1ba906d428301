"""The entry point of the `legato` command."""

import os
import sys
import warnings
from typing import Annotated

import typer

import legato as lg
from legato.cli.commands.check import check
from legato.cli.commands.compile import compile
from legato.cli.commands.doctor import doctor
from legato.cli.commands.explain import explain
from legato.cli.commands.generate import generate
from legato.cli.commands.profile import profile
from legato.cli.commands.run import run
from legato.cli.commands.serve import serve
from legato.cli.commands.transcribe import transcribe
from legato.cli.files import print_result
from legato.cli.options import printable, report

app = typer.Typer(
    help="Speech, audio and recurrent models as one CUDA graph.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (transcribe, generate, serve, compile, run, explain, profile, check, doctor):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"legato {lg.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """The options that come before a command."""


def _run() -> None:
    try:
        app(prog_name="legato")
    except (OSError, SystemExit):
        # If it is standard output that failed, or that is about to, this names it.
        if sys.stdout:
            print_result("")
        raise


def main() -> None:
    warnings.formatwarning = lambda text, *_, **__: f"legato: warning: {printable(str(text))}\n"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        _run()
    except lg.Error as error:
        report(error)
        sys.exit(1)
    except MemoryError as error:
        report(lg.OutOfMemoryError(f"out of memory: {error}"))
        sys.exit(1)
    except OSError as error:
        report(lg.FileError(str(error)))
        sys.exit(1)
