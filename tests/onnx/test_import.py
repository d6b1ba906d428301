"""Masks, control flow, old opsets and windows, against ONNX Runtime."""

import numpy as np
import pytest

import legato.onnx
from tests.onnx.support import compare, ints, model_of, ops_of, rows
from tests.support import normal

MASKED = """g (float[n, 4] x, float[n] key) => (y) {{
    mask = Greater(key, half)   found = NonZero(mask)   places = Transpose(found)
    picked = GatherND(x, places)
    {}
    y = ScatterND(x, places, changed)
}}"""
LOOKUP = (
    """a = Mul(picked, nine)   i = Cast<to=7>(a)   b = Gather(table, i)   changed = Softmax(b)"""
)


@pytest.mark.parametrize(
    ("work", "host_syncs"),
    [
        (LOOKUP, 0),
        ("changed = Softmax<axis=0>(picked)", 1),
        ("m = ReduceSum(picked, i0)   changed = Sub(picked, m)", 1),
        ("s = Shape<end=1>(picked)   f = Cast<to=1>(s)   changed = Mul(picked, f)", 1),
        ("changed = CumSum<reverse=1>(picked, zero)", 1),
        ("changed = Slice(picked, last, lowest, i0, last)", 1),
    ],
)
def test_nonzero_between_a_gather_and_a_scatter_needs_no_read_back_if_rows_stay_apart(
    compiled_device, work, host_syncs
):
    def feed(*keys):
        # A row that is not picked would be a bad index.
        key = np.float32(keys)
        return {"x": np.where(key[:, None] > 0.5, abs(normal(len(keys), 4)) % 1, 50), "key": key}

    weights = {"nine": np.float32(9), "table": normal(9), "lowest": ints(-(2**62))}
    feeds = feed(0, 1, 1, 0, 1), feed(1, 1), feed(0, 0, 0)
    used = {name: x for name, x in weights.items() if name in work}
    loaded = compare(MASKED.format(work), *feeds[: 3 - host_syncs], device=compiled_device, **used)
    assert loaded.explain().host_syncs == host_syncs


def test_loops_and_branches_on_data_run_on_the_device(device):
    text = """g (float[n, 4] x) => (y, sums) {
        y, sums = Loop<body = b (int64 i, bool go, v) => (again, next, total) {
            total = ReduceSum<keepdims=0>(v)   big = Greater(total, half)
            next = If<then_branch = t () => (a) { a = Mul(v, half) },
                      else_branch = e () => (c) { c = Neg(v) }>(big)
            size = Abs(total)   again = Greater(size, half)
        }>(, yes, x)
    }"""
    loaded = compare(text, *rows(3, 30), device=device)
    assert {"while", "cond"} <= set(ops_of(loaded))


def test_a_loop_over_a_dynamic_axis_needs_no_read_back_and_one_that_grows_is_unrolled(cpu):
    text = """g (float[n, 4] x) => (y, all) {
        s = Shape(x)   n = Gather(s, zero)   first = Gather(x, zero)
        y, all = Loop<body = b (int64 i, bool go, v) => (again, next, copy) {
            row = Gather(x, i)   next = Add(v, row)   again = Identity(go)   copy = Neg(next)
        }>(n, yes, first)
    }"""
    assert compare(text, *rows(2, 5), device="cpu").explain().host_syncs == 0
    text = """g (float[n, 4] x, int64 trips) => (y) {
        y = Loop<body = b (int64 i, bool go, v) => (again, next) {
            next = Concat<axis=0>(v, x)   again = Identity(go)
        }>(trips, yes, x)
    }"""
    compare(text, *({"x": normal(2, 4), "trips": np.array(n)} for n in (0, 3)))


def test_functions_of_the_model_take_their_attributes():
    model = model_of(
        """g (float[n, 4] x) => (y) { a = own.Leak<slope=0.5>(x)   y = own.Twice(a) }
        <domain: "own", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }
        <domain: "own", opset_import: ["": 18, "own": 1]>
        Twice (v) => (w) { u = own.Leak(v)   w = own.Leak(u) }""",
        imports=', "own": 1',
    )
    assert legato.onnx.load(model, "reference")([[-32, 1, 2, 3]]).tolist() == [[-1, 1, 2, 3]]


