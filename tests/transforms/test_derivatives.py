"""What the transformations mean, how they compose, and what they refuse."""

import inspect

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, at_once_and_jitted, kernel_names, normal


def doubles(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed)


def network(xp, w, x):
    return xp.sum(xp.tanh(x @ w) ** 2 * xp.exp(x[:, :3]))


def assert_always(function, args, wanted, tolerance=None):
    for found in at_once_and_jitted(function, *args):
        assert_close(found, wanted, tolerance)


def test_grad_takes_pytrees_argnums_aux_and_python_values(device):
    def f(parameters, power, x, *, scale):
        value = parameters["a"] ** power * x.sum() * scale if power > 1 else None
        return value, {"name": "aux", "twice": x * 2}

    x = np.float32([1, 2])
    (value, aux), (of_parameters, of_x) = lg.value_and_grad(f, (0, -1), True)(
        {"a": 2.0}, 3, x, scale=0.5
    )
    assert (value.item(), aux["name"], aux["twice"].tolist()) == (12, "aux", [2, 4])
    assert (of_parameters["a"].item(), of_x.tolist()) == (18, [4, 4])
    assert lg.grad(lambda a, unused: a * a, 1)(1.0, x).tolist() == [0, 0]


def test_derivatives_of_any_order_and_closures(device):
    assert_close(lg.grad(lg.grad(lg.grad(lg.sin)))(0.5), np.float32(-np.cos(0.5)))
    assert_always(
        lg.grad(lambda x: x * lg.grad(lambda y: x + y)(1.0)), [np.float32(1)], np.float32(1)
    )
    assert_always(
        lg.grad(lambda x: lg.grad(lambda y: x * y * y)(x)), [np.float32(3)], np.float32(12)
    )


def test_jit_inside_and_outside_with_static_arguments(device):
    inner = lg.jit(lambda x, n=2: (x**n).sum(), static_argnames="n")
    outer = lg.jit(lg.grad(inner), static_argnames="n")
    assert outer(np.float32([1, 2]), n=3).tolist() == [3, 12]
    assert lg.jit(lg.vmap(inner))(np.float32([[1, 2]])).tolist() == [5]


def test_jacobians_hessian_and_hvp_agree_with_pytorch(device):
    w, x, v = doubles(4, 3), doubles(5, 4), doubles(4, 3, seed=1)
    tensors = torch.tensor(w), torch.tensor(x)
    hessian = torch.func.hessian(lambda w, x: network(torch, w, x))(*tensors).numpy()
    assert_always(lg.hessian(lambda w, x: network(lg, w, x)), [w, x], hessian)
    assert_always(
        lambda w, x, v: lg.hvp(lambda w: network(lg, w, x), (w,), (v,)),
        [w, x, v],
        np.tensordot(hessian, v),
    )

    def several(xp, w, x):
        return {"y": xp.sin(x @ w), "total": (x * x).sum()}

    wanted = torch.func.jacrev(lambda w, x: several(torch, w, x), (0, 1))(*tensors)
    for jacobian in (lg.jacfwd, lg.jacrev):
        assert_always(
            jacobian(lambda w, x: several(lg, w, x), (0, 1)),
            [w, x],
            lg.tree.map(np.asarray, wanted),
        )


def test_a_complex_gradient_is_the_one_to_descend_along(device):
    def f(xp, z):
        return xp.sum(abs(xp.fft.fft(z * z) * xp.exp(z) - 1j) ** 2) + xp.imag(z[0] / z[1])

    z = doubles(6) + 1j * doubles(6, seed=1)
    wanted = torch.func.grad(lambda z: f(torch, z))(torch.tensor(z)).resolve_conj().numpy()
    assert_always(lg.grad(lambda z: f(lg, z)), [z], wanted)
    assert lg.grad(lambda z: z * z, holomorphic=True)(1 + 2j).item() == 2 + 4j
    for jacobian in (lg.jacfwd, lg.jacrev):
        assert_close(jacobian(lg.sin, holomorphic=True)(z), np.diag(np.cos(z)))


def test_a_pullback_can_be_called_again_mapped_and_compiled(device):
    x = lg.asarray([1.0, 2.0])
    y, pullback, aux = lg.vjp(lambda x: (x * x, x + 1), x, has_aux=True)
    lg.jit(lambda x: -x, donate_argnames="x")(x)
    assert (y.tolist(), aux.tolist()) == ([1, 4], [2, 3])
    assert pullback(np.float32([1, 10]))[0].tolist() == [2, 40]
    assert lg.jit(lg.vmap(pullback))(lg.eye(2))[0].tolist() == [[2, 0], [0, 4]]


