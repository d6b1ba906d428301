"""What the commands that take a program share: naming its arrays, and reading them from files."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import legato as lg

Model = Annotated[Path, typer.Argument(help="A saved program.", readable=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=FILE.npy", help="An input, or NAME=NUMBER."),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N", help="A dynamic size.", show_default="1024"),
]
Kernels = Annotated[bool, typer.Option(help="Whether to trust the machine code in the file.")]


def named(nest: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of `nest`, each with its dotted path."""
    if isinstance(nest, dict | list | tuple):
        keys = nest if isinstance(nest, dict) else getattr(nest, "_fields", range(len(nest)))
        for key, item in zip(keys, nest.values() if isinstance(nest, dict) else nest, strict=True):
            yield from named(item, f"{name}.{key}" if name else str(key))
    elif nest is not None:
        yield name, nest


def assignments(option: str, items: Sequence[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for item in items or ():
        name, _, value = item.partition("=")
        if not (name and value):
            raise lg.ArgumentError(f"{option} takes NAME=VALUE, not {item!r}")
        if name in values:
            raise lg.ArgumentError(f"{option} {name} is given twice")
        values[name] = value
    return values


def sizes_of(items: Sequence[str] | None) -> dict[str, int]:
    texts = assignments("--size", items)
    for name, text in texts.items():
        if not text.isdecimal():
            raise lg.ArgumentError(f"--size {name} must be a whole number, not {text!r}")
    return {name: int(text) for name, text in texts.items()}


def arguments_of(
    program: lg.Program,
    items: Sequence[str] | None,
    make: Callable[[lg.Spec], Any] | None = None,
) -> inspect.BoundArguments:
    """The arguments that `--input` gives. `make` stands in for those that it does not."""
    texts, inputs = assignments("--input", items), program.inputs
    specs = list(named(inputs))
    listing = ", ".join(f"{name} ({spec.dtype}{list(spec.shape)})" for name, spec in specs)
    for name in sorted(texts.keys() - dict(specs).keys()):
        raise lg.ArgumentError(f"the program has no input {name!r}; it takes {listing or 'none'}")
    if len(dict(specs)) < len(specs):
        raise lg.ArgumentError(f"two inputs have the same name: the program takes {listing}")
    values = {}
    for name, spec in specs:
        if name in texts:
            values[id(spec)] = _read(texts[name], spec)
        elif make:
            values[id(spec)] = make(spec)
        else:
            raise lg.ArgumentError(
                f"--input {name}=FILE.npy is missing; the program takes {listing}"
            )
    bound = inspect.signature(program).bind_partial()
    bound.arguments.update(lg.tree.map(lambda spec: values[id(spec)], inputs))
    return bound


def _read(text: str, spec: lg.Spec) -> Any:
    if not spec.shape and not Path(text).exists():
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        for number in (int, float, complex):
            with contextlib.suppress(ValueError):
                return number(text)
    try:
        with open(text, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        raise lg.MissingFileError(f"{text}: no such file") from None
    except OSError as error:
        raise lg.FileError(f"{text}: {(error.strerror or str(error)).lower()}") from None
    except Exception as error:  # NumPy lets its parser's errors through.
        raise lg.FileError(f"{text} cannot be read as a .npy file: {error}") from None
    # The format has no bfloat16.
    widened = spec.dtype == lg.bfloat16 and array.dtype == lg.float32
    return array.astype(spec.dtype) if widened else array
