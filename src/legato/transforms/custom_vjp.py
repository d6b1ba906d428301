"""`custom_vjp`: a function with a reverse mode of the user's own."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from legato._util.errors import ArgumentError, DTypeError, TraceError
from legato.ir import dtypes
from legato.ir.builder import Builder, current_builder
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core import conversion, pytrees
from legato.ops.core.apply import apply_many, constant_p, to_value, traced
from legato.ops.core.arguments import as_axes, require_function, require_shape
from legato.ops.core.array import Array
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.core.markers import call_rules
from legato.ops.core.rules import NOT_LINEAR, not_linear
from legato.ops.core.tracing import inline, share_captures, split, subgraph, tracing, types_of
from legato.ops.importer_api import checked
from legato.transforms import batching, jvp
from legato.transforms.batching import Batched, batch, batched_graph
from legato.transforms.jvp import Pairs, Tangent, converted, linear_map, or_zeros, present
from legato.transforms.transpose import pull

# The functions whose rules are being traced. A forward rule usually calls its own function.
_tracing_rules: ContextVar[tuple[object, ...]] = ContextVar("legato_custom_vjp", default=())


class Rules(NamedTuple):
    #: From the operands to the results, and then the residuals.
    forward: Graph
    #: From the residuals, the results' cotangents and the captured operands, to the arguments'.
    backward: Graph


class CustomVjp:
    """What `custom_vjp` returns. Call it as the function, after `defvjp`."""

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int]) -> None:
        require_function("custom_vjp", fun)
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = getattr(fun, "__name__", "custom_vjp")
        self._nondiff_argnums = nondiff_argnums
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(result, residuals)`, and `bwd(*nondiff_args, residuals, cotangent)`
        a tuple with the cotangent of each other argument. None stands for zeros.
        """
        require_function("defvjp", fwd)
        require_function("defvjp", bwd)
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise ArgumentError(f"{self._name} has no rules yet; give them with .defvjp(fwd, bwd)")
        if not tracing():
            return self._fun(*args, **kwargs)
        try:
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise DTypeError(f"{self._name}: custom_vjp takes no keyword-only arguments")
        return _Call(self, bound.args).emit()