def test_results_do_not_share_an_array_that_could_be_donated(device):
    t = lg.asarray([1.0, 2.0])
    a, b = lg.jvp(lambda x: (x, x), (t * 2,), (t,))[1]
    lg.jit(lambda x: -x, donate_argnames="x")(a)
    assert b.tolist() == t.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "x", "wanted"),
    [
        (lambda x: x.max(), [1, 3, 3], [0, 0.5, 0.5]),
        (lambda x: lg.maximum(x, 0).sum(), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: abs(x).sum(), [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x.prod(), [2, 0, 3], [0, 6, 0]),
        (lambda x: lg.cumulative_prod(x).sum(), [2, 0, 3], [1, 8, 0]),
        (lambda x: (x ** lg.asarray([0.0, 1.0, 3.0])).sum(), [0, 0, 0], [0, 1, 0]),
        (lambda x: (0.0**x).sum(), [1, 2, 3], [0, 0, 0]),
        (lambda x: x.std(), [1, 1, 1], [0, 0, 0]),
        (lambda x: (x * lg.stop_gradient(x)).sum(), [1, 2, 3], [1, 2, 3]),
        (lambda x: lg.nn.softmax(lg.where(x > 1, x, -lg.inf))[1], [1, 2, 2], [0, 0.25, -0.25]),
        (lambda x: x.at[[0, 0]].set(x[1:] * 2).sum(), [1, 2, 3], [0, 1, 3]),
        (lambda x: x[x > 1].prod(), [1, 2, 3], [0, 3, 2]),
        (
            lambda x: lg.nn.embedding([0, 2, -1, 0], x[:, None], padding_idx=-1).sum(),
            [1, 2, 3],
            [2, 0, 0],
        ),
    ],
)
def test_gradients_at_ties_zeros_and_masks(device, function, x, wanted):
    assert_always(lg.grad(function), [np.float32(x)], np.float32(wanted))


def test_second_derivatives_of_products_at_zeros(device):
    x = np.float64([2, 0, 0, 3])
    for name in ("prod", "cumprod"):
        ours = lg.prod if name == "prod" else lambda x: lg.cumulative_prod(x).sum()
        terms = [4] if name == "prod" else [1, 2, 3, 4]
        wanted = [
            [
                sum(np.prod(np.delete(x[:n], [i, j])) for n in terms if i != j and max(i, j) < n)
                for j in range(4)
            ]
            for i in range(4)
        ]
        assert_close(lg.jit(lg.hessian(ours))(x), np.float64(wanted))


def test_silence_has_a_gradient_of_zero(device):
    filters = lg.signal.mel_filters(16000, 400, 80)
    for features in (
        lg.signal.whisper_log_mel,
        lambda x: lg.signal.log_mel(x, filters, 400, 160, power=1),
    ):
        assert not np.asarray(
            lg.jit(lg.grad(lambda x, f=features: f(x).sum()))(np.zeros(1600, np.float32))
        ).any()


def test_a_query_that_sees_no_key_has_no_nan_in_its_gradients(device):
    zeros, v = np.zeros((1, 1, 2, 1), np.float32), np.float32([2, 4]).reshape(1, 1, 2, 1)
    total = lg.grad(
        lambda *qkv: lg.nn.attention(*qkv, mask=[[True, True], [False, False]]).sum(), (0, 1, 2)
    )
    assert_always(total, [zeros, zeros, v], (zeros, zeros, zeros + 0.5))


def test_reverse_mode_keeps_a_named_backward_and_hvp_still_works(device):
    def f(xp, x):
        return (
            xp.sum(xp.nn.layer_norm(x, [6]) ** 3)
            if xp is lg
            else (torch.layer_norm(x, [6]) ** 3).sum()
        )

    x, v = doubles(4, 6), doubles(4, 6, seed=1)
    assert "layer_norm_backward" in str(lg.jit(lg.grad(lambda x: f(lg, x))).compile(x))
    wanted = torch.autograd.functional.hvp(lambda x: f(torch, x), torch.tensor(x), torch.tensor(v))[
        1
    ].numpy()
    assert_always(lambda x, v: lg.hvp(lambda x: f(lg, x), [x], [v]), [x, v], wanted, 1e-10)
    assert_always(
        lg.grad(lambda x, v: lg.jvp(lambda x: f(lg, x), [x], [v])[1]), [x, v], wanted, 1e-10
    )


