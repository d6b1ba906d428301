"""`legato compile`"""

from pathlib import Path
from typing import Annotated

import typer

import legato as lg
from legato.cli.options import Device
from legato.cli.programs import (
    Imported,
    Inputs,
    Precision,
    given_inputs,
    is_exported,
    open_exported,
    open_onnx,
)


def compile(
    model: Imported,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", readable=False)],
    target: Annotated[
        str | None, typer.Option(help="A GPU such as sm_90.", show_default="the device")
    ] = None,
    inputs: Inputs = None,
    dtype: Precision = None,
    device: Device = None,
) -> None:
    """Make a saved program of a model. Give any ONNX input whose value the program depends on."""
    if output.exists() and model.exists() and output.samefile(model):
        raise lg.ArgumentError(f"the output {output} is the model itself")
    if is_exported(model):
        if inputs:
            raise lg.ArgumentError("--input is for ONNX files; a .pt2 file has fixed what it needs")
        program = open_exported(model, device, dtype, target)
    else:
        # Nothing is run, so a target needs no device that compiles.
        loaded = open_onnx(model, device or ("reference" if target else None), dtype)
        program = loaded.compile(given_inputs(loaded, inputs), target=target)
    program.save(output)
    results = f" -> ({', '.join(program.output_names)})" if program.output_names else ""
    print(f"{output}: ({', '.join(program.inputs)}){results}")
