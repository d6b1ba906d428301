"""The pattern matcher, on graphs small enough to read."""

import numpy as np
import pytest

import legato as lg
from legato.compiler.passes.constants import host_value
from legato.compiler.passes.pattern import (
    NUMBER,
    Context,
    Rules,
    find,
    op,
    optional,
    repeated,
    var,
)
from legato.compiler.passes.rewrite import apply_rules
from legato.ir.builder import Builder
from legato.ir.graph import TensorType
from legato.ops.core.apply import trace

x, y = var("x"), var("y")


def graph_of(function, count=1, dtype=lg.float32):
    return trace(lambda *xs: [function(*xs)], [TensorType((4,), dtype)] * count, Builder())


def bound(pattern, function, count=1, dtype=lg.float32, **context):
    """The bindings, with each input as its number."""
    graph = graph_of(function, count, dtype)
    found = find(pattern, graph.outputs[0], Context(graph.use_counts(), **context))
    places = {value: n for n, value in enumerate(graph.inputs)}
    return found and {name: places.get(value, value) for name, value in found.items()}


def test_only_sums_and_products_fit_in_either_order():
    assert bound(op("exp", x) * y, lambda a, b: a * lg.exp(b), 2) == {"x": 1, "y": 0}
    assert bound(op("exp", x) - y, lambda a, b: a - lg.exp(b), 2) is None


def test_a_name_that_comes_twice_is_one_value():
    assert bound(x * x, lambda a, b: a * a, 2) == {"x": 0}
    assert bound(x * x, lambda a, b: a * b, 2) is None


@pytest.mark.parametrize(
    ("number", "dtype", "fits"),
    [(2**0.5, lg.float32, True), (1.414, lg.float32, False), (1.414, lg.float16, True)],
)
def test_a_number_fits_as_well_as_its_dtype_holds_it(number, dtype, fits):
    assert bool(bound(x / 2**0.5, lambda a: a / number, dtype=dtype)) == fits


def test_a_number_may_be_computed_from_constants_but_not_from_an_input():
    pattern = x * NUMBER.named("n")
    assert bound(pattern, lambda a: a * lg.sqrt(lg.asarray(16.0))) == {"x": 0, "n": 4}
    assert bound(pattern, lambda a: a * a.sum()) is None


def test_optional_operands_go_by_name():
    pattern = op("layer_norm", weight=None, bias=optional("bias"))
    assert bound(pattern, lambda a, b: lg.nn.layer_norm(a, 4, bias=b), 2) == {"bias": 1}
    assert bound(pattern, lambda a, b: lg.nn.layer_norm(a, 4), 2) == {"bias": None}
    assert bound(pattern, lambda a, b: lg.nn.layer_norm(a, 4, b), 2) is None


def test_repeats_are_collected_from_the_inside_up_to_their_limit():
    pattern = repeated(lambda inner: inner * NUMBER.each("factors"), x, 2)
    assert bound(pattern, lambda a: a * 2 * 3) == {"x": 0, "factors": (2, 3)}
    assert bound(pattern, lambda a: a * 2 * 3 * 5)["factors"] == (3, 5)


def test_a_value_with_a_second_use_is_not_used_once():
    pattern = op("exp", x).used_once() + y
    assert bound(pattern, lambda a: lg.exp(a) + a)
    assert bound(pattern, lambda a: (e := lg.exp(a)) + e * a) is None


def test_casts_are_ignored_only_on_request_and_an_operand_keeps_its_rounding():
    def function(a):
        return lg.exp(a.astype(lg.bfloat16).astype(lg.float32)).astype(lg.float16)

    assert bound(op("exp", x), function) is None
    assert bound(op("exp", x), function, ignores_casts=True)["x"].type.dtype == lg.bfloat16


def test_rules_are_tried_in_order_and_on_what_earlier_ones_made():
    twice = op("negative", op("negative", x))
    rules = Rules([(x * 1, lambda: None), (x * 1, lambda x: [x]), (twice, lambda x: [x])])
    graph = apply_rules(graph_of(lambda a: -(1 * -(a * 1))), rules)
    assert graph.outputs == graph.inputs


def test_constants_are_computed_through_composites_within_a_limit():
    value = graph_of(lambda a: lg.nn.softmax(lg.zeros(8))[:2]).outputs[0]
    np.testing.assert_array_equal(host_value(value, 8), [1 / 8, 1 / 8])
    assert host_value(value, 7) is None