def test_sequences_inside_a_model_are_resolved():
    compare(
        """g (float[n, 4] x) => (y) {
            parts = SplitToSequence<axis=1, keepdims=0>(x)   first = SequenceAt(parts, zero)
            fewer = SequenceErase(parts, one)   more = SequenceInsert(fewer, first)
            y = ConcatFromSequence<axis=0, new_axis=1>(more)
        }""",
        *rows(2, 3),
    )


OLD = """g (float[n, 2, 4, 4] x) => (a, b, c, d, e, f) {
    s = Slice<starts=[1], ends=[1000], axes=[2]>(x)   p = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(s)
    a = Clip<min=-0.5, max=2.0>(p)   b = Softmax<axis=2>(x)   u = Unsqueeze<axes=[0]>(x)
    c, d = TopK<k=2>(u)   e = Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)
    h, g = Split<axis=3, split=[1, 3]>(x)   f = ReduceMax<axes=[1]>(g)
}"""


def test_opset_7_has_its_own_meanings():
    compare(OLD, {"x": normal(3, 2, 4, 4)}, opset=7)


@pytest.mark.parametrize(
    "call",
    [
        'Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w)',
        "Conv<pads=[0, 3], dilations=[2]>(x, w)",
        'ConvTranspose<auto_pad="SAME_LOWER", strides=[2]>(x, w)',
        "ConvTranspose<pads=[1, 2], strides=[3], output_padding=[1]>(x, w)",
        "MaxPool<kernel_shape=[3], strides=[2], pads=[0, 1], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
        'Resize<mode="linear">(x, , scales)',
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , scales)',
        "InstanceNormalization(x, v, v)",
    ],
)
def test_windows_follow_a_dynamic_length(call):
    weights = {"w": normal(2, 2, 3), "scales": np.float32([1, 1, 1.5]), "v": normal(2)}
    used = {name: x for name, x in weights.items() if f" {name})" in call}
    text = f"g (float[b, 2, n] x) => (y) {{ y = {call} }}"
    loaded = compare(text, *({"x": normal(2, 2, n)} for n in (8, 9, 22)), **used)
    assert len(loaded._traces) == 1


@pytest.mark.parametrize(
    ("op", "gates", "options", "tuned"),
    [
        ("LSTM", 4, "", True),
        ("LSTM", 4, ", clip=0.5, input_forget=1", False),
        ("GRU", 3, ", linear_before_reset=1", True),
        ("GRU", 3, "", False),
        ("RNN", 1, ', activations=["Relu", "LeakyRelu"], activation_alpha=[0.3]', False),
    ],
)
def test_recurrences_run_both_ways_over_rows_of_any_length(op, gates, options, tuned):
    text = f"""g (float[t, b, 3] x, int32[b] lengths, float[2, b, 5] h) => (y, last_h) {{
        y, last_h = {op}<hidden_size=5, direction="bidirectional"{options}>
            (x, w, r, bias, lengths, h)
    }}"""
    weights = {
        "w": normal(2, gates * 5, 3),
        "r": normal(2, gates * 5, 5) / 3,
        "bias": normal(2, gates * 10),
    }
    feed = {"x": normal(6, 3, 3), "lengths": np.int32([6, 2, 4]), "h": normal(2, 3, 5)}
    assert ("recurrent_layer" in ops_of(compare(text, feed, **weights))) == tuned


@pytest.mark.parametrize(
    ("work", "host_syncs"),
    [
        ("changed = Identity(v)", 1),
        ("changed = Add(picked, v)", 1),
        ("changed = Gemm(picked, w)", 0),
    ],
)
def test_rows_are_not_padded_beside_a_tensor_of_their_true_number(cpu, work, host_syncs):
    text = MASKED.format(work).replace("key)", "key, float[k, 4] v)", 1)
    feed = {"x": normal(4, 4), "key": np.float32([1, 0, 0, 1]), "v": normal(2, 4)}
    assert compare(text, feed, device="cpu", w=normal(4, 4)).explain().host_syncs == host_syncs


def test_a_loop_may_append_to_a_sequence():
    text = """g (float[3, 4] x) => (y) {
        none = SequenceEmpty()
        all = Loop<body = b (int64 i, bool go, seen) => (again, more) {
            row = Gather(x, i)   more = SequenceInsert(seen, row)   again = Identity(go)
        }>(trips, yes, none)
        y = ConcatFromSequence<axis=1, new_axis=1>(all)
    }"""
    compare(text, *rows(3), trips=np.int64(3))
