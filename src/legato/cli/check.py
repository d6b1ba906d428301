"""`legato check`"""

from typing import Annotated

import typer

from legato.cli.options import Device
from legato.cli.programs import Inputs, OnnxModel, Sizes, given_inputs, made_up, open_onnx, sizes_of


def check(
    model: OnnxModel,
    inputs: Inputs = None,
    sizes: Sizes = None,
    tolerance: Annotated[float, typer.Option(help="The relative L2 error that is allowed.")] = 1e-3,
    device: Device = None,
) -> None:
    """Compare each node with ONNX Runtime, on that runtime's inputs. Fails if any differs."""
    from legato import onnx

    known, loaded = sizes_of(sizes), open_onnx(model, "reference", None)
    feed = made_up(loaded, given_inputs(loaded, inputs), known)
    results = []
    for result in onnx.check(model, feed, device=device):
        results.append(result)
        if result.note or not result.error <= tolerance:
            finding = result.note or f"differs by {result.error:.2g}"
            print(f"{result.name} ({result.op}): {finding}", flush=True)
    failures = sum(not result.error <= tolerance for result in results)
    worst = max(results, key=lambda result: result.error, default=None)
    largest = f"; the largest error is {worst.error:.2g}, at {worst.name}" if worst else ""
    print(f"{failures} of {len(results)} nodes differ by more than {tolerance:g}{largest}")
    raise typer.Exit(int(failures > 0))
