"""`legato explain`"""

from legato.cli.options import Device
from legato.cli.programs import (
    Inputs,
    Kernels,
    Model,
    Precision,
    Sizes,
    blanks,
    dynamic_sizes,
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
    declared = dynamic_sizes(program)
    if is_onnx(model):
        program = program.compile(blanks(program, known) | given)
        # A size that an op needs fixed is no longer one of the program's.
        left = {str(size) for spec in program.inputs.values() for size in spec.shape}
        known = {name: n for name, n in known.items() if name in left or name not in declared}
    print(program.explain(**known))
