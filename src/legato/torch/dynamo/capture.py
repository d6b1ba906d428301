"""Having Dynamo trace recurrent modules and packed sequences, in legato's frames alone.

Dynamo refuses them before it calls a backend, and `torch.compile` gives a backend no earlier hook.
So the function that converts a frame is wrapped. It runs under Dynamo's lock, and what is changed
for one of legato's frames is put back before another is converted.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo import config, convert_frame, trace_rules
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserFunctionVariable

from legato.torch.dynamo.preserved_ops import keeping_recurrences_whole
from legato.torch.dynamo.recurrent_modules import SUBSTITUTES

_BY_CODE = {original.__code__: ours for original, ours in SUBSTITUTES.items()}
# Where Dynamo's and `torch.compile`'s wrappers keep the backend that they wrap.
_WRAPPED = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn")


def install() -> None:
    convert = convert_frame._compile
    signature = inspect.signature(convert)

    @functools.wraps(convert)
    def converting(*args: Any, **kwargs: Any) -> Any:
        backend = signature.bind(*args, **kwargs).arguments["compiler_fn"]
        with _tracing_recurrences() if _is_legato(backend) else contextlib.nullcontext():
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


@contextlib.contextmanager
def _tracing_recurrences() -> Iterator[None]:
    inline = InstructionTranslatorBase.inline_user_function_return

    def substituting(caller: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _BY_CODE.get(function.get_code())
        # A substitute may call what it stands for.
        if ours and caller.f_code is not ours.__code__:
            function = UserFunctionVariable(ours)
        return inline(caller, function, *args, **kwargs)

    rules = dict.fromkeys(SUBSTITUTES, UserFunctionVariable)
    with (
        config.patch(allow_rnn=True),
        keeping_recurrences_whole(),
        mock.patch.dict(trace_rules.get_torch_obj_rule_map(), rules),
        mock.patch.object(InstructionTranslatorBase, "inline_user_function_return", substituting),
    ):
        yield
