"""The backend of `torch.compile`, which finds it by its entry point."""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointPolicy

import legato as lg
from legato.torch.dynamo import fallback
from legato.torch.dynamo.callers import caller, naming_caller
from legato.torch.dynamo.compiled import Compiled
from legato.torch.dynamo.mutations import exact_views, unless_aliased
from legato.torch.dynamo.preserved_ops import keeping_whole
from legato.torch.dynamo.python_numbers import guard_arithmetic
from legato.torch.dynamo.saved_tensors import choose_saved_forms, merge_equal_casts
from legato.torch.dynamo.split import WithFallback
from legato.torch.dynamo.symbols import settle
from legato.torch.lowering.decompositions import decompositions, integer_unique
from legato.torch.lowering.interpreter import all_nodes, describe, is_random

# The kinds of result that share no memory with an argument or another result.
_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias)


@naming_caller
def backend(
    module: fx.GraphModule, examples: Sequence[Any], *, mode: Any = None, options: Any = None
) -> Any:
    """Every `mode` gives the same: a CUDA graph, with no kernel chosen by timing.

    What legato lacks runs in PyTorch, between programs: an op, a dtype or layout, some arguments of
    an op, or a branch or loop that holds one of those. A `RuntimeWarning` names each new set of
    such ops. They get the strides that they were traced with. Collectives, custom ops and random
    ops keep their order, and a checkpoint saves the results of the last two.
    `options={"fallback": False}` raises instead.

    An int that is an option, such as `ignore_index` or a stride, compiles again for each value.
    Arithmetic on Python numbers is Python's: a call that divides by 0, or whose integers outgrow 64
    bits, is traced again, and raises or computes them as constants. An argument itself must fit 64
    bits, and a float that overflows is infinite.

    A weight that moves makes the program compile once more, and is an argument from then on. A
    tensor with gaps, or on a GPU not aligned to 256 bytes, is copied first. A graph uses one GPU,
    and its CPU tensors are moved there and back. Under `lg.default_device("reference")`, a graph of
    the CPU runs on the NumPy interpreter.

    With no gradient to compute, a mutated argument is updated where it lies. If the graph checks
    data, that is only so for one that changes in part, such as a KV cache. After an error, an
    argument has no change that eager would not have made before it. A call in which one overlaps
    another argument, as it did not at first, runs in PyTorch with a warning.

    Activations of fixed sizes are saved for the backward in one tensor of bytes, unless
    `saved_tensors_hooks` are set when the graph compiles.

    Data that eager refuses on the CPU is refused on any device: a bad index, an integer divisor of
    0, bad probabilities or classes, a false `torch._check`. The call waits for the GPU to get as
    far as its last check. What no result uses may go unchecked.

    The TF32 settings are read at each forward and backward. Training refuses random ops inside
    `torch.cond`.
    """
    may_fall_back = _may_fall_back(options or {})
    guard_arithmetic(module)
    plain: list[WithFallback] = []
    written: set[int] = set()

    def forward(graph: fx.GraphModule, inputs: Sequence[Any], is_training: bool = True) -> Any:
        settle(graph)
        # Otherwise AOTAutograd has merged arguments that alias, and guards that they do.
        if (found := _metadata()) and len(inputs) - len(found.tokens) == len(examples):
            written.update(found.mutated_inp_runtime_indices)
        weights = set(getattr(_metadata(), "static_input_indices", ()))
        mutated = () if is_training else _mutated()
        return _compile(graph, may_fall_back, is_training, weights, mutated)

    def inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _check_support(graph, may_fall_back)
        compiled = forward(graph, inputs, is_training=False)
        if len(inputs) == len(examples) and _needs_no_wrapper(examples):
            plain.append(compiled)
        return compiled

    compiler = aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=lambda graph, inputs: naming_caller(_compile(graph, may_fall_back)),
        partition_fn=functools.partial(_partition, may_fall_back),
        decompositions=decompositions(),
    )
    # Saved tensors are never overwritten, so `retain_graph` need not be refused. PyTorch's merging
    # of equal nodes would make two calls of `randn_like` one, and legato has its own.
    settings = config.patch(donated_buffer=False, cse=False)
    with keeping_whole(), exact_views(), integer_unique(), settings:
        wrapped = compiler(module, examples)
    compiled = plain[0].unboxed if plain else wrapped
    aliased = functools.partial(_call_aliased, module, may_fall_back)
    return naming_caller(unless_aliased(compiled, aliased, examples, written))


