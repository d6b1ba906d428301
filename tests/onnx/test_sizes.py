"""Dynamic sizes, and which program serves a call, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.onnx.support import (
    compare,
    ints,
    model_of,
    ops_of,
    rows,
)
from tests.support import normal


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
    with pytest.raises(lg.ArgumentError, match="depends on axes: give that as an input"):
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


@pytest.mark.parametrize("work", ["Add(f, tiny)", "Max(f, tiny)", "Mul(f, huge)"])
def test_a_size_that_meets_an_awkward_float_does_not_overflow(work):
    text = (
        f"g (float[n, 4] x) => (y) {{ s = Size(x)  f = Cast<to=1>(s)  p = {work}  y = Div(x, p) }}"
    )
    compare(text, *rows(5, 20_000), tiny=np.float32(1e-12), huge=np.float32(1e18))


@pytest.mark.parametrize(("scale", "read_backs"), [(0.7, 0), (0.6, 1), (1.3, 1), (0.123457, 1)])
def test_a_scaled_size_is_rounded_as_in_float32(scale, read_backs):
    text = """g (float[n, 4] x) => (y) {
        s = Shape<end=1>(x)   f = Cast<to=1>(s)   p = Mul(f, scale)   c = Ceil(p)
        k = Cast<to=7>(c)   y = ConstantOfShape(k)
    }"""
    feeds = rows(10, 25, 90, 170)
    assert ops_of(compare(text, *feeds, scale=np.float32(scale))).count("measure") == read_backs
    compare(text.replace("to=1", "to=11"), *feeds, scale=np.float64(scale))
    for length in ("n", 90):
        text = f'g (float[{length}, 4] x) => (y) {{ y = Resize<mode="linear">(x, , scales) }}'
        compare(text, *rows(90), scales=np.float32([scale, 1]))


def test_a_size_of_zero_in_a_shape_copies_the_axis():
    text = """g (float[n, 4] x) => (y) {
        s = Shape<end=1>(x)   k = Sub(s, i1)   t = Concat<axis=0>(k, last)   y = Reshape(x, t)
    }"""
    compare(text, *rows(3, 1))


def test_a_shape_that_is_an_input_may_have_any_length():
    text = "g (float[n, 4] x, int64[rank] shape) => (y) { y = Reshape(x, shape) }"
    with pytest.warns(RuntimeWarning, match="each rank"):
        compare(text, *({"x": normal(3, 4), "shape": s} for s in (ints(2, -1), ints(12))))


def test_a_range_may_start_where_data_says():
    text = """g (int64[n] x) => (y) {
        a = ReduceMin<keepdims=0>(x)   b = ReduceMax<keepdims=0>(x)   y = Range(a, b, step)
    }"""
    compare(text, *({"x": ints(*x)} for x in ([2, 9], [-3, 4], [1, 1])), step=np.int64(2))


def test_what_a_call_gives_does_not_depend_on_earlier_calls():
    text = "g (float[a] x, float[b] y, float[c] z) => (w) { t = Add(x, y)   w = Mul(t, z) }"
    lengths = list(itertools.product((1, 3), repeat=3))
    for order in (lengths, lengths[::-1]):
        compare(text, *(dict(zip("xyz", map(normal, sizes), strict=True)) for sizes in order))


def test_save_and_map_use_the_program_of_the_latest_call(tmp_path):
    text = """g (float[n] x, bool flip) => (y) {
        y = If<then_branch = a () => (t) { t = Neg(x) },
               else_branch = b () => (e) { e = Abs(x) }>(flip)
    }"""
    loaded, x = legato.onnx.load(model_of(text), "reference"), np.ones(1, np.float32)
    assert [loaded(x, flip).item() for flip in (True, False, True)] == [-1, 1, -1]
    loaded.save(tmp_path / "m.legato")
    assert lg.load(tmp_path / "m.legato", device="reference")(x).item() == -1
    assert next(loaded.map([x])).item() == -1


def test_an_input_that_keeps_changing_is_read_from_the_device(device):
    text = """g (float[n, 4] x, int64[1] at) => (y) {
        s = Shape<end=1>(x)   end = Add(at, s)   p = Slice(table, at, end)   y = Add(x, p)
    }"""
    feeds = [{"x": normal(2, 4), "at": ints(at)} for at in (*range(0, 24, 2), -5)]
    loaded = compare(text, *feeds, device=device, table=normal(30, 4))
    assert len(loaded._traces) == 5
    # One row is left, which broadcasts: only a program for that very place can do so.
    with pytest.warns(RuntimeWarning, match="each value of at"):
        assert (
            loaded(np.zeros((2, 4), np.float32), [29]).tolist() == [normal(30, 4)[29].tolist()] * 2
        )


def test_an_axis_that_keeps_changing_is_still_specialised_on_with_a_warning():
    text = "g (float[n, 2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }"
    with pytest.warns(RuntimeWarning, match="each value of axes"):
        compare(text, *({"x": normal(4, 2, 3), "axes": ints(n)} for n in range(-3, 3)))


def test_a_squeeze_of_a_count_says_when_it_would_change_the_rank():
    text = """g (float[n] x) => (y) {
        mask = Greater(x, half)   found = NonZero(mask)   y = Squeeze(found)
    }"""
    loaded = compare(text, {"x": np.float32([1, 0, 1])}, {"x": np.float32([0, 0])})
    with pytest.raises(lg.ShapeError, match="the rank would change"):
        loaded([0, 1])
