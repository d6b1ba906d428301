"""The backend of `torch.compile`, which finds it by its entry point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

import legato as lg
from legato.torch.compiled import Compiled
from legato.torch.decompositions import decompositions, require_support
from legato.torch.interpreter import is_random
from legato.torch.peepholes import simplify_attention
from legato.torch.symbols import settle
from legato.torch.whole import keeping_whole


def backend(
    module: fx.GraphModule, examples: Sequence[Any], *, mode: Any = None, options: Any = None
) -> Any:
    """Every `mode` gives the same: a CUDA graph, with no kernel chosen by timing."""
    if options:
        raise lg.ArgumentError(f"the backend legato has no options, but was given {options}")
    compiler = aot_autograd(
        fw_compiler=_forward,
        bw_compiler=lambda module, examples: Compiled(module),
        partition_fn=_partition,
        decompositions=decompositions(),
    )
    # Saved tensors are never overwritten, so `retain_graph` need not be refused.
    with keeping_whole(), config.patch(donated_buffer=False):
        return compiler(module, examples)


def _forward(module: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
    require_support(module)
    settle(module)
    simplify_attention(module)
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return Compiled(module, set(metadata.static_input_indices) if metadata else ())


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    # The backward is compiled only when it is first run, which is late to hear of a missing op.
    require_support(joint)
    settle(joint)
    for node in filter(is_random, joint.graph.nodes):
        # A checkpointed region keeps its draws, since the backward has another seed.
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)
