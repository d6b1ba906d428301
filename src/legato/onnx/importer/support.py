"""Finding, before anything is traced, all that a model has and legato cannot run."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx

import legato as lg
from legato.onnx import ops  # noqa: F401
from legato.onnx.importer.graphs import DType, Graph, Host, Node, as_dtype
from legato.onnx.importer.registry import OPS

_NAMES_SHOWN = 8
# ONNX Runtime defines these in ONNX's own domain, and its optimisers write them into any opset.
_IN_ANY_OPSET = {"LayerNormalization", "MemcpyFromHost", "MemcpyToHost"}
_IN_ANY_OPSET |= {"SimplifiedLayerNormalization"}
# The attributes that name the dtype of a result.
_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype", "to")
# The words that attributes may be, where an op would take any other for one of them.
_WORDS = {
    "auto_pad": ("", "NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"),
    "padding_mode": ("border", "reflection", "zeros"),
}
_MODES = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), ("CRD", "DCR")),
    **dict.fromkeys(("Resize", "Upsample"), ("cubic", "linear", "nearest")),
    "GridSample": ("bicubic", "bilinear", "cubic", "linear", "nearest"),
    "RoiAlign": ("avg", "max"),
    "TensorScatter": ("circular", "linear"),
}


def require(graph: Graph, name: str) -> None:
    found = defaultdict(list)
    for node in graph.all_nodes():
        if problem := _problem(node):
            found[problem].append(node.name)
    problems = [f"{problem} (at {_listed(nodes)})" for problem, nodes in found.items()]
    for port in graph.inputs:
        if port.dtype is None or not _is_supported(port.dtype):
            problems.append(f"the input {port.name!r}, which is no tensor of a supported dtype")
    if problems:
        raise lg.CompileError(f"{name} has what legato cannot run: {'; '.join(problems)}")


def _problem(node: Node) -> str:
    if node.body:
        return ""
    is_defined = node.version or node.op.startswith("com.microsoft.") or node.op in _IN_ANY_OPSET
    if not is_defined or not (node.op in OPS or (node.call and node.op != "SequenceMap")):
        return node.op
    for name, words in (*_WORDS.items(), ("mode", _MODES.get(node.op, ()))):
        if words and (word := node.attributes.get(name, words[0])) not in words:
            return f"{node.op} with the {name} {word!r:.40}"
    codes = (node.attributes.get(name) for name in _TYPE_ATTRIBUTES)
    for code in (x for x in codes if isinstance(x, int) and x):
        known = code in onnx.helper.get_all_tensor_dtypes()
        if not (known and _is_supported(as_dtype(code))):
            return f"{node.op} to {onnx.TensorProto.DataType.Name(code).lower() if known else code}"
    return ""


def _is_supported(dtype: DType) -> bool:
    """Not float8, to which ONNX's casts saturate and legato's do not."""
    try:
        return bool(lg.result_type(dtype) == dtype) and not str(dtype).startswith("float8")
    except lg.DTypeError:
        return False


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)


def constants_in(graph: Graph) -> Iterator[Host]:
    yield from graph.constants.values()
    for node in graph.all_nodes():
        yield from (x for x in node.attributes.values() if isinstance(x, np.ndarray))
        for inner in node.subgraphs:
            yield from inner.constants.values()
