"""Running a chat template, which comes from a stranger, in bounded time and memory.

Jinja's sandbox keeps a template from Python's insides, but not from looping or growing. So every
loop, call, filter and operator passes through a check of the template's budget. A step cannot be
interrupted, so one that could make a huge value is checked before it is taken.
"""

import datetime
import functools
import inspect
import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from legato.models.pretrained import growth

# The budget grows with the conversation, so that a long one is never refused.
_SECONDS, _SECONDS_PER_MESSAGE = 1.0, 0.002
_SIZE, _SIZE_PER_CHARACTER = 1_000_000, 16
# Compiling cannot be interrupted, and takes about a second for this many of Jinja's tokens.
_MAX_TOKENS = 20_000
# Python's arithmetic on longer integers is slow, and cannot be interrupted.
_MAX_BITS = 4096
_GROWING = (nodes.BinExpr, nodes.Call, nodes.Dict, nodes.List)
#: No template can name this variable.
_BUDGET = "the budget"


class _Budget:
    def __init__(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> None:
        self._seconds = _SECONDS + _SECONDS_PER_MESSAGE * len(messages)
        self._deadline = time.thread_time() + self._seconds
        self._limit = _SIZE + _SIZE_PER_CHARACTER * growth.size([messages, variables])
        self._written = 0

    def require(self, size: int) -> None:
        if size > self._limit:
            raise OverflowError(f"it grows past the limit of {self._limit} characters")
        if time.thread_time() > self._deadline:
            raise TimeoutError(f"it runs past the limit of {self._seconds:.1f} s")

    def value(self, value: Any) -> None:
        self.require(growth.size(value, self._limit))

    def output(self, value: Any) -> None:
        self._written += growth.size(value, self._limit)
        self.require(self._written)

    def items(self, items: Iterator[Any]) -> Iterator[Any]:
        total = 0
        for item in items:
            self.require(total := total + 1 + growth.size(item, self._limit))
            yield item


@jinja2.pass_context
def _check(context: Context, value: Any, method: str) -> Any:
    getattr(context[_BUDGET], method)(value)
    return value


def _checked(node: nodes.Node, method: str) -> nodes.Filter:
    """`node`, whose value is first given to that method of the budget."""
    return nodes.Filter(node, "check", [nodes.Const(method)], [], None, None, lineno=node.lineno)


class _AddChecks(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        rewritten: Any = node
        if isinstance(node, nodes.For):
            tick = _checked(nodes.Const(None, lineno=node.lineno), "value")
            node.body.insert(0, nodes.ExprStmt(tick, lineno=node.lineno))
        elif isinstance(node, nodes.Output):
            node.nodes = [_checked(part, "output") for part in node.nodes]
        elif isinstance(node, nodes.CallBlock):
            node.call = rewritten.call.node  # Jinja needs the bare call here.
        elif isinstance(node, nodes.Concat):
            parts = _checked(nodes.List(node.nodes, lineno=node.lineno), "value")
            return nodes.Filter(parts, "join", [], [], None, None, lineno=node.lineno)
        grows = isinstance(node, _GROWING) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        return _checked(node, "value") if grows else node


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    #: These can make a huge value in one step, so they are checked beforehand.
    intercepted_binops = frozenset(["*", "**", "%"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = inspect.unwrap(function)  # The sandbox wraps `format`.
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int) and method.__name__ in growth.METHODS:
            args = tuple(map(_listed, args))
            # Jinja passes the variables of a loop or a block along with a call's own arguments.
            own = {name: x for name, x in kwargs.items() if not name.endswith("_vars")}
            context[_BUDGET].require(growth.METHODS[method.__name__](subject, *args, **own))
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str | bytes):
                values = right if isinstance(right, tuple) else (right,)
                context[_BUDGET].require(growth.formatted(left, *values))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_BITS:
                raise OverflowError(f"an integer grows past the limit of {_MAX_BITS} bits")
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            context[_BUDGET].require(count * growth.size(repeated, _SIZE))
        return super().call_binop(context, operator, left, right)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _guarded(name: str, plain: jinja2.Environment) -> Callable[..., Any]:
    """That filter of `plain` with its checks, which thus apply inside `map` too."""

    @jinja2.pass_context
    def guarded(context: Context, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = context[_BUDGET]
        if name in growth.FILTERS:
            value = _listed(value)
            budget.require(growth.FILTERS[name](value, *args, **kwargs))
        result = plain.call_filter(name, value, args, kwargs, context, context.eval_ctx)
        budget.value(result)
        return budget.items(result) if inspect.isgenerator(result) else result

    return guarded


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


@jinja2.pass_context
def _strftime_now(context: Context, format: str) -> str:
    context[_BUDGET].require(growth.formatted(format))
    return datetime.datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache
def _compile(template: str) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    plain = ImmutableSandboxedEnvironment()
    plain.filters["tojson"] = _tojson
    # These are for HTML, and can take minutes over one long text.
    del plain.filters["striptags"], plain.filters["urlize"]
    environment.filters = {x: _guarded(x, plain) for x in plain.filters} | {"check": _check}
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    del environment.globals["lipsum"]  # It writes any amount of random text in one step.
    tokens = (x for x in environment.lex(template) if x[1] != "whitespace")
    if next(itertools.islice(tokens, _MAX_TOKENS, None), None):
        raise OverflowError(f"its code is over the limit of {_MAX_TOKENS} tokens")
    tree = _AddChecks().visit(environment.parse(template))
    return environment.from_string(tree.set_environment(environment))


def render(template: str, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
    compiled = _compile(template)
    budget = _Budget(messages, variables)
    return compiled.render({**variables, "messages": messages, _BUDGET: budget})
