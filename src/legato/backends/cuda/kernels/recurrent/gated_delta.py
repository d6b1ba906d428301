"""The gated delta rule's templates, for the registry."""

from collections.abc import Callable, Iterable

from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.recurrent import (
    delta_chunks,
    delta_fused,
    delta_launches,
    delta_steps,
)
from legato.backends.cuda.kernels.recurrent.delta_steps import STEP_OPERANDS, steps_spec
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir.graph import Node, Op
from legato.ops.nn.recurrent.gated_delta import delta_backward_p, delta_rule_p

__all__ = ["DECOMPOSITIONS", "STEP_OPERANDS", "TEMPLATES", "steps_spec"]

_Accept = Callable[[Node, Target], Template | str]
_Variants = Callable[[Job, Target], Iterable[KernelSpec]]

_HOPPER = {
    delta_fused.wy_p: delta_fused.wy_specs,
    delta_fused.forward_p: delta_fused.sweep_specs,
    delta_fused.sweeps_p: delta_fused.sweep_specs,
    delta_fused.gradients_p: delta_fused.gradients_specs,
}

TEMPLATES: dict[Op, list[tuple[str, _Accept, _Variants]]] = {
    delta_rule_p: [(delta_steps.NAME, delta_steps.accept, delta_steps.specs)],
    **{op: [(op.name, delta_fused.accept, specs)] for op, specs in _HOPPER.items()},
    **{op: [(op.name, delta_chunks.accept, delta_chunks.specs)] for op in delta_chunks.OPS},
}
DECOMPOSITIONS = {delta_rule_p: delta_launches.forward, delta_backward_p: delta_launches.backward}