class _Call:
    """Traces the function and its rules for one call."""

    def __init__(self, owner: CustomVjp, args: Sequence[Any]) -> None:
        self.owner, self.args, self.name = owner, args, owner._name
        self.identity = getattr(owner._fun, "__code__", owner._fun)
        self.fixed = sorted(as_axes("custom_vjp", owner._nondiff_argnums, len(args)))
        self.free = [n for n in range(len(args)) if n not in self.fixed]
        self.leaves, self.structure = pytrees.flatten(tuple(args[n] for n in self.free))
        # A Python number that is not traced has no tangent, and stays what it is.
        self.is_array = [isinstance(x, Array) or not conversion.number_kind(x) for x in self.leaves]
        self.arrays = [
            conversion.unwrapped(x) if isinstance(x, Array) else conversion.asarray(x)
            for x in itertools.compress(self.leaves, self.is_array)
        ]

    def call(self, function: Callable[..., Any], builder: Builder) -> Any:
        pairs = zip(self.leaves, self.is_array, strict=True)
        inputs = iter(_inputs(builder, types_of(self.arrays)))
        free = self.structure.unflatten(
            [conversion.rewrapped(x, next(inputs)) if flag else x for x, flag in pairs]
        )
        values = dict(enumerate(self.args)) | dict(zip(self.free, free, strict=True))
        return function(*values.values())

    def emit(self) -> Any:
        body = Builder(current_builder.get())
        with body.active():
            results, self.results = pytrees.flatten(self.call(self.owner._fun, body))
            outputs = _values(results, body)
        self.types = types_of(outputs)
        rules: Callable[[], Rules]
        if self.identity in _tracing_rules.get():
            # Only a higher derivative needs them here, and tracing them now would never end.
            (graph,), closure = share_captures([body], [outputs])
            rules = functools.cache(lambda: self.late_rules(body, graph.inputs[len(self.arrays) :]))
        else:
            builders, returned = self.trace_rules(current_builder.get())
            (graph, *graphs), closure = share_captures([body, *builders], [outputs, *returned])
            rules = functools.partial(Rules, *graphs)
        params = {"body": graph, "rules": rules, "arguments": len(self.arrays)}
        return self.results.unflatten(apply_many(custom_vjp_p, [*self.arrays, *closure], params))

    def late_rules(self, body: Builder, closure: Sequence[Value]) -> Rules:
        """The rules of a node that exists already, and so can take no operands beyond `closure`."""
        builders, returned = self.trace_rules(body)
        if any(value not in closure for builder in builders for value in builder.captures):
            raise TraceError(
                f"{self.name}: a higher derivative needs fwd and bwd to close over no traced array "
                "that the function does not; pass it as an argument"
            )
        return Rules(
            *(
                builder.finish(outputs, closure)
                for builder, outputs in zip(builders, returned, strict=True)
            )
        )

    def trace_rules(self, parent: Builder | None) -> tuple[list[Builder], list[list[Value]]]:
        assert self.owner._rules is not None
        (fwd, bwd), forward, backward = self.owner._rules, Builder(parent), Builder(parent)
        token = _tracing_rules.set((*_tracing_rules.get(), self.identity))
        try:
            with forward.active():
                pair = self.call(fwd, forward)
                if not (isinstance(pair, tuple | list) and len(pair) == 2):
                    raise DTypeError(f"{self.name}: fwd must return a pair, (result, residuals)")
                results = pytrees.flatten_as(f"{self.name}'s fwd", pair[0], self.results)
                residuals = pytrees.Holes()
                saved = residuals.take(pair[1])
                first = _values([*self.match("fwd's result", results, self.types), *saved], forward)
            with backward.active():
                terms = bwd(
                    *(self.args[n] for n in self.fixed),
                    residuals.fill(_inputs(backward, types_of(saved))),
                    self.results.unflatten(_inputs(backward, self.types)),
                )
                second = _values(self.cotangents(terms), backward)
        finally:
            _tracing_rules.reset(token)
        return [forward, backward], [first, second]

    def cotangents(self, terms: Any) -> list[Array]:
        if not (isinstance(terms, tuple | list) and len(terms) == len(self.free)):
            raise DTypeError(
                f"{self.name}: bwd must return a tuple with a cotangent for each of the "
                f"{len(self.free)} arguments"
            )
        leaves = pytrees.spread_prefix(f"{self.name}'s bwd", tuple(terms), self.structure)
        given = itertools.compress(leaves, self.is_array)
        filled = [
            or_zeros(t if dtypes.is_inexact(x.dtype) else None, x)
            for t, x in zip(given, self.arrays, strict=True)
        ]
        return self.match("each cotangent", filled, types_of(self.arrays))

    def match(self, what: str, leaves: Sequence[Any], wanted: Sequence[TensorType]) -> list[Array]:
        arrays = [
            converted(conversion.asarray(x), type) for x, type in zip(leaves, wanted, strict=True)
        ]
        for x, type in zip(arrays, wanted, strict=True):
            require_shape(self.name, what, x.shape, type.shape)
        return arrays


def _inputs(builder: Builder, wanted: Sequence[TensorType]) -> list[Array]:
    return [traced(builder.add_input(type), builder) for type in wanted]


def _values(results: Sequence[Any], builder: Builder) -> list[Value]:
    return [to_value(conversion.asarray(x), builder) for x in results]


