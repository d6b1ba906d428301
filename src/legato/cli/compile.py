"""`legato compile`"""

from pathlib import Path
from typing import Annotated

import typer

import legato as lg
from legato.cli.options import Device
from legato.cli.programs import Inputs, OnnxModel, Precision, given_inputs, open_onnx


def compile(
    model: OnnxModel,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", readable=False)],
    target: Annotated[
        str | None, typer.Option(help="A GPU such as sm_90.", show_default="the device")
    ] = None,
    inputs: Inputs = None,
    dtype: Precision = None,
    device: Device = None,
) -> None:
    """Make a saved program of an ONNX model. Give any input whose value the program depends on."""
    if output.exists() and model.exists() and output.samefile(model):
        raise lg.ArgumentError(f"the output {output} is the model itself")
    # Nothing is run, so a target needs no device that compiles.
    loaded = open_onnx(model, device or ("reference" if target else None), dtype)
    program = loaded.compile(given_inputs(loaded, inputs), target=target)
    program.save(output)
    print(f"{output}: ({', '.join(program.inputs)}) -> ({', '.join(program.output_names)})")
