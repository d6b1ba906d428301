"""`legato check`"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from legato.cli.options import Device
from legato.cli.programs import (
    Imported,
    Inputs,
    Sizes,
    arguments_of,
    given_inputs,
    is_exported,
    made_up,
    open_exported,
    open_onnx,
    sizes_of,
)
from legato.extend import NodeCheck


def check(
    model: Imported,
    inputs: Inputs = None,
    sizes: Sizes = None,
    tolerance: Annotated[float, typer.Option(help="The relative L2 error that is allowed.")] = 1e-3,
    device: Device = None,
) -> None:
    """Compare each node with ONNX Runtime or PyTorch, on their inputs. Fails if any differs.

    Inputs that are not given are made up. A model in fp16 or bf16 needs a larger --tolerance. An
    ONNX file needs the package onnxruntime.
    """
    results = []
    for result in _checks(model, inputs, sizes_of(sizes), device):
        results.append(result)
        if result.note or not result.error <= tolerance:
            finding = result.note or f"differs by {result.error:.2g}"
            print(f"{result.name} ({result.op}): {finding}", flush=True)
    failures = sum(not result.error <= tolerance for result in results)
    worst = max(results, key=lambda result: result.error, default=None)
    largest = f"; the largest error is {worst.error:.2g}, at {worst.name}" if worst else ""
    print(f"{failures} of {len(results)} nodes differ by more than {tolerance:g}{largest}")
    raise typer.Exit(int(failures > 0))


def _checks(
    model: Path, inputs: list[str] | None, sizes: dict[str, int], device: str | None
) -> Iterator[NodeCheck]:
    loaded = (open_exported if is_exported(model) else open_onnx)(model, "reference", None)
    feed = made_up(loaded, given_inputs(loaded, inputs), sizes)
    if is_exported(model):
        from legato import torch

        return torch.check(model, arguments_of(loaded, feed).arguments, device=device)
    from legato import onnx

    return onnx.check(model, feed, device=device)