def custom_vjp(fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> CustomVjp:
    """`fun`, with the reverse mode that `.defvjp(fwd, bwd)` then gives it. Also a decorator.

    Forward mode is the transpose of `bwd`, which must be linear in the cotangent for that. If
    not, it raises a `TraceError` or, where a term without the cotangent is found to be nonzero only
    as the program runs, fails as at a bad index.
    """
    return CustomVjp(fun, nondiff_argnums)


def _jvp(node: Node, primals: list[Array], given: list[Tangent]) -> Pairs:
    count, (forward, backward) = node.params["arguments"], node.params["rules"]()
    if present(given[count:]):
        raise TraceError(
            "a custom_vjp function closes over, or has among its nondiff_argnums, an array that is "
            "being differentiated; make that an ordinary argument, or apply lg.stop_gradient to it"
        )
    results, residuals = split(inline(forward, primals), len(node.outputs))
    outputs, saved = types_of(results), len(residuals)

    def transpose(known: list[Array], arriving: list[Tangent]) -> Sequence[Tangent]:
        return inline(backward, [*known[:saved], *map(or_zeros, arriving, outputs), *known[saved:]])

    def apply(known: list[Array], moved: list[Tangent]) -> Sequence[Tangent]:
        unknown = [x if dtypes.is_inexact(x.dtype) else or_zeros(None, x) for x in outputs]
        found = pull(backward, [*known[:saved], *unknown, *known[saved:]], moved)
        # Transposing drops any term that the cotangent is no factor of, which a zero one lays bare.
        # A NaN there is 0 times infinity, and no such term.
        _refuse_added_constants(backward, backward.inputs[saved:][: len(outputs)], moved)
        offsets = transpose(known, [None] * len(outputs))
        wanted = present(x for x, t in zip(offsets, moved, strict=True) if t is not None)
        holds = ~functools.reduce(operator.or_, ((abs(x) > 0).any() for x in wanted))
        return [
            checked(or_zeros(t, type), holds, NOT_LINEAR)
            for t, type in zip(found[saved:], outputs, strict=False)
        ]

    return results, linear_map(
        apply, transpose, [*residuals, *primals[count:]], given[:count], node
    )


def _refuse_added_constants(
    backward: Graph, cotangents: Sequence[Value], moved: Sequence[Tangent]
) -> None:
    """The one such term that is plain before the program runs: a number, as in `2 * g + 1`."""
    linear = backward.downstream(cotangents)
    wanted = (x for x, t in zip(backward.outputs, moved, strict=True) if t is not None)
    for node in backward.nodes_for(wanted):
        if node.op.name in ("add", "subtract") and node.output in linear:
            terms = (x.node for x in node.inputs if x.node and x.node.op is constant_p)
            if any(x.params["data"].on_host and x.params["data"].content.any() for x in terms):
                raise not_linear()


def _batch(node: Node, operands: list[Batched], size: Size) -> list[Batched]:
    count, mapped = node.params["arguments"], [x.mapped for x in operands]

    def all_mapped(graph: Graph) -> Graph:
        return batched_graph(graph, mapped, size, [True] * len(graph.outputs))[0]

    @functools.cache
    def rules() -> Rules:
        forward, backward = node.params["rules"]()
        flags = [True] * len(forward.outputs) + mapped[count:]

        def summed(*inputs: Array) -> list[Array]:
            terms = (x.spread(size) for x in batch(backward, map(Batched, inputs, flags), size))
            return [
                t if own else t.sum(0, dtype=t.dtype) for t, own in zip(terms, mapped, strict=False)
            ]

        return Rules(
            all_mapped(forward), subgraph(summed, batching.batched_types(backward, flags, size))
        )

    params = {"body": all_mapped(node.params["body"]), "rules": rules, "arguments": count}
    return [Batched(x, True) for x in apply_many(custom_vjp_p, [x.array for x in operands], params)]


def _sample(x: Array, y: Array) -> Any:
    cubed = custom_vjp(lambda a, b: a * a * a * b)
    cubed.defvjp(
        lambda a, b: (cubed(a, b), (a, b)),
        lambda saved, g: (3 * saved[0] ** 2 * saved[1] * g, (saved[0] ** 2 * saved[0] * g).sum(0)),
    )
    return cubed(x, y)


#: `body`, whose first `arguments` operands have derivatives. `rules()` gives its `Rules`.
custom_vjp_p = Primitive(
    name="custom_vjp", **call_rules(), samples=[Sample(_sample, Given((FREE, 3)), Given((3,)))]
)
jvp.NODE_RULES[custom_vjp_p] = _jvp
batching.NODE_RULES[custom_vjp_p] = _batch
