"""A graph as text."""

from collections.abc import Iterable, Iterator

from legato.ir.graph import Graph, Value


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, "graph", {}))


def _lines(graph: Graph, title: str, names: dict[Value, str]) -> Iterator[str]:
    def define(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(v, f'%{len(names)}')}: {v.type}" for v in values)

    yield f"{title}({define(graph.inputs)}):"
    for guard in graph.guards:
        yield f"  require {guard.slack} {'==' if guard.exact else '>='} 0"
    for node in graph.nodes:
        subgraphs = node.subgraphs
        arguments = [names[value] for value in node.inputs]
        arguments += [f"{k}={value}" for k, value in node.params.items() if k not in subgraphs]
        comment = f"  # {node.source}" if node.source else ""
        yield f"  {define(node.outputs)} = {node.op.name}({', '.join(arguments)}){comment}"
        for name, subgraph in subgraphs.items():
            yield from (f"    {line}" for line in _lines(subgraph, name, names))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}"
