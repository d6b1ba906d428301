"""`legato profile`"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import legato as lg
from legato.cli.options import Device
from legato.cli.programs import Inputs, Kernels, Model, Sizes, arguments_of, named, sizes_of


def profile(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="TRACE.json", help="For Perfetto.", readable=False),
    ] = None,
    kernels: Kernels = True,
    device: Device = None,
) -> None:
    """Show where a program's time goes. An input that is not given is noise, or zeros if whole."""
    known, program = sizes_of(sizes), lg.load(model, kernels, device=device)
    bound = arguments_of(program, inputs, make=lambda spec: spec)
    for (_, spec), (_, x) in zip(named(program.inputs), named(dict(bound.arguments)), strict=True):
        if isinstance(x, np.ndarray):
            pairs = zip(spec.shape, x.shape, strict=False)
            known |= {str(size): n for size, n in pairs if isinstance(size, lg.Dim)}
    lengths, random = program.explain(**known).sizes, np.random.default_rng(0)

    def filled(x: Any) -> Any:
        if not isinstance(x, lg.Spec):
            return x
        shape = [size if isinstance(size, int) else lengths[str(size)] for size in x.shape]
        if lg.isdtype(x.dtype, ("bool", "integral")):
            return np.zeros(shape, x.dtype)
        return random.standard_normal(shape, np.float32).astype(x.dtype)

    args, kwargs = lg.tree.map(filled, (bound.args, bound.kwargs))
    result = program.profile(*args, **kwargs)
    print(result)
    if output:
        result.save(output)
