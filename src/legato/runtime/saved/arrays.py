"""Saving and loading pytrees of arrays as safetensors files.

Each array is a tensor, named by its dotted path. A complex one is real, with a last axis of 2. The
metadata entry "legato" is the JSON `{"version": 1, "nest": PYTREE}`. `pytree_json.py` gives the
form of PYTREE, and here a leaf is one of:

    true, false or an integer
    {"float": TEXT}    {"complex": [TEXT, TEXT]}    as text, since JSON has no inf or nan
    {"array": NAME}    {"complex_array": NAME}

Every later release must read these files. A change that this one would misread needs a new version.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optree

from legato._util.errors import DTypeError, Error, FileError, ShapeError
from legato._util.files import as_path, replacing, reporting, require_file, too_new
from legato.ir import dtypes
from legato.ir.dtypes import DType, HostArray
from legato.ops.core import pytrees
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, to_host
from legato.runtime.devices import get_device
from legato.runtime.saved import pytree_json
from legato.runtime.signature import Spec

_VERSION = 1
_ENTRY = "legato"
_LENGTH_BYTES = 8
_STORED_DTYPES = {dtypes.short_name(dtype).upper(): dtype for dtype in dtypes.ALL}


def save_arrays(path: str | os.PathLike[str], nest: Any) -> None:
    """Write `nest` to a safetensors file, which is replaced only once the new one is whole.

    It holds arrays, Python numbers and None, in tuples, named tuples, lists, and dicts whose keys
    are strings or integers. A module is written as a dict of its children. Other tools see each
    array under its dotted path. Of equal paths the least nested keeps the name, and the others get
    `#2`, `#3` and so on.
    """
    from safetensors.numpy import save_file

    target = as_path("save_arrays", path)
    found: list[_Found] = []
    header = {
        "version": _VERSION,
        "nest": pytree_json.encode("save_arrays", nest, functools.partial(_encode, found)),
    }
    tensors = _name_tensors(found)
    with _reporting(f"cannot save {target}"), replacing(target) as draft:
        save_file(tensors, draft, {_ENTRY: json.dumps(header, separators=(",", ":"))})


def load_arrays(
    path: str | os.PathLike[str], *, like: Any = None, device: str | None = None
) -> Any:
    """The pytree that `save_arrays` wrote, or a dict of the tensors in another safetensors file.

    With `like`, a pytree of arrays or `lg.Spec`s, the file must have its structure, shapes and
    dtypes, and the result has its classes. Arrays go to `device`, or else where those of `like`
    are, or else to the default device. Nothing that the file names is imported or run.
    """
    from safetensors import safe_open

    source = as_path("load_arrays", path)
    device = None if device is None else get_device(device).name
    with _reporting(f"cannot load {source}"):
        require_file(source)
        # safetensors would call a file that it may not read missing.
        source.open("rb").close()
        with safe_open(source, "numpy") as file:
            stored = _contents(file)
            if like is not None:
                stored = _conform(stored, like, f"{source}: like")
            leaves, structure = pytrees.flatten(stored)
            read = _reader(file, source)
            return structure.unflatten([_read(read, leaf, device) for leaf in leaves])


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        with reporting(failure):
            yield
    except SafetensorError as error:
        damaged = "it is cut short, or not a safetensors file: " * ("deserializ" in str(error))
        raise FileError(f"{failure}: {damaged}{error}") from None


@dataclass(frozen=True)
class _Found:
    """An array to be saved, and its node, which is filled in once the tensor has a name."""

    keys: pytree_json.Keys
    host: HostArray
    node: dict[str, str]


def _encode(found: list[_Found], leaf: Any, keys: pytree_json.Keys) -> Any:
    place = pytree_json.place(keys)
    if isinstance(leaf, pytrees.Record):
        encode_leaf = functools.partial(_encode, found)
        return pytree_json.encode("save_arrays", leaf._children(), encode_leaf, keys)
    if type(leaf) in (bool, int):
        return leaf
    if type(leaf) is float:
        return {"float": repr(leaf)}
    if type(leaf) is complex:
        return {"complex": [repr(leaf.real), repr(leaf.imag)]}
    if not hasattr(leaf, "__array__"):
        raise DTypeError(f"save_arrays: {place} is a {type(leaf).__name__}, not an array or number")
    try:
        found.append(_Found(keys, to_host(leaf), {}))
    except Error as error:
        raise type(error)(f"save_arrays: {place}: {error.message}") from None
    return found[-1].node


def _name_tensors(found: Sequence[_Found]) -> dict[str, HostArray]:
    """Of arrays with one dotted path, the least nested keeps it, and the others get a number."""
    ranked = sorted(found, key=lambda x: (len(x.keys), any(type(k) is int for k in x.keys)))
    paths = [".".join(map(str, x.keys)) if x.keys else "array" for x in ranked]
    spoken_for = set(paths)
    tensors: dict[str, HostArray] = {}
    for item, name in zip(ranked, paths, strict=True):
        if name in tensors or name == "__metadata__":
            numbered = (f"{name}#{n}" for n in itertools.count(2))
            name = next(other for other in numbered if other not in spoken_for)
            spoken_for.add(name)
        # safetensors writes the memory as it lies, whatever the strides.
        host = np.asarray(item.host, order="C")
        if host.dtype.kind == "c":
            item.node["complex_array"] = name
            host = host.reshape(-1).view(dtypes.real_of(host.dtype)).reshape(*host.shape, 2)
        else:
            item.node["array"] = name
        tensors[name] = host
    return tensors


@dataclass(frozen=True)
class _Stored:
    """An array that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    device: str | None = None


