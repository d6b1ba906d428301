"""A compiled function gives eager PyTorch's value, or raises where that does."""

import contextlib
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import legato as lg
import legato.torch
from legato.torch import tensors
from tests.torch.support import assert_agree, compiled


def with_gradient(function, x, *rest):
    x = x.detach().requires_grad_()
    result = function(x, *rest)
    weights = torch.arange(result.numel(), device=x.device).view(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, x, weights + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_complex_python_numbers_have_eagers_values_and_gradients(dtype, place):
    def function(x):
        z = x * 1j
        others = x / (0.1 + 2j), (2 + 1j) ** x, torch.addcdiv(z, z, z + 3, value=0.3j)
        return torch.stack([z, torch.add(z, z, alpha=1j), *others])

    x = torch.randn(3, dtype=dtype, device=place)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    assert_agree(with_gradient(compiled(function), x), with_gradient(function, x), tolerance)


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate", "constant"])
def test_a_negative_pad_crops_as_in_eager(mode, place):
    def function(x):
        widths = (-1, 1, 0, 0), (2, -2, -1, 3), (-1, -1, 1, -2)
        return torch.cat([functional.pad(x, each, mode).flatten() for each in widths])

    x = torch.arange(16.0, device=place).view(1, 4, 4)
    assert_agree(with_gradient(compiled(function), x), with_gradient(function, x), 0)


def test_symbolic_ints_serve_as_options_and_do_not_overflow(place):
    def function(x, y, pad, seed):
        losses = (
            f(x, y, ignore_index=pad) for f in (functional.cross_entropy, functional.nll_loss)
        )
        return torch.stack(list(losses)) * (seed * seed * seed % 1001)

    ours = compiled(function, dynamic=True)
    x, y = torch.randn(5, 4, device=place), torch.tensor([2, 3, 0, 2, 1], device=place)
    for rest in ((2, 5), (2, 2**30 + 1), (3, 6), (-100, 7)):
        assert_agree(with_gradient(ours, x, y, *rest), with_gradient(function, x, y, *rest))


def test_a_symbolic_number_of_samples_is_drawn_from_weights_of_any_size(place):
    ours = compiled(lambda x, count: torch.multinomial(x, count, True), dynamic=True)
    weights = torch.tensor([[1e38, 0, 2e38], [1e-44, 0, 2e-44]], device=place)
    for count in (2000, 3000):
        draws = ours(weights, count)
        shares = torch.stack([(draws == n).sum(1) for n in range(3)], 1) / count
        assert draws.shape == (2, count) and not shares[:, 1].any()
        assert_agree(shares, (weights.double() / weights.double().sum(1, True)).float(), 0.1)


NAN, INF = torch.nan, torch.inf
#: A function of a vector, then values that it takes, and then some that eager refuses on the CPU.
REFUSALS = {
    "multinomial": (
        lambda x: torch.multinomial(x, 1),
        [0, 2.0],
        *([NAN, 1], [0, 0.0], [-1, 2.0], [INF, 1]),
    ),
    "with replacement": (lambda x: torch.multinomial(x, 3, True), [0, 2.0], [NAN, 1], [0, 0.0]),
    "floor_divide": (lambda x: 5 // x, [2, -2], [1, 0]),
    "remainder": (lambda x: x.flip(0) % x, [2, -3], [1, 0]),
    "fmod": (lambda x: torch.fmod(x.flip(0), x), [2, -3], [0, 1]),
    "trunc": (lambda x: torch.div(x + 5, x, rounding_mode="trunc"), [2, -3], [0, 1]),
    "bernoulli": (torch.bernoulli, [0, 1.0], [0, 1.5], [NAN, 0], [-1, 0.0]),
    "normal": (lambda x: torch.normal(3.0, x), [0, 0.0], [1, -1.0], [NAN, 1]),
    "bce": (lambda x: functional.binary_cross_entropy(x, x * x), [0.5, 1], [2, 0.0], [NAN, 0]),
    "one_hot": (lambda x: functional.one_hot(x, 3), [0, 2], [0, 3], [-1, 0]),
    "quantile": (lambda x: torch.quantile(x, x), [0, 0.5], [-2, 0.5]),
    "index_add": (lambda x: x.index_add(0, x, x), [1, 0], [-1, 0]),
    "index_copy": (lambda x: x.index_copy(0, x, x), [1, 0], [-1, 0]),
    "index_fill": (lambda x: x.index_fill(0, x, 7), [-1, 1], [-3, 0]),
    "max_unpool": (
        lambda x: functional.max_unpool1d(x[None].float(), x[None], 2),
        [1, 3],
        [-1, 0],
    ),
    "repeats": (lambda x: x.repeat_interleave(x, output_size=3), [1, 2], [1, 1], [2, 2]),
    "sorter": (lambda x: torch.searchsorted(x, x, sorter=x), [0, 1], [0, -1]),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_data_that_eager_refuses_is_an_error_of_eagers_type(name, place):
    if name == "quantile" and torch.__version__ < "2.13":
        pytest.skip("Dynamo leaves it to eager PyTorch")
    function, good, *bad = REFUSALS[name]
    ours = compiled(function)
    for values in bad:
        with pytest.raises((RuntimeError, IndexError)) as theirs:
            function(torch.tensor(values))
        with pytest.raises(theirs.type) as raised:
            ours(torch.tensor(values, device=place))
        assert isinstance(raised.value, lg.OutOfRangeError)
    assert_agree(ours(torch.tensor(good, device=place)).cpu(), function(torch.tensor(good)))


#: A function of a vector of integers and a number, a number that it takes, and one that it refuses.
NUMBERS = {
    "divisor": (lambda x, n: x // n, 2, 0),
    "divisor that wraps to 0": (lambda x, n: x.byte() % n, 2, 256),
    "of Python's": (lambda x, n: x * (12 // (n - 3)), 2, 3),
    "power": (lambda x, n: x**n, 2, -2),
    "Python's float divisor": (lambda x, n: x * (1 / n), 2.0, 0.0),
    "Python's power of 0": (lambda x, n: x * n**-1.0, 2.0, 0.0),
    "Python's root": (lambda x, n: x * math.sqrt(n - 3), 7, 2),
    "Python's power, as an int64": (lambda x, n: x * 3**n, 4, 50),
    "threshold": (lambda x, n: functional.threshold(x.half(), 4, n), 2.0, 1e9),
    "alpha": (lambda x, n: x.char().add(x.char(), alpha=n), 2, 300),
    "limit": (lambda x, n: x.char().clamp(max=n), 2, 300),
    "filler": (lambda x, n: x.half().masked_fill(x > 4, n), -2.0, -1e9),
    "padding": (lambda x, n: torch.constant_pad_nd(x.char(), (1, -1), n), 2, 300),
    "position": (lambda x, n: x.select_scatter(x[0], 0, n), -2, 2),
    "range": (lambda x, n: torch.randint_like(x, 2, n), 3, -3),
    "rate": (lambda x, n: x.float().exponential_(n) * 0, 2.0, -1.0),
    "chance": (lambda x, n: x.float().bernoulli_(n), 1.0, 2.0),
    "wrapping twice": (lambda x, n: functional.pad(x[None], (-1, n), "circular"), 1, 3),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_eager_refuses_is_an_error(name, place):
    function, good, bad = NUMBERS[name]
    ours, x = compiled(function, fullgraph=False, dynamic=True), torch.tensor([5, 3])
    assert_agree(ours(x.to(place), good).cpu(), function(x, good))
    for side, where in ((function, "cpu"), (ours, place)):
        with pytest.raises((RuntimeError, IndexError, ValueError, ArithmeticError)):
            side(x.to(where), bad)


@pytest.mark.parametrize(
    "formula",
    [lambda n: (2**n + 1) * 3 // 7 % 1001, lambda n: (3 << n) % 1001, lambda n: float(3**n)],
    ids=["power", "shift", "float"],
)
def test_a_symbolic_exponent_gives_pythons_integers(formula, cpu):
    torch.compiler.reset()
    ours, x = compiled(lambda x, n: x * formula(n), dynamic=True), torch.ones(2)
    for n in (3, 70, 5, 62):
        assert_agree(ours(x, n), x * formula(n))


def test_sizes_divide_and_round_as_pythons_integers_do(cpu):
    def function(x, y):
        return x * (12 // (len(x) - len(y)) + 12 // (len(x) // 4) + round(len(x) / 2))

    ours = compiled(function, fullgraph=False, dynamic=True)
    for lengths in ((9, 4), (5, 10), (11, 6)):
        x, y = map(torch.ones, lengths)
        assert_agree(ours(x, y), function(x, y))
    for side, lengths in itertools.product((function, ours), ((5, 5), (3, 2))):
        with pytest.raises((ZeroDivisionError, RuntimeError), match="by zero"):
            side(*map(torch.ones, lengths))


def test_an_exported_program_refuses_to_divide_by_a_size_of_zero(cpu):
    class Model(nn.Module):
        def forward(self, x):
            return x * (12 // (x.shape[0] // 4))

    axes = ({0: torch.export.Dim.AUTO},)
    program = legato.torch.load(torch.export.export(Model(), (torch.ones(9),), dynamic_shapes=axes))
    assert_agree(torch.from_dlpack(program(torch.ones(5).numpy())), Model()(torch.ones(5)))
    with pytest.raises(lg.ShapeError, match="ZeroDivisionError"):
        program(torch.ones(3).numpy())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half().clamp(max=1e9),
        lambda x: x.index_put((x.long(),), x.double()),
        lambda x: x.index_add(0, x.long(), x.double()),
        lambda x: x.index_put((x > 0,), torch.tensor(2)),
        lambda x: x.half().index_fill(0, x.long(), x[1]),
        lambda x: torch.where(x > 0, x.char(), 300),
    ],
    ids=["half's limit", "index_put", "index_add", "one value for a mask", "index_fill", "where"],
)
def test_an_operand_is_converted_just_where_eager_converts_it(function, place):
    x = torch.tensor([0.0, 1], device=place)
    try:
        expected = function(x)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"dtype|overflow"):
            compiled(function)(x)
    else:
        assert_agree(compiled(function)(x), expected)


def test_matrices_of_two_dtypes_are_refused_rather_than_rounded(cpu):
    for side in (torch.mm, compiled(lambda a, b: torch.mm(a, b))):
        with pytest.raises(RuntimeError, match="same dtype"):
            side(torch.ones(2, 2), torch.ones(2, 2, dtype=torch.float64))


@pytest.mark.parametrize("name", ["floor_divide", "one_hot", "bce"])
def test_an_exported_program_refuses_the_same_data_beside_an_empty_result(name, cpu):
    function, good, bad, *_ = REFUSALS[name]

    class Model(nn.Module):
        def forward(self, x):
            return x[:0] + 1, function(x)

    x = torch.tensor(good)
    program = legato.torch.load(torch.export.export(Model(), (x,)))
    assert_agree(torch.from_dlpack(program(x.numpy())[1]), function(x))
    with pytest.raises(lg.OutOfRangeError):
        program(torch.tensor(bad).numpy())


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@pytest.fixture
def high_precision():
    cudnn = torch.backends.cudnn
    torch.compiler.reset()
    with (
        setting(cudnn, "allow_tf32", True),
        setting(torch.backends.cuda.matmul, "allow_tf32", True),
    ):
        yield


@pytest.fixture
def tf32_ops(monkeypatch):
    """For each call of a program, the kinds of its ops that may use TF32."""
    calls, call = [], tensors.TensorProgram.__call__
    kinds = {"conv": "conv", "correlate": "conv", "recurren": "rnn", "linear": "matmul"}

    def noting(self, given):
        nodes = self.program._traced.graph.all_nodes()
        names = {node.op.name for node in nodes if node.params.get("tf32")}
        calls.append({next((kinds[k] for k in kinds if k in x), "matmul") for x in names})
        return call(self, given)

    monkeypatch.setattr(tensors.TensorProgram, "__call__", noting)
    return calls


def ways_to_forbid_tf32():
    """Each with the kinds of op that may still use it."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    yield contextlib.nullcontext(), {"matmul", "conv", "rnn"}
    yield setting(cudnn, "allow_tf32", False), {"matmul"}
    yield cudnn.flags(enabled=True, allow_tf32=False), {"matmul"}
    yield setting(cudnn.conv, "fp32_precision", "ieee"), {"matmul", "rnn"}
    yield setting(cudnn.rnn, "fp32_precision", "ieee"), {"matmul", "conv"}
    yield setting(matmul, "allow_tf32", False), set()


@pytest.mark.parametrize("how", ["compile", "wrap"])
def test_tf32_follows_the_settings_at_each_forward_and_backward(how, high_precision, tf32_ops):
    x, kernel, matrix = (torch.randn(3, 3, 3, requires_grad=True) for _ in range(3))
    if how == "compile":
        ours = compiled(lambda x, kernel, matrix: functional.conv1d(x, kernel, padding=1) @ matrix)
    else:
        ours = legato.torch.wrap(lambda x, w, matrix: lg.nn.conv1d(x, w, padding=1) @ matrix @ x)
    with lg.default_device("reference"):
        for context, allowed in ways_to_forbid_tf32():
            before = ours(x, kernel, matrix).sum()
            with context:
                ours(x, kernel, matrix)
                before.backward()
            assert tf32_ops[-3:] == [{"matmul", "conv"}, *[allowed - {"rnn"}] * 2]


def test_a_recurrent_layer_follows_cudnns_setting_for_those(high_precision, tf32_ops):
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 1, 3)
    ours = compiled(lambda x: lstm(x)[0])
    with lg.default_device("reference"):
        for context, allowed in itertools.islice(ways_to_forbid_tf32(), 5):
            with context:
                ours(x).sum().backward()
            assert ["rnn" in kinds for kinds in tf32_ops[-2:]] == ["rnn" in allowed] * 2


def test_convolutions_keep_all_their_bits_if_cudnn_may_not_use_tf32(gpu, high_precision):
    x = torch.full((8, 256, 256), 1 + 2**-12, device="cuda", requires_grad=True)
    kernel = torch.full((256, 256, 1), 1 + 2**-12, device="cuda")
    ours = compiled(lambda x: functional.conv1d(x, kernel))
    rounded = with_gradient(ours, x)
    with setting(torch.backends.cudnn, "allow_tf32", False):
        exact = with_gradient(ours, x)
    expected = with_gradient(lambda x: functional.conv1d(x, kernel.double()), x.double())
    assert_agree(exact, lg.tree.map(torch.Tensor.float, expected), 2e-5)
    assert rounded[0].unique().item() == 256
