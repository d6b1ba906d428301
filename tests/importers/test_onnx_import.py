"""What the importer makes of shapes, control flow and spelled-out ops, against ONNX Runtime."""

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.importers.onnx_support import assert_agrees, model_of, ops_of, peer, relative_error
from tests.support import normal


def ints(*values):
    return np.array(values, np.int64)


INTS = {"i0": ints(0), "i1": ints(1), "i2": ints(2), "last": ints(-1), "far": ints(2**63 - 1)}
SCALARS = {"zero": np.int64(0), "one": np.int64(1), "half": np.float32(0.5), "yes": np.array(True)}


def compare(text, *feeds, device="reference", tolerance=1e-5, opset=18, **weights):
    used = {name: x for name, x in (INTS | SCALARS).items() if name in text}
    model = model_of(text, opset, **used, **weights)
    loaded = legato.onnx.load(model, device)
    assert_agrees(loaded, peer(model), *feeds, tolerance=tolerance)
    return loaded


def rows(*lengths, width=4):
    return [{"x": normal(n, width)} for n in lengths]


def test_shape_arithmetic_keeps_axes_dynamic(device):
    loaded = compare(
        """g (float[n, 4] x) => (float[?, ?] y, float[?] z) {
            s = Shape(x)   n = Slice(s, i0, i1)   f = Cast<to=1>(n)
            a = Mul(f, seven)   b = Floor(a)   kept = Cast<to=7>(b)
            pairs = Concat<axis=0>(kept, i1, i0, i0)   square = Reshape(pairs, two)
            turned = Transpose(square)   pads = Reshape(turned, last)
            p = Pad(x, pads)   flat = Concat<axis=0>(last, i2)   y = Reshape(p, flat)
            count = Squeeze(n)   r = Range(zero, count, one)   w = Cast<to=1>(r)   z = Div(w, f)
        }""",
        *rows(3, 10, 21),
        device=device,
        seven=np.float32(0.7),
        two=ints(2, 2),
    )
    assert len(loaded._traces) == 1
    assert device == "reference" or loaded.explain().host_syncs == 0


def test_a_branch_on_a_shape_is_decided_at_import_and_may_change_the_rank():
    loaded = compare(
        """g (float[n, 4] x) => (y) {
            s = Shape<end=1>(x)   single = Equal(s, i1)
            y = If<then_branch = a () => (t) { t = Squeeze(x, i0) },
                   else_branch = b () => (e) { e = Identity(x) }>(single)
        }""",
        *rows(3, 1, 7, 1),
    )
    assert len(loaded._traces) == 2


def test_an_input_that_is_an_axis_a_shape_or_a_switch_is_specialised_on(tmp_path):
    text = """g (float[n, 4] x, int64[1] axes, bool flat) => (y) {
        s = ReduceSum(x, axes)
        y = If<then_branch = a () => (t) { t = Reshape(s, last) },
               else_branch = b () => (e) { e = Neg(s) }>(flat)
    }"""
    kinds = [(ints(axis), np.array(flat)) for axis in (0, 1) for flat in (True, False)]
    feeds = [{"x": normal(n, 4), "axes": a, "flat": f} for n in (2, 5) for a, f in kinds]
    assert len(compare(text, *feeds)._traces) == 4
    model = model_of(text, last=ints(-1))
    with pytest.raises(
        lg.ArgumentError, match="depends on axes: give that as an input or in static"
    ):
        legato.onnx.load(model).save(tmp_path / "m.legato")
    fixed = legato.onnx.load(model, "reference", static_inputs={"axes": [1], "flat": True})
    fixed.save(tmp_path / "m.legato")
    for program in (fixed, lg.load(tmp_path / "m.legato", device="reference")):
        assert program(np.ones((2, 4), np.float32)).tolist() == [4, 4]