def test_vmap_axes_pytrees_keywords_and_nesting(device):
    a, b = normal(3, 4), normal(4, 5)
    dot = lg.vmap(lg.vmap(lg.vecdot, (None, -1)), (0, None))
    assert_always(dot, [a, b], a @ b)
    mapped = lg.vmap(
        lambda d, n, *, k: (d["x"] * n + d["y"] + k, d["y"]), ({"x": 1, "y": None}, None), (1, None)
    )
    found = mapped({"x": a, "y": a[:, 0]}, 2, k=b[:, 0])
    assert_close(found, (a * 2 + a[:, :1] + b[:, 0], a[:, 0]))
    assert lg.vmap(lambda: 1.5, axis_size=2)().tolist() == [1.5, 1.5]


def test_per_example_gradients_with_a_dynamic_batch(compiled_device):
    each = lg.jit(
        lg.vmap(lg.grad(lambda w, x: network(lg, w, x[None])), (None, 0)), dynamic={"x": {0: "n"}}
    )
    w = doubles(4, 3)
    for n in (5, 1, 0):
        x = doubles(n, 4)
        wanted = [
            torch.func.grad(lambda w, x=row: network(torch, w, x[None]))(torch.tensor(w))
            for row in torch.tensor(x)
        ]
        assert_close(each(w, x), np.reshape(wanted, (n, 4, 3)))


def test_vmap_of_a_gemv_is_one_gemm():
    specs = lg.Spec((256, 256)), lg.Spec((64, 256))
    assert kernel_names(lg.vmap(lambda w, x: w @ x, (None, 0)), *specs) == ["cublaslt"]


def deep(layer, x, weights):
    for w in weights:
        x = layer(x, w)
    return x.sum()


def test_checkpoint_gives_the_same_gradients_in_less_memory(compiled_device):
    def layer(x, w):
        return x + lg.tanh(lg.tanh(x @ w) @ w.T @ w) @ w.T

    x, weights = normal(512, 8), [normal(8, 64, seed=n) / 8 for n in range(8)]
    plain, saving = (
        lg.jit(lg.grad(lambda x, weights, f=f: deep(f, x, weights), 1)).compile(x, weights)
        for f in (layer, lg.checkpoint(layer))
    )
    assert_close(saving(x, weights), plain(x, weights), 1e-4)
    assert saving.explain().arena_bytes < plain.explain().arena_bytes / 3


def limited(bound):
    @lg.custom_vjp
    def clip_gradient(x):
        return x

    clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (lg.clip(g, -bound, bound),))
    return clip_gradient


def test_custom_vjp_replaces_the_gradient_under_every_transformation(device):
    x = np.float32([0.1, 5, -5])
    wanted = np.float32([0.2, 1, -1])
    assert_always(
        lambda x, b: lg.grad(lambda x: (limited(b)(x) ** 2).sum())(x), [x, np.float32(1)], wanted
    )
    assert_always(lg.vmap(lg.grad(lambda x: limited(1)(x) ** 2)), [x], wanted)
    assert_always(lg.grad(lambda x: (lg.vmap(limited(1))(x) ** 2).sum()), [x], wanted)
    stepped = lg.grad(lambda x: lg.scan(lambda c, x: (c + limited(1)(x) ** 2, None), 0.0, x)[0])
    assert_always(stepped, [x], wanted)
    with pytest.raises(lg.TraceError, match="linear in the cotangent"):
        lg.jvp(limited(1), [x], [x])


def test_custom_vjp_gives_a_loop_a_reverse_mode_of_any_order(device):
    def newton(degree, a):
        def step(x):
            return x - (x**degree - a) / (degree * x ** (degree - 1))

        return lg.while_loop(lambda x: abs(x**degree - a) > 1e-13, step, a)

    root = lg.custom_vjp(newton, nondiff_argnums=(0,))
    root.defvjp(lambda n, a: (root(n, a),) * 2, lambda n, x, g: (g / (n * x ** (n - 1)),))
    first = lg.grad(lambda a: root(2, a=a))
    assert_always(first, [np.float64(4)], np.float64(0.25))
    for second in (lg.grad(first), lg.jacfwd(first)):
        assert_close(lg.jit(second)(np.float64(4)), np.float64(-1 / 32))


