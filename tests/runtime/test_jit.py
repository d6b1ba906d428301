import dataclasses

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, at_once_and_jitted, normal


def counting(function):
    """`function` of one array, and the list that gains an entry each time that it is traced."""
    traces = []
    return lambda x: (traces.append(x.shape), function(x))[1], traces


def test_nests_keywords_and_defaults_pass_through(device):
    @lg.jit
    def f(state, *rest, scale=2, **named):
        return {"sum": [state["a"] + state["b"][0] * scale, None], "rest": rest, **named}

    one = np.ones(2, np.float32)
    result = f({"a": one, "b": (one, None)}, one * 5, 7, extra=one * 9)
    assert_close(result, {"sum": [one * 3, None], "rest": (one * 5, np.array(7)), "extra": one * 9})


def test_a_method_can_be_jitted(cpu):
    class Scaler:
        @lg.jit(static_argnames="self")
        def apply(self, x):
            return x * 3

    assert Scaler().apply(np.float32(2)).item() == 6


def test_python_numbers_are_traced_and_never_widen_or_narrow_an_array(device):
    traces = []
    f = lg.jit(lambda x, a: (traces.append(a), x * (a * 2))[1])
    assert_close([f(np.float16(1), a) for a in (0.5, 4.0)], [np.float16(1), np.float16(8)])
    assert len(traces) == 1
    assert_close(f(np.float64(1), 0.1), np.float64(0.2), tolerance=0)
    assert_close(f(np.int8(3), 2), np.int8(12))
    assert lg.jit(lambda a: a * 2)(0.5).dtype == lg.float32


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, n: x < n, 200, 300),
        (lambda x, n: x + n * 2, 5, -1),
        (lambda x, n: lg.fori_loop(x, n, lambda i, c: c + 1, 0), 255, 256),
        (lambda x, n: x * 2**n, 1, -1),
    ],
)
def test_a_traced_integer_that_python_would_treat_otherwise_is_an_error(
    device, function, good, bad
):
    f, x = lg.jit(function), lg.asarray(100, lg.uint8)
    assert_close(f(x, good), function(x, good))
    with pytest.raises(lg.Error, match=r"does not fit in uint8|negative power"):
        f(x, bad).item()


def test_a_dynamic_size_must_fit_the_dtype_that_it_meets(device):
    f = lg.jit(lambda x: (x < x.shape[0]).sum(), dynamic={"x": {0: "n"}})
    assert f(np.full(200, 100, np.uint8)).item() == 200
    with pytest.raises(lg.Error, match="does not fit in uint8"):
        f(np.full(300, 100, np.uint8)).item()


def test_python_numbers_stay_numbers_in_loops_and_branches(device):
    def function(x):
        return [
            lg.cond(x[0] > 0, lambda a: x[0] * a, lambda a: x[1], 0.1),
            lg.cond(x[0] < 0, lambda: 0.1, lambda: x[1]),
            lg.fori_loop(0, 2, lambda i, total: total + x[i], 0.5),
        ]

    for x in (np.ones(2), np.ones(2, np.float16)):
        for result in at_once_and_jitted(function, x):
            assert_close(result, [x[0] * 0.1, x[1], x.sum() + 0.5], tolerance=0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.shape[0] ** -0.5, r"lg\.asarray\(size\)"),
        (lambda x: x * (1 / x.shape[0]), r"lg\.asarray\(size\)"),
        (lambda x: lg.zeros(lg.Dim("m")), "m is not an axis of any argument"),
    ],
)
def test_misusing_a_dynamic_size_gives_the_cure(cpu, function, message):
    with pytest.raises(lg.Error, match=message):
        lg.jit(function, dynamic={"x": {0: "n"}})(np.ones(3))


def test_a_static_argument_traces_again_for_each_value_and_type(cpu):
    f = lg.jit(lambda x, n: x * n, static_argnames=["n"])
    results = [f(np.int32(3), n) for n in (1, 1.0, 2)]
    assert_close(results, [np.int32(3), np.float32(3), np.int32(6)])
    with pytest.raises(TypeError, match="n must be hashable"):
        f(np.int32(3), [1])


def test_equal_static_objects_with_fields_of_other_types_trace_again(cpu):
    settings = dataclasses.make_dataclass("Settings", ["scale"], frozen=True)
    f = lg.jit(lambda x, s: x * s.scale, static_argnames="s")
    assert_close([f(np.int8(100), settings(n)) for n in (1, 1.0)], [np.int8(100), np.float32(100)])