def test_dynamic_axes_may_be_empty_broadcast_or_differ_under_one_name():
    text = "g (float[n, m] x, float[k, m] w) => (y, z) { y = Mul(x, w)  z = Concat<axis=0>(x, w) }"
    shapes = [
        ((3, 2), (3, 2)),
        ((1, 2), (3, 2)),
        ((3, 2), (1, 2)),
        ((0, 2), (1, 2)),
        ((4, 5), (4, 5)),
    ]
    loaded = compare(text, *({"x": normal(*a), "w": normal(*b, seed=1)} for a, b in shapes))
    with pytest.raises(lg.ShapeError, match=r"do not broadcast(.|\n)*node 'y' \(Mul\)"):
        loaded(normal(2, 2), normal(3, 2))
    compare(
        "g (float[n] x, float[n] w) => (y) { y = Concat<axis=0>(x, w) }",
        {"x": normal(2), "w": normal(3)},
    )


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize(
    ("start", "end"), [(2, 2**63 - 1), (-3, -1), (1, 5), (-1, -(2**63) + 1), (9, 0)]
)
def test_slices_of_a_dynamic_axis_are_clamped_as_in_onnx(start, end, step):
    if step > 0 or end < 2**62:
        text = "g (float[n, 4] x) => (y) { y = Slice(x, a, b, i0, c) }"
        compare(text, *rows(7, 1, 2, 4, 12), a=ints(start), b=ints(end), c=ints(step))


def test_an_op_that_needs_a_fixed_size_is_compiled_for_each_and_says_so():
    text = """g (float[n, 4] x) => (y) {
        s = Shape(x)   f = Cast<to=1>(s)   scales = Div(wanted, f)   y = Resize(x, , scales)
    }"""
    with pytest.warns(RuntimeWarning, match="compiled anew for each n"):
        compare(text, *rows(2, 4), wanted=np.float32([8, 4]))


def test_a_size_that_comes_from_data_is_read_back_once(compiled_device):
    text = """g (float[n, 4] x) => (y, z) {
        a = Abs(x)   t = ReduceSum<keepdims=0>(a)   count = Cast<to=7>(t)   c = Unsqueeze(count, i0)
        r = Range(zero, count, one)   shape = Concat<axis=0>(c, last)   y = Reshape(r, shape)
        z = ConstantOfShape(c)
    }"""
    assert compare(text, *rows(3, 9), device=compiled_device).explain().host_syncs == 1


def test_a_slice_may_end_where_data_says():
    text = """g (float[n, 4] x) => (y) {
        t = ReduceSum<keepdims=0>(x)   e = Cast<to=7>(t)   end = Unsqueeze(e, i0)
        y = Slice(x, i1, end)
    }"""
    compare(
        text, *({"x": np.full((5, 4), total / 20, np.float32)} for total in (3.5, -1.5, 99, -99))
    )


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