def _reader(file: Any, path: Path) -> Callable[[_Stored], HostArray]:
    @functools.cache
    def layout() -> tuple[int, Any]:
        with path.open("rb") as raw:
            header = raw.read(int.from_bytes(raw.read(_LENGTH_BYTES), "little"))
            return raw.tell(), json.loads(header)

    def read(leaf: _Stored) -> HostArray:
        if leaf.dtype not in dtypes.FLOAT8:
            return np.asarray(file.get_tensor(leaf.name))
        # safetensors has checked these tensors too, but cannot give them to NumPy.
        start, header = layout()
        first, last = header[leaf.name]["data_offsets"]
        return np.fromfile(path, np.uint8, last - first, offset=start + first)

    return read


def _read(read: Callable[[_Stored], HostArray], leaf: Any, device: str | None) -> Any:
    if not isinstance(leaf, _Stored):
        return leaf
    host = read(leaf).reshape(-1).view(leaf.dtype).reshape(leaf.shape)
    return asarray(host, None, device or leaf.device)


def _contents(file: Any) -> Any:
    """The file's pytree, with a `_Stored` for each array."""
    text = (file.metadata() or {}).get(_ENTRY)
    try:
        header = None if text is None else json.loads(text)
    except ValueError:
        raise _damaged("it is not JSON") from None
    match header:
        case {"version": int(version)} if version > _VERSION:
            raise too_new(version, _VERSION)
        case {"version": 1, "nest": node}:
            return pytree_json.decode(node, functools.partial(_decode, _tensors(file)))
    if text is not None:
        raise _damaged("it lacks a version or a pytree")
    return _tensors(file)


def _tensors(file: Any) -> dict[str, _Stored]:
    tensors = {}
    for name in file.keys():  # noqa: SIM118
        view = file.get_slice(name)
        if view.get_dtype() not in _STORED_DTYPES:
            raise ValueError(f"the tensor {name!r} has the unsupported dtype {view.get_dtype()}")
        tensors[name] = _Stored(name, tuple(view.get_shape()), _STORED_DTYPES[view.get_dtype()])
    return tensors


def _damaged(problem: str) -> ValueError:
    return ValueError(f"its metadata is damaged: {problem}")


def _decode(tensors: dict[str, _Stored], node: Any) -> Any:
    match node:
        case int():
            return node
        case {"float": str(text)}:
            return float(text)
        case {"complex": [str(real), str(imag)]}:
            return complex(float(real), float(imag))
        case {"array": str(name)} | {"complex_array": str(name)} if name not in tensors:
            raise _damaged(f"it names the tensor {name!r}, which is not there")
        case {"array": str(name)}:
            return tensors[name]
        case {"complex_array": str(name)}:
            parts = tensors[name]
            if parts.shape[-1:] == (2,) and parts.dtype in (dtypes.float32, dtypes.float64):
                return _Stored(name, parts.shape[:-1], dtypes.complex_of(parts.dtype))
    raise _damaged(f"{json.dumps(node):.60} is not part of a pytree")


def _outline(tree: Any) -> str:
    """What must be the same at this level of a file and of `like`."""
    if isinstance(tree, dict):
        return "a dict"
    if optree.is_namedtuple_instance(tree):
        return f"a named tuple of ({', '.join(tree._fields)})"
    if isinstance(tree, list | tuple):
        return f"a {'list' if isinstance(tree, list) else 'tuple'} of {len(tree)}"
    if isinstance(tree, _Stored | Array | Spec | np.ndarray | np.generic):
        return f"an array of {tree.dtype.name}"
    return "None" if tree is None else f"a Python {type(tree).__name__}"


def _conform(stored: Any, like: Any, place: str) -> Any:
    """`stored` in the containers of `like`, and bound for its devices."""
    if isinstance(like, pytrees.Record):
        return like._with_children(_conform(stored, like._children(), place).values())
    if _outline(stored) != _outline(like):
        raise DTypeError(f"{place} is {_outline(like)}, but the file has {_outline(stored)}")
    if isinstance(like, dict):
        for key in like.keys() ^ stored.keys():
            has, lacks = ("has", "lacks") if key in like else ("lacks", "has")
            raise DTypeError(f"{place} {has} the key {key!r}, which the file {lacks}")
        rebuilt = copy.copy(like)
        rebuilt.update({k: _conform(stored[k], x, f"{place}[{k!r}]") for k, x in like.items()})
        return rebuilt
    if isinstance(like, list | tuple):
        items = [_conform(stored[n], x, f"{place}[{n}]") for n, x in enumerate(like)]
        return getattr(like, "_make", type(stored))(items)
    if not isinstance(stored, _Stored):
        return stored
    sizes = zip(like.shape, stored.shape, strict=False)
    if len(like.shape) != len(stored.shape) or any(type(a) is int and a != b for a, b in sizes):
        raise ShapeError(
            f"{place} has shape {list(like.shape)}, but the file has {list(stored.shape)}"
        )
    # An array that was donated still serves for its shape and dtype.
    held = isinstance(like, Array) and like._storage is not None
    return _Stored(stored.name, stored.shape, stored.dtype, like.device if held else None)
