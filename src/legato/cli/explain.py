"""`legato explain`"""

from legato.cli.options import Device
from legato.cli.programs import (
    Inputs,
    Kernels,
    Model,
    Precision,
    Sizes,
    given_inputs,
    is_onnx,
    open_model,
    sizes_in,
    sizes_of,
)


def explain(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    dtype: Precision = None,
    kernels: Kernels = True,
    device: Device = None,
) -> None:
    """List a program's kernels and memory."""
    known, program = sizes_of(sizes), open_model(model, device, dtype, kernels)
    given = given_inputs(program, inputs)
    known |= sizes_in(program, given)
    print((program.compile(**given) if is_onnx(model) else program).explain(**known))
