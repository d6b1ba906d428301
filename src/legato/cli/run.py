"""`legato run`"""

import os
import shutil
import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import legato as lg
from legato.cli.options import Device
from legato.cli.programs import (
    Inputs,
    Kernels,
    Model,
    Precision,
    arguments_of,
    given_inputs,
    named,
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
    """Run a program once."""
    if output and output.suffix.lower() != ".npz":
        raise lg.ArgumentError(f"the output {output} must be named .npz")
    program = open_model(model, device, dtype, kernels)
    bound = arguments_of(program, given_inputs(program, inputs))
    results = program(*bound.args, **bound.kwargs)
    if program.output_names:
        results = dict(zip(program.output_names, lg.tree.leaves(results), strict=True))
    has_names = isinstance(results, dict) or hasattr(results, "_fields")
    arrays = [(name, np.asarray(x)) for name, x in named(results, "" if has_names else "output")]
    if output:
        _write(output, arrays)
    for name, array in arrays:
        print(f"{name}: {array.dtype}{list(array.shape)}" + f"\n{array}" * (not output))


def _write(path: Path, arrays: list[tuple[str, Any]]) -> None:
    if len(dict(arrays)) < len(arrays):
        raise lg.ArgumentError("two results have the same name, so one file cannot hold both")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".legato-{os.getpid()}.npz")
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError("it is read-only, or not a regular file")
        # `np.savez` would take a result named "file" for its own argument.
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    wide = array.astype(np.float32) if array.dtype == lg.bfloat16 else array
                    np.lib.format.write_array(member, wide)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise lg.FileError(
            f"cannot write {path}: {(error.strerror or str(error)).lower()}"
        ) from None
    finally:
        if draft.exists():
            draft.unlink()