def test_none_among_the_arguments_or_results_shifts_nothing(device):
    f = lg.custom_vjp(lambda x, mask, w: x * w["b"])
    f.defvjp(
        lambda x, mask, w: (f(x, mask, w), (x, w["b"])),
        lambda r, g: (g * r[1], None, {"a": None, "b": g * r[0]}),
    )
    gradient = lg.grad(lambda x, w: f(x, None, w), (0, 1))
    args = np.float32([1, 2]), {"a": None, "b": np.float32(5)}
    found = lg.vmap(gradient, (0, None))(*args)
    assert_close(found, (np.float32([5, 5]), {"a": None, "b": args[0]}))
    a, b = normal(2, 2), normal(2, 2, seed=1)
    assert_close(lg.vmap(lambda m, a, b: (m, a @ b), (None, 0, None))(None, a, b), (None, a @ b))


def test_a_python_number_stays_one_when_it_is_differentiated(device):
    half, double = lg.ones(2, lg.bfloat16), lg.ones((), lg.float64)
    for wrap in (lambda f: f, lg.jit):
        value, gradient = wrap(lg.value_and_grad(lambda s: (half * s).sum()))(0.5)
        assert (value.dtype, gradient.dtype, gradient.item()) == (lg.bfloat16, lg.float32, 2)
        assert wrap(lambda s: lg.jvp(lambda s: s * double, (s,), (1.0,))[0])(0.1).item() == 0.1
        assert wrap(lg.grad(lambda s: s * lg.stop_gradient(s)))(3.0).item() == 3
        assert wrap(lg.grad(lambda s: limited(1)(s) * 5))(3.0).item() == 1
        assert wrap(lambda s: half * lg.checkpoint(lambda s: s * 2)(s))(0.1).dtype == lg.bfloat16


def test_a_higher_derivative_of_a_custom_vjp_that_closes_over_an_array(device):
    def wave(w):
        f = lg.custom_vjp(lambda x: lg.sin(x * w))
        f.defvjp(lambda x: (wave(w)(x), x), lambda x, g: (g * w * lg.cos(x * w),))
        return f

    second = lg.jit(lambda w: lg.grad(lg.grad(lambda x: wave(w)(x) ** 2))(1.0))
    assert_close(second(2.0), np.float32(8 * np.cos(4)))


def test_custom_vjp_checks_its_rules(cpu):
    f = lg.custom_vjp(lambda x, y: x * y)
    with pytest.raises(ValueError, match="defvjp"):
        f(1.0, 2.0)
    x = lg.ones(3)
    for fwd, bwd, message in [
        (lambda x, y: x * y, lambda r, g: (g, g), "fwd must return a pair"),
        (lambda x, y: (x * y, ()), lambda r, g: g, "each of the 2 arguments"),
        (lambda x, y: (x * y, ()), lambda r, g: (g, g[0]), r"must have shape \[3\]"),
    ]:
        f.defvjp(fwd, bwd)
        with pytest.raises(lg.Error, match=message):
            lg.grad(lambda x: f(x, x).sum())(x)
    f.defvjp(lambda x, y: (x * y, y), lambda y, g: (g * y, None))
    assert lg.grad(lambda x: f(x, x * 2).sum())(x).tolist() == [2, 2, 2]
    with pytest.raises(lg.TraceError, match="closes over"):
        lg.grad(lambda b: limited(b)(b))(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.grad(lambda x: x)(lg.ones(2)), "one scalar.*jacrev"),
        (lambda: lg.grad(lambda x: x * 1j)(1.0), "holomorphic=True"),
        (lambda: lg.grad(lambda x: x.argmax())(lg.ones(2)), "real float"),
        (lambda: lg.grad(lambda x: x, 1)(1.0), "1 arguments were passed"),
        (lambda: lg.grad(lambda x: x, has_aux=True)(1.0), r"\(result, aux\)"),
        (lambda: lg.grad(3), "takes a function"),
        (lambda: lg.jvp(lg.sin, 1.0, 1.0), "are tuples"),
        (lambda: lg.jvp(lg.sin, (lg.ones(2),), (lg.ones(3),)), r"shape \[2\]"),
        (lambda: lg.vjp(lg.sin, lg.ones(2))[1](lg.ones(2, lg.float64)), "dtype float32"),
        (lambda: lg.vmap(lg.add)(lg.ones(2), lg.ones(3)), r"different sizes, \[2, 3\]"),
        (lambda: lg.vmap(lg.add, (0,))(lg.ones(2), lg.ones(2)), "does not fit"),
        (lambda: lg.vmap(lg.sin)(1.0), "out of range for 0 axes"),
        (lambda: lg.vmap(lg.sin, None)(1.0), "axis_size"),
        (lambda: lg.vmap(lg.sin, 0, None)(lg.ones(2)), "differs between the slices"),
        (lambda: lg.vmap(lg.nonzero)(lg.ones((2, 2))), "inside vmap.*size="),
    ],
)
def test_a_misuse_is_a_clear_error(cpu, call, message):
    with pytest.raises(lg.Error, match=message):
        call()


