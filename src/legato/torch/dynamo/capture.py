"""Having Dynamo trace recurrent modules and packed sequences, in legato's frames alone.

Dynamo refuses them before it calls a backend, and `torch.compile` gives a backend no earlier hook.
So the function that converts a frame is wrapped. It runs under Dynamo's lock, and what is changed
for one of legato's frames is put back before another is converted.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

from torch._dynamo import config, convert_frame, trace_rules
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserFunctionVariable
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from legato.torch.dynamo.preserved_ops import keeping_recurrences_whole
from legato.torch.dynamo.recurrent_modules import METHODS, PACKING

# Where Dynamo's and `torch.compile`'s wrappers keep the backend that they wrap.
_WRAPPED = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn")


def install() -> None:
    convert = convert_frame._compile
    signature = inspect.signature(convert)

    @functools.wraps(convert)
    def converting(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not _is_legato(given["compiler_fn"]):
            return convert(*args, **kwargs)
        with _tracing_recurrences(METHODS | PACKING) as used:
            try:
                return convert(*args, **kwargs)
            except Exception as error:
                if (
                    given["one_graph"]
                    or used.isdisjoint(PACKING.values())
                    or not _needs_data(error)
                ):
                    raise
        # Some of PyTorch's gradients cannot be traced for a size that depends on data. With graph
        # breaks at the packing, as other backends have, the sizes are ordinary ones.
        with _tracing_recurrences(METHODS):
            return convert(*args, **kwargs)

    convert_frame._compile = converting


def _is_legato(backend: Any) -> bool:
    if isinstance(backend, functools.partial):
        return _is_legato(backend.func)
    if inspect.ismethod(backend):  # That of DistributedDataParallel's graph splitter.
        backend = backend.__self__
    for name in _WRAPPED:
        if hasattr(backend, name):
            return _is_legato(getattr(backend, name))
    return getattr(backend, "__module__", None) == "legato.torch.backend"


def _needs_data(error: BaseException | None) -> bool:
    if error is None:
        return False
    return isinstance(error, GuardOnDataDependentSymNode) or _needs_data(error.__context__)


@contextlib.contextmanager
def _not_skipping(functions: Iterable[Any]) -> Iterator[None]:
    """Only these rules are put back, since a module that is imported meanwhile may add others."""
    rules = trace_rules.get_torch_obj_rule_map()
    before = {function: rules.pop(function) for function in functions if function in rules}
    try:
        yield
    finally:
        rules.update(before)


@contextlib.contextmanager
def _tracing_recurrences(substitutes: Mapping[Any, Any]) -> Iterator[set[Any]]:
    """Gives the substitutes that have been traced so far."""
    by_code = {original.__code__: ours for original, ours in substitutes.items()}
    used: set[Any] = set()
    inline = InstructionTranslatorBase.inline_user_function_return

    def substituting(caller: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        ours = by_code.get(function.get_code())
        # A substitute may call what it stands for.
        if ours and caller.f_code is not ours.__code__:
            used.add(ours)
            function = UserFunctionVariable(ours)
        return inline(caller, function, *args, **kwargs)

    with (
        config.patch(allow_rnn=True),
        keeping_recurrences_whole(),
        _not_skipping(substitutes),
        mock.patch.object(InstructionTranslatorBase, "inline_user_function_return", substituting),
    ):
        yield used