def test_the_function_sees_each_dict_in_the_order_it_was_given(cpu):
    f = lg.jit(lambda nest, **named: lg.stack([*nest[0].values(), *named.values()]))
    assert f([{"a": 0, "b": 1}], c=2, d=3).tolist() == [0, 1, 2, 3]
    assert f([{"b": 1, "a": 0}], c=2, d=3).tolist() == [1, 0, 2, 3]
    assert f([{"b": 1, "a": 0}], d=3, c=2).tolist() == [1, 0, 3, 2]


def test_arithmetic_on_a_dynamic_size_has_64_bits(device):
    f = lg.jit(lambda x: lg.asarray(x.shape[0] * x.shape[0] * 1000 // 7), dynamic={"x": {0: "n"}})
    assert f(np.zeros(100_000, np.int8)).item() == 10**13 // 7


def test_the_result_of_an_op_that_does_nothing_survives_donation(cpu):
    for same in (
        lambda x: x.astype(x.dtype),
        lambda x: lg.concat([x]),
        lambda x: lg.pad(x, 0),
        lambda x: lg.broadcast_to(x, 2),
        lambda x: lg.moveaxis(x, 0, 0),
        lambda x: +x,
        lg.clip,
    ):
        x = lg.ones(2)
        y = same(x)
        lg.jit(lambda x: x + 1, donate_argnames="x")(x)
        assert y.tolist() == [1, 1]


def test_a_new_length_neither_traces_nor_compiles_after_warmup(compiled_device):
    function, traces = counting(lambda x: lg.nn.softmax(x.T * 1.25, -1).T[::2] + x.sum())
    f = lg.jit(function, dynamic={"x": {0: "n", -1: "m"}})
    f.compile(lg.Spec(("n", "m"))).warmup()
    compiled = lg.compile_count()
    for shape in [(0, 3), (3, 0), (1, 1), (5, 8), (64, 128), (1025, 17), (20000, 2)]:
        x = normal(*shape)
        weights = np.exp(x * 1.25)
        assert_close(
            f(x), (weights / weights.sum(0))[::2] + x.sum(dtype=float).astype(x.dtype), 1e-4
        )
    assert (len(traces), lg.compile_count()) == (1, compiled)


def test_eager_ops_do_not_compile_for_new_sizes_or_scalars(compiled_device):
    def work(rows, scalar):
        return (lg.ones((rows, 9)) * scalar).sum(1).tolist()

    work(3, 2.0)
    compiled = lg.compile_count()
    assert work(5, 3.0) == [27] * 5
    assert lg.compile_count() == compiled


def test_declared_bounds_decide_branches_and_are_checked(cpu):
    n = lg.Dim("n", min=4, max=12, multiple_of=4)
    f = lg.jit(lambda x: x.reshape(-1, 4) if x.shape[0] > 2 else x, dynamic={"x": {0: n}})
    assert f(np.zeros(8)).shape == (2, 4)
    for length in (0, 6, 16):
        with pytest.raises(ValueError, match="n is at least 4 and at most 12 and a multiple of 4"):
            f(np.zeros(length))


def test_a_dynamic_axis_never_broadcasts(cpu):
    f = lg.jit(lambda x, y: x + y, dynamic={"x": {0: "n"}, "y": {0: "m"}})
    assert f(np.ones(3), np.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(
        ValueError, match=r"do not broadcast; .*\(here m = 1, n = 3\)\n.*test_jit.py"
    ):
        f(np.ones(3), np.ones(1))


def test_one_name_must_have_one_length(cpu):
    f = lg.jit(lambda pair: pair[0] + pair[1], dynamic={"pair": {0: "n"}})
    with pytest.raises(ValueError, match="n is already 3"):
        f((np.ones(3), np.ones(4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x if x.shape[0] > 3 else -x,
        lambda x: x if x.shape[0] == 1 else -x,
    ],
)
def test_a_python_branch_on_what_is_not_known_points_to_cond(cpu, function):
    with pytest.raises(TypeError, match=r"lg\.cond.*\n.*test_jit.py"):
        lg.jit(function, dynamic={"x": {0: "n"}})(np.ones(3))


def test_a_traced_array_that_escapes_is_refused(cpu):
    kept = []
    lg.jit(lambda x: kept.append(x))(np.ones(3))
    for use in (lambda: kept[0] + 1, lambda: lg.jit(lambda y: y + kept[0])(np.ones(3))):
        with pytest.raises(TypeError, match="outside the function that made it"):
            use()


def test_a_shape_mismatch_shows_the_operands_and_the_line(device):
    def stem(x, w):
        return lg.nn.conv1d(x, w)

    for run in (stem, lg.jit(stem)):
        with pytest.raises(lg.ShapeError) as caught:
            run(np.zeros((1, 128, 30), np.float32), np.zeros((4, 80, 3), np.float32))
        assert str(caught.value).splitlines() == [
            "conv1d: the input has 128 channels but the weight expects 80",
            "  operands f32[1, 128, 30], f32[4, 80, 3]",
            f"  at test_jit.py:{stem.__code__.co_firstlineno + 1}, in stem",
        ]


def test_a_program_refuses_other_arguments(cpu):
    program = lg.jit(lambda x, n: x * n, static_argnames="n").compile(lg.Spec((2, "t")), 3)
    assert program(np.ones((2, 1), np.float32)).tolist() == [[3], [3]]
    with pytest.raises(ValueError, match=r"x is f32\[3, 1\], but the program takes f32\[2, t\]"):
        program(np.ones((3, 1), np.float32))
    with pytest.raises(TypeError, match=r"x is f64\[2, 1\]"):
        program(np.ones((2, 1)))
    with pytest.raises(TypeError, match=r"takes the arguments \(x=\*\)"):
        program([np.ones((2, 1), np.float32)])


def test_options_must_name_parameters():
    with pytest.raises(ValueError, match="donate_argnames names 'y'"):
        lg.jit(lambda x: x, donate_argnames="y")
    with pytest.raises(TypeError, match="dynamic must look like"):
        lg.jit(lambda x: x, dynamic={"x": [0]})


def test_a_donated_array_is_gone_but_its_aliases_and_numpy_arrays_are_not(device):
    f = lg.jit(lambda x, y: x + y, donate_argnames="x")
    host, x = np.ones(4, np.float32), lg.ones(4)
    assert f(x, host).tolist() == f(host, host).tolist() == [2] * 4
    with pytest.raises(ValueError, match="was donated"):
        f(x, host)

    x = lg.ones(4)
    alias, closure = x.reshape(2, 2), lg.jit(lambda: x * 1)
    closure()
    assert f(x, x).tolist() == [2] * 4
    assert alias.sum().item() == closure().sum().item() == host.sum() == 4


def test_donated_state_is_updated_where_it_lies(compiled_device):
    f = lg.jit(
        lambda state, i: lg.dynamic_update_slice(state, i[None], [i]), donate_argnames="state"
    )
    state = lg.zeros(1000, lg.int64)
    address = state._storage.address
    for i in range(4):
        state = f(state, np.int64(i))
    assert (state._storage.address, state[:5].tolist()) == (address, [0, 1, 2, 3, 0])
    assert len(f.compile(state, np.int64(0)).explain().kernels) == 1


def test_a_jitted_function_inside_another_is_part_of_it(compiled_device):
    inner = lg.jit(lambda x, a: x * a)
    outer = lg.jit(lambda x: inner(x, 2.0) + inner(x, x.shape[0]), dynamic={"x": {0: "n"}})
    assert_close(outer(np.ones(3, np.float16)), np.full(3, 5, np.float16))
    assert len(outer.compile(np.ones(3, np.float16)).explain().kernels) == 1


def test_explain_prints_a_row_for_each_launch():
    f = lg.jit(lambda x, w: lg.nn.softmax(x @ w) @ w)
    report = f.compile(lg.Spec(("n", 64)), lg.Spec((64, 64)), target="sm_80").explain(n=100)
    header, *rows, summary = str(report).splitlines()
    assert header.split()[:3] == ["#", "kernel", "ops"]
    assert [row.split()[1] for row in rows] == ["cublaslt", "row_reduce", "cublaslt"]
    assert all("test_jit.py" in row for row in rows)
    assert summary == "sm_80: 3 launches, 0 host syncs, an arena of 51,200 bytes, at n = 100"


def test_explain_refuses_a_size_that_a_call_would(cpu):
    program = lg.jit(lambda x: x + 1).compile(lg.Spec([lg.Dim("n", max=64, multiple_of=8)]))
    assert "at n = 16" in str(program.explain(n=16))
    for length in (12, 72):
        with pytest.raises(lg.ShapeError, match="at most 64 and a multiple of 8"):
            program.explain(n=length)