ROOT = "m = ReduceMean(q, last)   t = Add(m, eps)   r = Sqrt(t)"
CENTRED = "c = ReduceMean(x, last)   d = Sub(x, c)"
SCORES = "k = Transpose<perm=[0, 1, 3, 2]>(x)   s = MatMul(x, k)"


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (
            f"{CENTRED}  q = Pow(d, two)  {ROOT}  u = Div(d, r)  v = Mul(u, w)  y = Add(v, w)",
            "layer_norm",
        ),
        (f"{CENTRED}  q = Mul(d, d)  {ROOT}  y = Div(d, r)", "layer_norm"),
        (f"q = Pow(x, two)  {ROOT}  i = Reciprocal(r)  u = Mul(x, i)  y = Mul(w, u)", "rms_norm"),
        ("a = Div(x, root)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)", "gelu"),
        ("a = Div(x, root)  b = Erf(a)  c = Add(unit, b)  d = Mul(half, x)  y = Mul(d, c)", "gelu"),
        (
            "a = Pow(x, three)  b = Mul(a, cubic)  c = Add(x, b)  d = Mul(c, slope)  e = Tanh(d)"
            "  f = Add(e, unit)  h = Mul(x, half)  y = Mul(h, f)",
            "gelu",
        ),
        (f"{SCORES}  a = Div(s, two)  p = Softmax(a)  y = MatMul(p, x)", "attention"),
        (f"{SCORES}  a = Add(s, bias)  p = Softmax(a)  y = MatMul(p, x)", "attention"),
        (f"{SCORES}  a = Where(seen, s, lowest)  p = Softmax(a)  y = MatMul(p, x)", "attention"),
        (f"{CENTRED}  q = Pow(x, two)  {ROOT}  y = Div(d, r)", None),
        ("a = Div(x, two)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)", None),
        (f"{SCORES}  p = Softmax<axis=2>(s)  y = MatMul(p, x)", None),
    ],
)
def test_spelled_out_ops_are_recognised_and_their_lookalikes_are_not(body, op):
    numbers = {"two": 2, "three": 3, "unit": 1, "eps": 1e-5, "root": 2**0.5, "cubic": 0.044715}
    weights = {name: np.float32(x) for name, x in numbers.items()} | {
        "slope": np.float32((2 / np.pi) ** 0.5),
        "lowest": np.finfo(np.float32).min,
        "w": normal(8),
        "bias": normal(5, 5),
        "seen": np.tri(5, k=-1, dtype=bool),
    }
    used = {name: x for name, x in weights.items() if f"{name})" in body or f"({name}," in body}
    loaded = compare(
        f"g (float[n, 2, 5, 8] x) => (y) {{ {body} }}", {"x": normal(3, 2, 5, 8)}, **used
    )
    whole = {"layer_norm", "rms_norm", "gelu", "attention"}
    assert ops_of(loaded).count(op) == 1 if op else not whole & set(ops_of(loaded))
    assert not op or not {"erf", "tanh", "softmax", "sqrt"} & set(ops_of(loaded))


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_a_narrowed_model_keeps_its_interface_and_survives_masks_and_large_squares(device, dtype):
    text = f"""g (float[n, 2, 16, 32] v, float[n, 1, 1, 16] hidden)
            => (float[n, 2, 16, 32] y, float[n, 2, 16, 1] z) {{
        x = MatMul(v, w)   {SCORES}   bias = Mul(hidden, lowest)   a = Add(s, bias)   p = Softmax(a)
        y = MatMul(p, x)   large = Mul(x, thousand)   z = ReduceSumSquare(large, last)
    }}"""
    weights = {
        "w": normal(32, 32) / 16,
        "lowest": np.finfo(np.float32).min,
        "thousand": np.float32(1e3),
    }
    model = model_of(text, last=ints(-1), **weights)
    hidden = np.float32([np.arange(16) >= n for n in (16, 5, 0)]).reshape(3, 1, 1, 16)
    loaded = legato.onnx.load(model, dtype=dtype)
    assert_agrees(
        loaded, peer(model), {"v": normal(3, 2, 16, 32), "hidden": hidden}, tolerance=2e-2
    )
    (node,) = (x for x in loaded._latest()._traced.graph.pruned().nodes if x.op.name == "attention")
    assert node.output.type.dtype == dtype


def test_integer_products_are_exact_however_long(compiled_device):
    text = "g (uint8[n, 1500] x) => (y) { y = MatMulInteger(x, w, , w_zero) }"
    w = np.full((1500, 3), 127, np.int8) - np.eye(1500, 3, dtype=np.int8)
    loaded = legato.onnx.load(model_of(text, w=w, w_zero=np.int8([-128, 0, 5])))
    x = np.full((2, 1500), 255, np.uint8)
    np.testing.assert_array_equal(loaded(x), x.astype(int) @ (w.astype(int) - [-128, 0, 5]))


def test_random_ops_follow_the_seed_and_differ_from_each_other():
    model = model_of(
        """g (float[n] x) => (a, b, c) {
            a = RandomNormalLike<mean=3.0, scale=2.0>(x)   b = RandomNormalLike<mean=3.0, scale=2.0>(x)
            c = RandomUniformLike<low=-1.0>(x)
        }"""
    )
    x = np.zeros(20_000, np.float32)
    first, again, other = (legato.onnx.load(model, "reference", seed=n)(x) for n in (1, 1, 2))
    a, b, c = map(np.asarray, first)
    np.testing.assert_allclose([a.mean(), a.std(), c.min(), c.max()], [3, 2, -1, 1], atol=0.05)
    assert relative_error(a, again[0]) == 0 < min(relative_error(a, b), relative_error(a, other[0]))
