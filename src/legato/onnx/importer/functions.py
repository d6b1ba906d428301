"""The ops that ONNX itself defines in terms of others."""

from collections.abc import Sequence

import onnx
from onnx import helper

from legato.onnx.importer.graphs import Graph, Node, Reader
from legato.onnx.importer.values import Value


def expand(node: Node, operands: Sequence[Value | None]) -> Graph:
    """The definition of `node`, which may depend on its operands' types."""
    assert node.call is not None
    text, opsets = node.call
    call = onnx.NodeProto.FromString(text)
    domain = node.op.rpartition(".")[0]
    schema = onnx.defs.get_schema(call.op_type, opsets[domain], domain)
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.type:
            call.attribute.append(attribute.default_value)
            call.attribute[-1].name = name
    typed = schema.has_context_dependent_function  # type: ignore[attr-defined]
    versions = getattr(schema, f"{'context_dependent_' * typed}function_opset_versions")
    version = max((v for v in versions if v <= opsets[domain]), default=min(versions))
    if typed:
        types = [_type(x).SerializeToString() for x in operands]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    if not body:
        raise ValueError("ONNX has no definition for these attributes and operands")
    return Reader(opsets).function(onnx.FunctionProto.FromString(body), call, node.name)


def _type(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
