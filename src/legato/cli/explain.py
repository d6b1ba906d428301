"""`legato explain`"""

import legato as lg
from legato.cli.options import Device
from legato.cli.programs import Kernels, Model, Sizes, sizes_of


def explain(
    model: Model, sizes: Sizes = None, kernels: Kernels = True, device: Device = None
) -> None:
    """List a program's kernels, and the memory that it takes."""
    given = sizes_of(sizes)
    print(lg.load(model, kernels, device=device).explain(**given))