def _call_aliased(module: fx.GraphModule, may_fall_back: bool, *arguments: Any) -> Any:
    problem = "a mutated argument overlaps another, which it did not when the graph compiled"
    if not may_fall_back:
        raise lg.ArgumentError(problem)
    warnings.warn(f"{problem}, so the call runs in PyTorch", RuntimeWarning, stacklevel=caller()[0])
    return module(*arguments)


def _may_fall_back(options: dict[str, Any]) -> bool:
    for name in options.keys() - {"fallback"}:
        raise lg.ArgumentError(f"the backend legato has no option {name!r}, only 'fallback'")
    if not isinstance(allowed := options.get("fallback", True), bool):
        raise lg.ArgumentError(f"the option 'fallback' is True or False, not {allowed!r}")
    return allowed


def _metadata() -> Any:
    """What AOTAutograd has found out about the graph that it is handing over."""
    return getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)


def _mutated() -> list[int]:
    """The places of the arguments whose new values are the first results, if only values change."""
    found = _metadata()
    if not found or found.tokens:
        return []
    places = list(found.mutated_inp_runtime_indices)
    infos = (found.input_info[n] for n in places)
    others = (
        x.mutates_metadata or x.mutates_storage_metadata or x.mutations_hidden_from_autograd
        for x in infos
    )
    return [] if any(others) else places


def _needs_no_wrapper(examples: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrapper would only pass calls on, which takes it 50 µs each."""
    found = _metadata()
    return bool(
        found
        and not (found.tokens or found.dynamic_outputs)
        and _mutated() == list(found.mutated_inp_runtime_indices)
        and found.grad_enabled_mutation is None
        # DDP divides a graph by its buckets, and calls each part on fake tensors.
        and not torch._guards.TracingContext.get().fakify_first_call
        and all(x.output_type in _FRESH for x in found.output_info)
        and not any(map(is_traceable_wrapper_subclass, examples))
    )


def _check_support(module: fx.GraphModule, may_fall_back: bool) -> list[fx.Node]:
    nodes = fallback.unsupported(module)
    (fallback.report if may_fall_back else fallback.refuse)(nodes)
    return nodes


def _compile(
    module: fx.GraphModule,
    may_fall_back: bool,
    is_training: bool = True,
    weights: Collection[int] = (),
    mutated: Sequence[int] = (),
) -> WithFallback:
    def whole(graph: fx.GraphModule, weights: Collection[int], mutated: Sequence[int]) -> Compiled:
        return Compiled(graph, weights, is_training, mutated)

    return WithFallback(module, whole, weights, mutated, is_strict=not may_fall_back)


def _partition(may_fall_back: bool, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    # The backward is compiled only when it is first run, which is late to hear of a missing op.
    in_pytorch = _check_support(joint, may_fall_back)
    settle(joint)
    merge_equal_casts(joint)
    draws = [*filter(is_random, all_nodes(joint)), *filter(fallback.is_custom, in_pytorch)]
    for node in draws:
        # A checkpointed region keeps its draws, since the backward has another seed.
        _save_results(node)
    # At a budget of exactly 0, PyTorch saves nothing that it is told to.
    budget = config.activation_memory_budget or (sys.float_info.epsilon if draws else 0.0)
    with config.patch(activation_memory_budget=budget):
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    if not in_pytorch:  # PyTorch's ops need the saved tensors as they were traced.
        choose_saved_forms(forward, backward, kwargs["num_fwd_outputs"])
    first, second = (
        {x.name for x in side.graph.nodes if is_random(x) or fallback.is_custom(x)}
        for side in (forward, backward)
    )
    for node in (x for x in draws if x.graph is not joint.graph or x.name in first & second):
        raise lg.CompileError(
            f"the backward would draw the random numbers of {describe(node)} again; "
            "that is so inside torch.cond, and in a region whose memory budget is 0"
        )
    return forward, backward


def _save_results(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for item in node.users:
        if item.target is operator.getitem:
            _save_results(item)
