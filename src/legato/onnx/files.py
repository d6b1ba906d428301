"""Reading an ONNX file, with the tensors that it keeps in other files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import onnx

import legato as lg

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the ONNX model"


def read(source: Source) -> onnx.ModelProto:
    """The model, with all its tensors inside it."""
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise lg.DTypeError(
            f"an ONNX model is a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        model = source if isinstance(source, onnx.ModelProto) else _parse(path or source)
        if not (model.HasField("graph") and model.opset_import):
            raise ValueError("it is cut short, or not an ONNX model")
        bodies = (node for function in model.functions for node in function.node)
        for tensor in (*_tensors(model.graph), *_tensors_of_nodes(bodies)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _fill(tensor, path)
    except FileNotFoundError:
        raise lg.MissingFileError(f"cannot load {path}: no such file") from None
    except (OSError, ValueError) as error:
        problem = (getattr(error, "strerror", None) or "").lower() or error
        raise lg.FileError(f"cannot load {name_of(source)}: {problem}") from None
    return model


def _parse(source: object) -> onnx.ModelProto:
    data = source.read_bytes() if isinstance(source, Path) else source
    assert isinstance(data, bytes)
    try:
        return onnx.load_model_from_string(data)
    except Exception:  # Each build of protobuf has its own classes.
        raise ValueError("it is cut short, or not an ONNX model") from None


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _tensors_of_nodes(graph.node)


def _tensors_of_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _fill(tensor: onnx.TensorProto, model: Path | None) -> None:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    what = f"the data of the tensor {tensor.name!r}, in {location!r},"
    if model is None:
        raise ValueError(f"{what} can be found only if the model is given by its path")
    # A download cache links the model and its data into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    path = (model.parent / location).resolve()
    plain = not os.path.isabs(location) and ".." not in Path(os.path.normpath(location)).parts
    if not (plain and any(map(path.is_relative_to, folders))):
        raise ValueError(f"{what} is outside the model's folder")
    if not path.is_file():
        raise ValueError(f"{what} is missing")
    size, start = path.stat().st_size, int(fields.get("offset", 0))
    length = int(fields.get("length", size - start))
    if not 0 <= start <= start + length <= size:
        raise ValueError(f"{what} is cut short")
    with path.open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
