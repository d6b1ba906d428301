"""Reading `.pt2` files, and taking an exported program down to the ops that legato has."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch._guards import detect_fake_mode
from torch.utils import _pytree as pytree

import legato as lg
from legato.torch.dynamo.preserved_ops import recurrences_by_shape
from legato.torch.lowering.decompositions import decompositions, integer_unique, require_support
from legato.torch.lowering.interpreter import example_of
from legato.torch.lowering.registry import lowering_of
from legato.torch.lowering.validation import with_checks

Source: TypeAlias = "torch.export.ExportedProgram | str | os.PathLike[str]"


def read(source: Source) -> Any:
    """The exported program, free of side effects and with a lowering for each op."""
    if isinstance(source, str | os.PathLike):
        source = _load(os.fspath(source))
    if not isinstance(source, torch.export.ExportedProgram):
        raise lg.DTypeError(
            f"expected what torch.export.export gives or a .pt2 file, not {type(source).__name__}"
        )
    table = torch.export.default_decompositions().materialize()
    table = with_checks(table) | decompositions()
    with recurrences_by_shape(), integer_unique(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code.
        try:
            plain = source.run_decompositions(
                {k: f for k, f in table.items() if not lowering_of(k)}
            )
        except (AssertionError, RuntimeError) as error:
            raise lg.CompileError(f"PyTorch cannot trace the program: {_reason(error)}") from error
    plain._guards_code = source._guards_code
    require_support(plain.graph_module)
    return plain


def _load(path: str) -> Any:
    try:
        with open(path, "rb") as file, _quiet():
            with zipfile.ZipFile(file) as archive:
                models = [x for x in archive.namelist() if "/models/" in x and x.endswith(".json")]
                for name in models:
                    _stand_in_for_classes(json.loads(archive.read(name)))
            file.seek(0)
            program = torch.export.load(file)
    except FileNotFoundError:
        raise lg.MissingFileError(f"{path}: no such file") from None
    except OSError as error:
        raise lg.FileError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except MemoryError:
        raise
    except Exception as error:  # PyTorch lets every kind through.
        message = f"{path} cannot be read as an exported program: {_reason(error)}"
        raise lg.FileError(message) from error
    _forget_derived_ranges(program)
    return program


def _reason(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def _forget_derived_ranges(program: Any) -> None:
    """Loading files sizes such as `2 * n` among the symbols, on which tracing then fails."""
    mode = detect_fake_mode([example_of(node) for node in program.graph.nodes])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback before it raises, and warns of its own buffers."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _stand_in_for_classes(model: Any) -> None:
    """A file names the classes of its results, as transformers' outputs, which may not be here."""
    trees = [
        json.loads(call["signature"][side])[1]
        for call in model["graph_module"]["module_call_graph"]
        if call.get("signature")
        for side in ("in_spec", "out_spec")
    ]
    for tree in trees:
        trees += tree["children_spec"]
        if tree["type"] and tree["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_record(tree["type"])


def _register_record(name: str) -> None:
    record = type(name.rpartition(".")[2], (dict,), {})
    pytree.register_pytree_node(
        record,
        lambda x: (list(x.values()), x.context),
        lambda values, context: _filled(record, values, context),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda x: ([(pytree.MappingKey(k), x[k]) for k in x], x.context),
    )


def _filled(record: Any, values: Any, context: Any) -> Any:
    values = list(values)
    filled = record(
        zip(field_names(context, len(values)) or range(len(values)), values, strict=True)
    )
    filled.context = context
    return filled


def field_names(context: Any, count: int) -> list[Any] | None:
    """The keys of a dict or the fields of a class, from the context of its node in a pytree."""
    if isinstance(context, type):
        context = list(getattr(context, "_fields", ()))
    elif isinstance(context, list) and len(context) == 2 and isinstance(context[0], list):
        context = context[0]  # A dataclass lists its fields, and then those that are None.
    return context if isinstance(context, list) and len(context) == count else None
