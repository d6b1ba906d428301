"""Attributes and values that ONNX's own node tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.onnx.support import (
    Constant,
    assert_same,
    compare,
    compare_node,
    ints,
    model_of,
    node_model,
    peer,
)
from tests.support import normal

NAN, INF = np.nan, np.inf
ODD = np.float32([0, 1, -1, 0.5, -2.5, 20, -100, INF, -INF, NAN])
MOST = np.iinfo(np.int32).max
SPOILT = np.where(np.eye(3), np.float32(NAN), normal(3, 3))[None, None]
PIXELS = (abs(normal(1, 1, 5, 7)) * 50).astype(np.uint8)


def c(*values, dtype=np.int64):
    return Constant(np.array(values, dtype))


def case(op, *operands, **options):
    return pytest.param(op, operands, options, id=op)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        case("AffineGrid", normal(1, 2, 3), c(1, 1, 3, 5)),
        case("AffineGrid", normal(1, 3, 4), c(1, 1, 2, 4, 3), align_corners=1),
        case("BatchNormalization", normal(4), *[np.float32([2])] * 4),
        case("Celu", ODD[:6], alpha=-1.0),
        case("Clip", ODD),
        case("Clip", ODD, np.float32(NAN), np.float32(1)),
        case("Compress", normal(3, 2), np.array([1, 0, 1, 1], bool), axis=0),
        case("ConvTranspose", normal(1, 1, 3), normal(1, 1, 1), strides=[3], auto_pad="SAME_UPPER"),
        case("Dropout", normal(3), outputs=2, opset=7),
        case("DynamicQuantizeLinear", normal(0), outputs=3),
        case("GatherND", normal(2, 3), np.zeros((2, 0), np.int64)),
        case("GridSample", SPOILT, np.float32([[[[-3, -3], [3, 3]]]])),
        case("Hardmax", normal(2, 0)),
        case("NonZero", np.float32(1)),
        case("QuantizeLinear", ODD, np.float32(1), np.int8(-3)),
        case("ReduceL2", np.int32([50_000, 60_000])),
        case("ReduceMean", normal(2, 0), c(1)),
        case("ReduceSum", np.int32([MOST, MOST])),
        case("Resize", PIXELS, None, c(1, 1, 2, 4, dtype=np.float32), mode="linear"),
        case("Resize", normal(2, 20), None, c(1, 1.02, dtype=np.float32), mode="linear"),
        case("Resize", normal(9, 20), None, c(0.3, 1.02, dtype="f"), mode="cubic", antialias=1),
        case("Shrink", np.int32([-3, 0, 1, 5]), bias=1.5),
        case("Slice", normal(5), c(3), c(2**63 - 1), c(0), c(-1)),
        case("Squeeze", normal(1, 2, 1), c()),
    ],
)
def test_an_op_gives_what_onnx_runtime_gives(device, op, operands, options):
    compare_node(op, *operands, device=device, **options)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        case("Div", ints(5, 6), ints(2, 0)),
        case("Mod", ints(5, 6), ints(2, 0)),
        case("Dropout", normal(3), np.float32(1), np.array(True)),
        case("Gather", normal(3), ints(3)),
        case("ReverseSequence", normal(3, 2), ints(-1, 3)),
        case("ScatterND", normal(3), ints([3]), normal(1)),
        case("Split", Constant(normal(5)), c(6, -1), outputs=2),
    ],
)
def test_what_onnx_runtime_refuses_is_an_error_in_onnxs_terms(device, op, operands, options):
    model, feed = node_model(op, operands, **options)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        peer(model).run(None, feed)
    with pytest.raises(lg.Error, match=f"node 'y0' \\({op}\\)") as caught:
        lg.tree.map(np.asarray, legato.onnx.load(model)(**feed))
    assert ".at" not in caught.value.message


def test_rows_that_a_mask_leaves_out_are_not_divided_by(cpu):
    text = """g (int64[n] x) => (y) {
        found = NonZero(x)   places = Transpose(found)   picked = GatherND(x, places)
        changed = Div(far, picked)   y = ScatterND(x, places, changed)
    }"""
    compare(text, {"x": ints(0, 3, 0, 5)}, device="cpu")


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_longer_than_the_kernel_start_where_onnx_runtimes_do(auto_pad, dynamic):
    options = {"auto_pad": auto_pad, "strides": [6], "dynamic": dynamic}
    for length in range(7, 13):
        compare_node("Conv", normal(1, 1, length), Constant(normal(1, 1, 2)), **options)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("options", [{}, {"clip": 0.4}])
def test_recurrences_clip_only_gates_and_give_zeros_for_an_empty_sequence(op, gates, options):
    weights = Constant(normal(1, gates * 3, 2)), Constant(normal(1, gates * 3, 3))
    states = [normal(1, 3, 3)] * (1 + (op == "LSTM"))
    operands = normal(4, 3, 2), *weights, None, np.int32([4, 0, 2]), *states
    compare_node(op, *operands, outputs=1 + len(states), hidden_size=3, **options)


def test_a_body_ends_a_loop_that_has_no_first_condition():
    text = """g (float x) => (y, all) {
        y, all = Loop<body = b (int64 i, bool go, float v) => (again, next, copy) {
            next = Mul(v, half)   again = Greater(next, half)   copy = Identity(v)
        }>(trips, , x)
    }"""
    compare(text, {"x": np.array(9, np.float32)}, trips=np.int64(20))


@pytest.mark.parametrize("length", ["n", "3"])
@pytest.mark.parametrize("work", ["Add(x, five)", "Gather(x, places)"])
def test_a_branch_that_the_sizes_do_not_suit_fails_only_if_it_is_taken(device, length, work):
    text = f"""g (float[{length}] x) => (y) {{
        total = ReduceSum(x)   big = Greater(total, half)
        y = If<then_branch = a () => (t) {{ u = {work}  t = ReduceMax<keepdims=0>(u) }},
               else_branch = b () => (e) {{ e = ReduceMin<keepdims=0>(x) }}>(big)
    }}"""
    constants = {"half": np.float32(0.5), "five": normal(5), "places": np.int64(4)}
    loaded = legato.onnx.load(model_of(text, **constants))
    # ONNX Runtime checks fixed sizes at load.
    session = peer(model_of(text.replace("[3]", "[n]"), **constants))
    assert_same(loaded, session, {"x": -np.ones(3, np.float32)})
    with pytest.raises(lg.Error, match="node 'u'"):
        loaded(np.ones(3, np.float32)).item()
    if length == "n":
        assert_same(loaded, session, {"x": np.ones(5, np.float32)})


def test_a_graph_that_is_handed_to_a_function_keeps_its_callers_attributes():
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    model = model_of(
        f"""g (float[2] x) => (y) {{ y = own.Outer<a=0.5>(x) }}
        {head} Outer <a> (v) => (w) {{
            w = own.Inner<a=0.25, b = t () => (u) {{ u = LeakyRelu<alpha: float = @a>(v) }}>(v)
        }}
        {head} Inner <a, b> (v) => (w) {{
            c = Constant<value = bool {{1}}>()
            w = If<then_branch: graph = @b, else_branch: graph = @b>(c)
        }}""",
        imports=', "own": 1',
    )
    assert legato.onnx.load(model, "reference")([-4, 4]).tolist() == [-2, 4]


TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
TRANSFORMS += ["asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
# At each, some place lies within a few roundings of a tie.
LENGTHS = [(20, 26), (20, 6), (14, 19), (7, 2), (28, 62), (30, 9), (26, 28), (7, 1), (9, 9)]


def nearest(transform, rounding, x="n", inputs="", operands="", **constants):
    text = f"""g (float[{x}] x{inputs}) => (y) {{
        y = Resize<coordinate_transformation_mode="{transform}", nearest_mode="{rounding}">
            (x, roi, {operands})
    }}"""
    return model_of(text, 19, roi=np.float32([0.1, 0.9]), **constants)


def counting(length):
    return np.arange(1, length + 1, dtype=np.float32)


@pytest.mark.parametrize(("transform", "rounding"), list(itertools.product(TRANSFORMS, ROUNDINGS)))
def test_nearest_resize_breaks_ties_as_onnx_runtime_does(transform, rounding):
    for old, new in LENGTHS:
        model = nearest(transform, rounding, old, operands=", size", size=ints(new))
        assert_same(legato.onnx.load(model, "reference"), peer(model), {"x": counting(old)}, 0)
    for scale in (0.3, 0.7, 1.02, 1.3):
        model = nearest(transform, rounding, operands="scale", scale=np.float32([scale]))
        loaded, session = legato.onnx.load(model, "reference"), peer(model)
        for old in (7, 16, 17, 27, 28, 60):
            assert_same(loaded, session, {"x": counting(old)}, 0)


@pytest.mark.parametrize("transform", TRANSFORMS[:2])
@pytest.mark.parametrize("rounding", ROUNDINGS[:2])
def test_nearest_resize_breaks_ties_alike_at_dynamic_lengths(compiled_device, transform, rounding):
    model = nearest(transform, rounding, inputs=", float[m] like", operands=", size")
    model.graph.node.insert(0, model_of("g () => () { size = Shape(like) }").graph.node[0])
    loaded, session = legato.onnx.load(model), peer(model)
    for old, new in itertools.product(range(1, 32), range(1, 64, 5)):
        assert_same(loaded, session, {"x": counting(old), "like": counting(new)}, 0)
    assert len(loaded._traces) == 1


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>"])
def test_dividing_by_a_size_of_zero_is_an_error(cpu, op):
    text = f"g (float[n] x) => (y) {{ s = Shape(x)  d = Div(s, four)  y = {op}(top, d) }}"
    model = model_of(text, four=ints(4), top=ints(-13))
    loaded, session = legato.onnx.load(model), peer(model)
    program = loaded.compile(normal(9))
    for side in (lambda x: session.run(None, {"x": x}), loaded, program):
        with pytest.raises(Exception, match=r"by zero|traced for sizes"):
            side(normal(3))
    assert_same(loaded, session, {"x": normal(9)})


def test_multinomial_never_draws_a_class_that_is_not_finite(device):
    logits = np.float32([[NAN, 0, -INF], [INF, -1e9, 0], [NAN, INF, -INF]])
    compare_node("Multinomial", logits, device=device, sample_size=8)