def after_donation():
    x = lg.ones(2)
    lg.jit(lambda x: x + 1, donate_argnames="x")(x)
    return x * 2  # here


def through_while():
    def f(x):
        return lg.while_loop(lambda x: x < 9, lambda x: x * 2, x)  # here

    return lg.grad(f)(1.0)


def of_an_integer():
    return lg.grad(lambda x: x * 2.0)(3)  # here


def branching(transform):
    def f(x):
        return x if x > 0 else -x  # here

    return transform(f)(1.0)


def out_of_range(transform):
    def f(x, i):
        y = x[i]  # here
        return (y * y).sum()

    lg.ones(3)[lg.asarray([1])]  # An eager kernel is shared with this line.
    found = transform(f)(lg.ones(3), lg.asarray([7]))
    return found.tolist()


@pytest.mark.parametrize(
    ("function", "arguments", "builtin", "cure"),
    [
        (of_an_integer, (), TypeError, "make it a float"),
        (through_while, (), TypeError, "use lg.scan"),
        (after_donation, (), ValueError, "use that call's result"),
        *((branching, (t,), TypeError, "use lg.cond") for t in (lg.jit, lg.grad)),
        *((out_of_range, (t,), IndexError, "clip it") for t in (lambda f: f, lg.jit, lg.grad)),
    ],
)
def test_a_common_mistake_shows_the_line_and_the_cure(device, function, arguments, builtin, cure):
    lines, first = inspect.getsourcelines(function)
    line = first + next(n for n, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(builtin, match=cure) as caught:
        function(*arguments)
    assert isinstance(caught.value, lg.Error)
    assert f"at test_derivatives.py:{line}," in str(caught.value)


def doubling_with(backward):
    """`2 * x`, whose backward is given `x`, zeros that the forward saved, and the cotangent."""
    double = lg.custom_vjp(lambda x: 2 * x)
    double.defvjp(
        lambda x: (double(x), (x, lg.zeros_like(x))), lambda kept, g: [backward(*kept, g)]
    )
    return double


NOT_LINEAR = {
    "a number": lambda x, zeros, g: 2 * g + 1,
    "the argument": lambda x, zeros, g: 2 * g - x,
    "a cancelled cotangent": lambda x, zeros, g: x + 0 * g,
    "where": lambda x, zeros, g: lg.where(x > 1, g, 1),
    "padding": lambda x, zeros, g: lg.pad(g[1:], [(1, 0)], constant_values=3),
    "an update": lambda x, zeros, g: g.at[0].set(1),
    "a bias": lambda x, zeros, g: lg.nn.linear(g, lg.eye(3), x),
    "a branch": lambda x, zeros, g: lg.cond(x[0] > 0, lambda: g + x, lambda: g),
    "a carry": lambda x, zeros, g: lg.scan(lambda c, y: (c + y, c), x[0], g)[1],
}


@pytest.mark.parametrize("backward", NOT_LINEAR.values(), ids=NOT_LINEAR)
def test_forward_mode_refuses_a_backward_with_a_term_that_lacks_the_cotangent(backward, device):
    double, x = doubling_with(backward), lg.asarray([1.0, 2, 3])
    for forward_mode in (
        lambda x: lg.jvp(double, [x], [x])[1],
        lg.jit(lg.jacfwd(double)),
        lambda x: lg.hvp(lambda x: (double(x) ** 2).sum(), [x], [x]),
    ):
        with pytest.raises(lg.Error, match="linear in the cotangent"):
            lg.tree.map(np.asarray, forward_mode(x))
    assert_close(lg.vjp(double, x)[1](x)[0], backward(x, 0 * x, x))


def test_forward_mode_takes_a_backward_that_adds_exact_zeros(device):
    double = doubling_with(lambda x, zeros, g: lg.where(x > 0, 2 * g, 0) + 0 + zeros + 0 * x)
    x = np.float32([1, 2, 3])
    assert_always(lg.jacfwd(double), [x], 2 * np.eye(3, dtype=np.float32))
    assert_always(lg.grad(lambda t: lg.jvp(double, [x], [t])[1].sum()), [x], 0 * x + 2)


def test_forward_mode_refuses_a_backward_that_ignores_the_cotangent(device):
    with pytest.raises(lg.Error, match="linear in the cotangent"):
        lg.jvp(doubling_with(lambda x, zeros, g: x), [1.0], [1.0])[1].item()
