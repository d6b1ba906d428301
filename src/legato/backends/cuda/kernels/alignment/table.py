"""This family's entries in the registry."""

import functools
from collections.abc import Callable
from typing import Any

from legato.backends.cuda.kernels.alignment import class_sums, ctc, rnnt, viterbi, wavefront
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition
from legato.ir.graph import Node
from legato.ops.nn.alignment.ctc import ctc_backward_p, ctc_forward_p, ctc_loss_p
from legato.ops.nn.alignment.forced_align import forced_align_p
from legato.ops.nn.alignment.rnnt import rnnt_forward_p, rnnt_loss_p


def _always(launches: Callable[..., Any]) -> Callable[[Node, Target], Decomposition]:
    return lambda node, target: Decomposition(functools.partial(launches, **node.params))


#: (op, accept, variants) for each op that has one template, which has its name.
NAMED: list[Any] = [
    (wavefront.ctc_p, wavefront.accept, wavefront.specs),
    (wavefront.rnnt_p, wavefront.accept, wavefront.specs),
    (wavefront.viterbi_p, wavefront.accept, wavefront.specs),
    (viterbi.backtrace_p, wavefront.accept, viterbi.backtrace_specs),
    (class_sums.class_sums_p, wavefront.accept, class_sums.specs),
]
DECOMPOSITIONS: dict[Any, Any] = {
    ctc_loss_p: _always(ctc.loss),
    ctc_forward_p: _always(ctc.forward),
    ctc_backward_p: _always(ctc.backward),
    rnnt_loss_p: _always(rnnt.loss),
    rnnt_forward_p: _always(rnnt.forward),
    forced_align_p: _always(viterbi.align),
}
