"""`legato profile`"""

from pathlib import Path
from typing import Annotated

import typer

from legato.cli.options import Device
from legato.cli.programs import (
    Inputs,
    Kernels,
    Model,
    Precision,
    Sizes,
    arguments_of,
    given_inputs,
    made_up,
    open_model,
    sizes_of,
)


def profile(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="TRACE.json", help="For Perfetto.", readable=False),
    ] = None,
    dtype: Precision = None,
    kernels: Kernels = True,
    device: Device = None,
) -> None:
    """Show where a program's time goes. Inputs that are not given are noise, or integer ones."""
    known, program = sizes_of(sizes), open_model(model, device, dtype, kernels)
    bound = arguments_of(program, made_up(program, given_inputs(program, inputs), known))
    result = program.profile(*bound.args, **bound.kwargs)
    print(result)
    if output:
        result.save(output)
