"""`legato doctor`"""

import platform

import typer

import legato as lg
from legato import diagnostics
from legato.cli.options import Device


def doctor(device: Device = None) -> None:
    """Check the driver, libraries, compiler and cache. Fails if no program runs on the device."""
    print(f"legato {lg.__version__}, Python {platform.python_version()}")
    for finding in diagnostics.check(device):
        print(f"{'ok' if finding.ok else 'no'}  {finding.subject:<11}{finding.detail}", flush=True)
    raise typer.Exit(0 if finding.ok else 1)
