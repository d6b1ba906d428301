"""`legato run`"""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import legato as lg
from legato.cli.files import replacing
from legato.cli.options import Device
from legato.cli.programs import (
    Inputs,
    Kernels,
    Model,
    Precision,
    arguments_of,
    given_inputs,
    open_model,
)


def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npz", show_default="printed", readable=False),
    ] = None,
    dtype: Precision = None,
    kernels: Kernels = True,
    device: Device = None,
) -> None:
    """Run a program once.

    An input is named by its parameter, or by a dotted path such as state.0. Results are named
    output, output.0 and so on, or by their keys or ONNX names. In .npy files, float32 stands for
    bfloat16 both ways.
    """
    if output and output.suffix.lower() != ".npz":
        raise lg.ArgumentError(f"the output {output} must be named .npz")
    program = open_model(model, device, dtype, kernels)
    bound = arguments_of(program, given_inputs(program, inputs))
    results = lg.extend.named_results(program(*bound.args, **bound.kwargs), program.output_names)
    arrays = [(name, np.asarray(x)) for name, x in results]
    if output:
        _write(output, arrays)
    for name, array in arrays:
        print(f"{name}: {array.dtype}{list(array.shape)}" + f"\n{array}" * (not output))


def _write(path: Path, arrays: list[tuple[str, Any]]) -> None:
    if len(dict(arrays)) < len(arrays):
        raise lg.ArgumentError("two results have the same name, so one file cannot hold both")
    # `np.savez` would take a result named "file" for its own argument.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                wide = array.astype(np.float32) if array.dtype == lg.bfloat16 else array
                np.lib.format.write_array(member, wide)
