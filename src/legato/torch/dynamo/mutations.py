"""The arguments that a graph mutates. AOTAutograd gives their new values as its first results."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._higher_order_ops import auto_functionalize
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from legato import extend
from legato.torch.lowering.sizes import expression
from legato.torch.ops.shapes import root_of

aten = torch.ops.aten
_PARTIAL = aten.index_put, aten.scatter, aten.select_scatter, aten.slice_scatter


def is_partial(value: fx.Node) -> bool:
    return getattr(root_of(value).target, "overloadpacket", None) in _PARTIAL


class Donation:
    """Finds the arguments that a program can update where they lie, by compiling it.

    A call that fails at a bad index has run on. So where it can fail, only an update of a part is
    in place, such as a cache's rows, and `extend.unless_failed` holds that back.
    """

    def __init__(self, updates: Mapping[int, tuple[int, fx.Node]]) -> None:
        """`updates` has, by the number of a program's argument, that of its result and its node."""
        self._results = {argument: result for argument, (result, _) in updates.items()}
        self._partial = {argument for argument, (_, x) in updates.items() if is_partial(x)}
        #: What to donate in the next attempt.
        self.arguments = set(self._partial or updates)
        self._attempts = 0

    def accepts(self, foreign: extend.Foreign) -> bool:
        """Whether each of `arguments` ends with its own new value. If not, they become fewer."""
        kept = {n for n in self.arguments if foreign.in_place.get(self._results[n]) == n}
        kept = kept & self._partial if foreign.checks else kept
        if kept == self.arguments:
            return True
        self.arguments, self._attempts = set() if self._attempts else kept, self._attempts + 1
        return False


def exact_views() -> AbstractContextManager[Any]:
    """PyTorch misplaces a slice that a custom op mutates, unless its base starts its storage."""
    original = auto_functionalize.try_use_slice

    def as_slice(base: torch.Tensor, view: torch.Tensor) -> Any:
        return original(base, view) if expression(base.storage_offset()) == 0 else None

    return mock.patch.object(auto_functionalize, "try_use_slice", as_slice)


def unless_aliased(
    compiled: Callable[..., Any],
    otherwise: Callable[..., Any],
    examples: Sequence[Any],
    mutated: Collection[int],
) -> Callable[..., Any]:
    """`compiled`, but for a call in which one of `mutated` overlaps another argument.

    The graph reads the other's old value, and AOTAutograd guards only overlaps that it has seen.
    """
    places = [n for n, x in enumerate(examples) if _has_storage(x)]
    if not (mutated and len(places) > 1):
        return compiled
    tensors_of = operator.itemgetter(*places)

    def call(*arguments: Any) -> Any:
        storages = list(map(torch._C._storage_id, tensors_of(arguments)))
        if len(set(storages)) < len(storages):
            groups = defaultdict[int, list[int]](list)
            for place, storage in zip(places, storages, strict=True):
                groups[storage].append(place)
            for group in groups.values():
                if len(group) > 1 and any(n in mutated for n in group):
                    found = compute_overlapping_tensors([arguments[n] for n in group], False)
                    if any(group[n] in mutated for n in found):
                        return otherwise(*arguments)
        return compiled(*arguments)

    return call


def _has_storage(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and not is_traceable_wrapper_subclass(x)
    return is_plain and torch._C._has_storage(x)


def write_back(arguments: Iterable[torch.Tensor], results: Sequence[Any]) -> None:
    """What AOTAutograd's wrapper does one by one, with one launch for all."""
    targets, sources, updated = [], [], []
    for argument, result in zip(arguments, results, strict=False):
        if argument is result:
            updated.append(argument)
        else:
            targets.append(argument)
            sources.append(result)
    torch.autograd.graph.increment_version(updated)
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
