"""How the threads of a prefix scan are laid over its lines."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.ir import dim
from legato.ir.graph import Node
from legato.loops.expr import COMBINE
from legato.loops.printer import binary_function, c_type
from legato.ops.reduce.cumulative import MIN_COLUMNS, in_order

_THREADS = 128
# Loads that a thread has in flight.
_AHEAD = 8


def accept(node: Node, target: Target) -> Template:
    return Template("prefix", reuse=(1, 32)[: len(node.inputs)])


def spec(io: Io, target: Target) -> KernelSpec:
    x, *keys = io.call.operands
    outer, length, inner = x.shape
    longest = next_power_of_two(int(min(dim.bounds(length)[1], 32 * _AHEAD)))
    kind = dict(io.call.params)["kind"]
    shared = dim.at_least(MIN_COLUMNS - 1, inner) and not in_order(kind, x.dtype)
    group = min(longest, 32) if shared else 1
    io.constants(
        GROUP=group, AHEAD=min(longest // group, _AHEAD), THREADS=_THREADS, KEYED=bool(keys)
    )
    io.line(f"typedef {c_type(x.dtype)} T;")
    io.line("static " + binary_function("combine", x.dtype, COMBINE[kind]))
    io.sizes(length=length, inner=inner, lines=outer * inner)
    io.load("load", 0, x.shape)
    if keys:
        io.load("load_key", 1, (outer, length))
    io.store(x.shape)
    return io.spec(
        "prefix",
        dim.ceildiv(outer * inner, _THREADS // group),
        _THREADS,
        header="scan_sort/scan.cuh",
    )
