"""This family's entries in the registry."""

from typing import Any

from legato.backends.cuda.kernels.iir import iir
from legato.ops.signal.iir import iir_p
from legato.ops.signal.lfilter import sosfilt_p

#: (op, accept, variants) for each op that has one template, which has its name.
NAMED: list[Any] = [
    (iir.ends_p, iir.accept_launch, iir.ends_specs),
    (iir.outputs_p, iir.accept_launch, iir.outputs_specs),
    # These only decompose, or say why they cannot.
    (iir_p, iir.accept_iir, lambda *_: ()),
    (sosfilt_p, iir.accept_sosfilt, lambda *_: ()),
]
DECOMPOSITIONS: dict[Any, Any] = {}
