"""Conversion, promotion and indexing, against NumPy and the array API standard."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import legato as lg
from tests.support import assert_close, at_once_and_jitted

CUBE = np.arange(60).reshape(3, 4, 5)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "float32"),
        ([1, 2], "int64"),
        (1j, "complex64"),
        ([True], "bool"),
        (np.ones(1), "float64"),
    ],
)
def test_python_values_take_the_default_dtypes_and_arrays_keep_theirs(cpu, value, dtype):
    assert lg.asarray(value).dtype == dtype


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (lg.int8, lg.uint8, lg.int16),
        (lg.int64, lg.float16, lg.float16),
        (lg.float16, lg.bfloat16, lg.float32),
        (lg.float64, lg.complex64, lg.complex128),
        (lg.bool, lg.uint8, lg.uint8),
        (lg.int8, 1, lg.int8),
        (lg.int8, 1.0, lg.float32),
        (lg.bfloat16, 1.0, lg.bfloat16),
        (lg.float64, 1j, lg.complex128),
    ],
)
def test_promotion(a, b, result):
    assert lg.result_type(a, b) == lg.result_type(b, a) == result


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lg.asarray("text"), TypeError, "array of numbers"),
        (lambda: lg.asarray([[1], [1, 2]]), ValueError, "cannot make an array"),
        (lambda: lg.ones(1, lg.uint8) + 300, ValueError, "300 does not fit in uint8"),
        (lambda: lg.ones(1, lg.uint64) + lg.ones(1, lg.int8), TypeError, "no integer type"),
        (lambda: lg.asarray(1j).astype(lg.float32), TypeError, "imaginary"),
        (lambda: lg.ones(2) + lg.ones(3), ValueError, r"\[2\] and \[3\] do not broadcast"),
        (lambda: lg.ones(6).reshape(4, -1), ValueError, "does not fit"),
        (lambda: lg.ones(2).sum(1), IndexError, "axis 1 is out of range"),
        (lambda: lg.ones(0).max(), ValueError, "empty"),
        (lambda: lg.ones(2)[2], IndexError, "index 2 is out of range"),
        (lambda: lg.ones(2)[0, 0], IndexError, "too many indices"),
        (lambda: lg.ones((2, 3)) @ lg.ones((2, 3)), ValueError, "3 columns .* 2 rows"),
        (lambda: lg.ones(2).__setitem__(0, 1), TypeError, "never change"),
        (lambda: lg.zeros(-1), ValueError, "negative"),
        (lambda: lg.pad(lg.ones(2), 2, "reflect"), ValueError, "at least 3"),
        (lambda: lg.dynamic_slice(lg.ones(3), [2], [2]).tolist(), IndexError, "out of range"),
        (lambda: lg.dynamic_update_slice(lg.arange(3), lg.ones(1), [0]), TypeError, "narrow"),
        (
            lambda: lg.while_loop(lambda x: x < 3, lambda x: x + 0.5, lg.asarray(0)),
            TypeError,
            "dtype int64",
        ),
        (lambda: lg.while_loop(lambda x: True, lambda x: [x], 0), TypeError, "structure"),
        (lambda: lg.cond(True, lambda: lg.ones(2), lambda: lg.ones(3)), ValueError, r"shape \[2\]"),
    ],
)
def test_a_mistake_is_a_legato_error_and_the_built_in_that_numpy_raises(cpu, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, lg.Error)


@given(arrays.basic_indices(CUBE.shape, allow_newaxis=True))
def test_basic_indexing_is_numpys_with_static_and_dynamic_axes(key):
    assert_close(lg.asarray(CUBE, device="reference")[key], CUBE[key])
    dynamic = lg.jit(lambda x: x[key], dynamic={"x": {0: "a", 1: "b", 2: "c"}}, device="reference")
    assert_close(dynamic(CUBE), CUBE[key])


@pytest.mark.parametrize(
    "key", [np.s_[[2, 0]], np.s_[:, [[1], [-1]], 2], np.s_[1, :, [4, 4]], np.s_[..., []]]
)
def test_indexing_with_one_integer_array_is_numpys(device, key):
    assert_close(lg.asarray(CUBE)[key], CUBE[key])


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
        lambda xp, x: xp.flip(x, axis=(0, 2)),
        lambda xp, x: xp.stack([x, -x], axis=-2),
        lambda xp, x: xp.concat([x, x[:1]], axis=None),
        lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=-1), axis=3),
        lambda xp, x: [xp.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "edge", "wrap")],
        lambda xp, x: [
            xp.argmax(x % 7),
            xp.argmin(x % 7, axis=1, keepdims=True),
            xp.all(x, axis=0),
        ],
        lambda xp, x: [f(x.astype(xp.float64), axis=(0, 2)) for f in (xp.mean, xp.std, xp.prod)],
        lambda xp, x: xp.var(x.astype(xp.float64), axis=1, correction=1),
        lambda xp, x: [x[0, 0] @ x[1].T, x @ x[0, 0], x[:, None] @ xp.matrix_transpose(x)],
        lambda xp, x: [xp.arange(10, 1, -4), xp.arange(0, 1, 0.3, dtype=xp.float64), xp.arange(0)],
        lambda xp, x: xp.clip(x, 5, 40),
        lambda xp, x: [
            x[x[0, 0, 1], :, x[0, 0, 2]],
            x[x[0, 0, 1], :, x[0, 0, :2]],
            x[:, x[0, 0, 1], [0]],
        ],
        lambda xp, x: [
            xp.ones((2, 4), xp.float64) @ x.astype(xp.float64),
            x[0] @ xp.zeros(5, xp.int64),
        ],
        lambda xp, x: [x[0, :, :0].astype(xp.float32) @ x[0, :0].astype(xp.float32)],
        lambda xp, x: x[0, 0, :2].astype(xp.float64) + [0.1, 0.2],  # noqa: RUF005
        lambda xp, x: xp.asarray([[x[0, 0, 1], 0.1], [0.1, 300]], xp.float64),
    ],
)
def test_array_functions_are_numpys(device, function):
    for result in at_once_and_jitted(lambda x: function(lg, x), CUBE):
        assert_close(result, function(np, CUBE))


def test_an_array_shares_no_memory_with_numpy(device):
    host = np.zeros(3)
    x = lg.asarray(host)
    host[0] = np.asarray(x)[1] = 5
    assert (
        x.tolist()
        == copy.deepcopy(x).tolist()
        == pickle.loads(pickle.dumps(x)).tolist()
        == [0, 0, 0]
    )


def test_numpy_operators_defer_to_arrays(cpu):
    x = lg.ones(2)
    assert all(isinstance(y, lg.Array) for y in (np.ones(2) + x, np.float32(2) * x, np.ones(2) @ x))


def test_numpy_functions_and_formats_read_an_array(cpu):
    x = lg.arange(np.array(1), lg.asarray(4))
    assert (x.dtype, np.sum(x), np.mean(x), f"{x[0]:.2f}") == (lg.int64, 6, 2, "1.00")


def test_an_empty_matmul_is_zero_at_any_dynamic_size(device):
    f = lg.jit(lambda a, b: a @ b + 1, dynamic={"a": {0: "m", 1: "k"}, "b": {0: "k"}})
    for m, k in [(3, 0), (0, 3), (3, 1)]:
        assert_close(f(np.ones((m, k), "f4"), np.ones((k, 2), "f4")), np.full((m, 2), k + 1, "f4"))


def test_the_class_is_no_way_to_make_an_array():
    with pytest.raises(lg.DTypeError, match=r"lg\.asarray"):
        lg.Array([1, 2, 3])
