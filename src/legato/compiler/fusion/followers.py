"""The views and elementwise ops that follow a value, and so could be its epilogue."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.elements import role
from legato.ir.graph import Graph, Node, Value

# How many of them are looked at.
_MAX_FOLLOWERS = 64
# For a state with fewer elements, a launch of its own costs more than a second buffer.
_MIN_STATE = 1 << 14


def users_of(graph: Graph) -> Mapping[Value, list[Node]]:
    users = defaultdict[Value, list[Node]](list)
    for node in graph.nodes:
        for value in node.inputs:
            users[value].append(node)
    return users


def followers(
    value: Value, users: Mapping[Value, list[Node]], roles: Container[str] = ("view", "map")
) -> Iterator[Node]:
    """The nearest views and elementwise ops of `value`, and of those."""
    found = list(users[value])
    for node in found:
        if role(node) in roles:
            yield node
            if len(found) < _MAX_FOLLOWERS:
                found += [user for user in users[node.output] if user not in found]


def new_states(graph: Graph, donated: Container[int]) -> set[Value]:
    """The results that are elementwise functions of large `donated` inputs, as an optimizer's are.

    No epilogue may compute them, since only a kernel of their own can do so in place.
    """
    given = (value for n, value in enumerate(graph.inputs) if n in donated)
    states = [value for value in given if estimate(value.type.size) >= _MIN_STATE]
    users = users_of(graph) if states else {}
    return {x.output for state in states for x in followers(state, users)} & set(graph.outputs)
