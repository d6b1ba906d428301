"""Spelled-out ops, half precision and exact products, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.onnx.support import (
    assert_agrees,
    assert_same,
    compare,
    ints,
    model_of,
    ops_of,
    peer,
)
from tests.support import normal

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
        (
            f"{SCORES}  a = Add(s, bias)  b = Where(seen, a, lowest)  c = Add(bias, b)"
            "  p = Softmax(c)  y = MatMul(p, x)",
            None,
        ),
        (f"{CENTRED}  q = Pow(x, two)  {ROOT}  y = Div(d, r)", None),
        ("a = Div(x, two)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)", None),
        ("a = Div(x, rough)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)", None),
        (f"{SCORES}  p = Softmax<axis=2>(s)  y = MatMul(p, x)", None),
    ],
)
def test_spelled_out_ops_are_recognised_and_their_lookalikes_are_not(body, op):
    numbers = {"two": 2, "three": 3, "unit": 1, "eps": 1e-5, "root": 2**0.5, "cubic": 0.044715}
    weights = {name: np.float32(x) for name, x in numbers.items()} | {
        "slope": np.float32((2 / np.pi) ** 0.5),
        "rough": np.float32(1.415),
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


@pytest.mark.parametrize(
    "work",
    [
        "m = MatMul(zeros, w)   c = Clip(m, tiny)   y = Log(c)",
        "m = MatMul(x, w)   r = Abs(x)   s = Sign(r)   a = Mul(s, lowest)   b = Add(m, a)"
        "   y = Softmax(b)",
        "f = Cast<to=1>(places)   m = MatMul(f, w)   y = Cos(m)",
    ],
)
def test_narrowing_spares_epsilons_masks_and_positions(work):
    text = (
        f"g (float[n, 4] x, float[n, 4] zeros, int64[n, 4] places) => (float[n, 4] y) {{ {work} }}"
    )
    numbers = {"tiny": np.float32(1e-10), "lowest": np.finfo(np.float32).min}
    model = model_of(text, w=normal(4, 4), **numbers)
    feed = {"x": normal(1, 4), "zeros": normal(1, 4) * 0, "places": ints([3001, 3003, 3005, 3007])}
    loaded = legato.onnx.load(model, "reference", lg.float16)
    assert_agrees(loaded, peer(model), feed, tolerance=2e-3)


def test_a_narrowed_model_stays_narrow_through_its_norms_and_activations():
    text = f"""g (float[n, 4] v) => (y) {{
        x = MatMul(v, w)   q = Pow(x, two)  {ROOT}  u = Div(x, r)  y = Mul(u, gain)
    }}"""
    numbers = {"two": np.float32(2), "eps": np.float32(1e-12), "last": ints(-1)}
    model = model_of(text, w=normal(4, 4), gain=normal(4), **numbers)
    assert legato.onnx.load(model, "reference", lg.float16)(normal(2, 4)).dtype == lg.float16


@pytest.mark.parametrize(
    "work",
    [
        "u = LayerNormalization(x, gain)   y = Add(u, large)",
        f"q = Pow(x, two)  {ROOT}  u = Div(x, r)  y = Mul(u, large)",
    ],
)
def test_a_float32_input_stays_so_beside_a_narrowed_norm(work):
    text = f"g (float[n, 4] v, float[4] large) => (float[n, 4] y) {{ x = MatMul(v, w)  {work} }}"
    numbers = {"two": np.float32(2), "eps": np.float32(1e-12), "last": ints(-1)}
    model = model_of(text, w=normal(4, 4), gain=normal(4), **numbers)
    loaded = legato.onnx.load(model, "reference", lg.float16)
    feed = {"v": normal(2, 4), "large": np.full(4, 1e5, np.float32)}
    assert_agrees(loaded, peer(model), feed, tolerance=5e-3)


LOWEST = np.finfo(np.float32).min
MASKINGS = {
    "kept": "a = Where(seen, s, fill)",
    "filled": "hidden = Not(seen)   a = Where(hidden, fill, s)",
    "twice": "b = Where(seen, s, fill)   a = Where(early, b, fill)",
    "added": "bias = Where(seen, nothing, fill)   a = Add(s, bias)",
    "both": "b = Add(s, slope)   a = Where(seen, b, fill)",
}


@pytest.mark.parametrize("zeroes_nan", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("masking", MASKINGS)
def test_masked_attention_has_nan_where_onnx_runtime_has(device, masking, fill, zeroes_nan):
    guard = "bad = IsNaN(p)   w = Where(bad, nothing, p)" if zeroes_nan else "w = Identity(p)"
    text = f"""g (float[2, 2, 6, 16] q, float[2, 2, 6, 16] k, float[2, 2, 6, 16] v,
            bool[2, 1, rows, 6] seen) => (y) {{
        t = Transpose<perm=[0, 1, 3, 2]>(k)   s = MatMul(q, t)   {MASKINGS[masking]}
        p = Softmax(a)   {guard}   y = MatMul(w, v)
    }}"""
    constants = {"fill": np.float32(fill), "nothing": np.float32(0)}
    constants |= {"early": np.tri(6, dtype=bool), "slope": normal(6, 6)}
    model = model_of(text, **{name: x for name, x in constants.items() if name in text})
    loaded, session = legato.onnx.load(model), peer(model)
    # No query sees the last key, and the first sees none.
    earlier = np.broadcast_to(np.tri(6, k=-1, dtype=bool), (2, 1, 6, 6))
    # One mask serves every query, and hides all of the second sample.
    padding = (np.arange(6) < [[5], [0]]).reshape(2, 1, 1, 6)
    spoilt = [("k", 5, x) for x in (1, np.nan, np.inf)] + [(x, 2, np.nan) for x in "qkv"]
    for seen, (name, place, value) in itertools.product((earlier, padding), spoilt):
        feed = {x: normal(2, 2, 6, 16, seed=n) for n, x in enumerate("qkv")}
        feed[name][:, :, place, 0] = value
        assert_same(loaded, session, feed | {"seen": seen.copy()}, 1e-4)
    assert ("attention" in ops_of(loaded)) == (masking != "both")


@pytest.mark.parametrize(
    "body",
    [
        f"{CENTRED}  q = Mul(d, d)  {ROOT}  y = Div(d, r)",
        f"q = Mul(x, x)  {ROOT}  y = Div(x, r)",
        "a = Div(x, root)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)",
    ],
)
def test_replaced_norms_and_activations_treat_extreme_values_alike(device, body):
    numbers = {"eps": 0, "root": 2**0.5, "unit": 1, "half": 0.5}
    constants = {name: np.float32(x) for name, x in numbers.items()} | {"last": ints(-1)}
    model = model_of(f"g (float[n, 4] x) => (y) {{ {body} }}", **constants)
    x = np.float32([[x, 0, 0, 0] for x in (0, 1, np.inf, -np.inf, np.nan, 1e30, -1e30)])
    assert_same(legato.onnx.load(model), peer(model), {"x": x})


def test_self_attention_that_zeroes_nan_weights_needs_no_further_pass(device):
    text = """g (float[2, 6, 16] x, float[2, 6, 6] bias) => (y) {
        q = MatMul(x, wq)   k = MatMul(x, wk)   v = MatMul(x, wv)
        t = Transpose<perm=[0, 2, 1]>(k)   s = MatMul(q, t)   a = Add(s, bias)   p = Softmax(a)
        bad = IsNaN(p)   w = Where(bad, nothing, p)   y = MatMul(w, v)
    }"""
    weights = {name: normal(16, 16, seed=n) / 4 for n, name in enumerate(("wq", "wk", "wv"))}
    model = model_of(text, nothing=np.float32(0), **weights)
    loaded, x, bias = legato.onnx.load(model), normal(2, 6, 16).copy(), normal(2, 6, 6).copy()
    x[1, 3, 0], bias[0, 0], bias[0, 1, 2], bias[0, 2, 2] = np.nan, -np.inf, np.nan, np.inf
    assert_same(loaded, peer(model), {"x": x, "bias": bias}, 1e-4)
    assert "attention" in ops_of(loaded) and "isnan" not in ops_of(loaded)
