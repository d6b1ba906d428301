"""The losses and their gradients, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")

REDUCTIONS = ("none", "mean", "sum")


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.05, 0.95, shape)


def by_index(nn, reduction, x, w, i):
    return [
        nn.cross_entropy(x, i, reduction=reduction),
        nn.cross_entropy(x, i, w, reduction=reduction, label_smoothing=0.2),
        nn.cross_entropy(x[..., 0], i[:, 0], w, ignore_index=2, reduction=reduction),
        nn.cross_entropy(x[0, :, 0], i[0, 0], reduction=reduction, label_smoothing=1.0),
        nn.nll_loss(x, i, w, reduction=reduction),
    ]


def by_probability(nn, reduction, x, p, w):
    return [
        nn.cross_entropy(x, p, reduction=reduction),
        nn.cross_entropy(x, p, w, reduction=reduction, label_smoothing=0.2),
        nn.cross_entropy(x[0, :, 0], p[0, :, 0], w, reduction=reduction),
    ]


def regression(nn, reduction, x, y, w):
    return [
        *(f(x, y, reduction=reduction) for f in (nn.mse_loss, nn.l1_loss, nn.smooth_l1_loss)),
        *(f(x, y, reduction=reduction, weight=w) for f in (nn.mse_loss, nn.l1_loss, nn.huber_loss)),
        *(nn.smooth_l1_loss(x, y, reduction=reduction, beta=beta) for beta in (0.0, 0.5)),
        nn.huber_loss(x, y, reduction=reduction, delta=0.5),
    ]


def binary(nn, reduction, x, p, t, w):
    return [
        nn.binary_cross_entropy(p, t, reduction=reduction),
        nn.binary_cross_entropy(p, t, w, reduction=reduction),
        nn.binary_cross_entropy_with_logits(x, t, reduction=reduction),
        nn.binary_cross_entropy_with_logits(x, t, w, reduction=reduction, pos_weight=w * 3),
    ]


def divergence(nn, reduction, x, p):
    return [
        nn.kl_div(x, p, reduction=reduction),
        nn.kl_div(x, -p, reduction=reduction, log_target=True),
        nn.kl_div(x, p, reduction="batchmean"),
    ]


LOGITS = normal(3, 5, 2, dtype="f8") * np.array([1, 3, 500])[:, None, None]
LABELS = np.array([[1, -100], [2, 4], [0, 0]])
ERRORS = np.array([[0, 0.5, -0.5, 1], [-1, 0.2, 3, -1e6]])
SCORES = np.array([[0, 0, 800, -800], [-1, 0.2, 30, -30]])
SOFT = uniform(3, 5, 2) * (np.arange(5) != 1)[:, None]
#: Each has a function, its inputs, and how many of them PyTorch differentiates.
FAMILIES = pytest.mark.parametrize(
    ("family", "inputs", "count"),
    [
        (by_index, [LOGITS, uniform(5), LABELS], 1),
        (by_probability, [LOGITS, SOFT, uniform(5)], 2),
        (regression, [ERRORS + 2, np.full((2, 4), 2.0), uniform(2, 4)], 2),
        (binary, [SCORES, uniform(2, 4), uniform(2, 4, seed=1).round(), uniform(4)], 3),
        (divergence, [-uniform(3, 4), uniform(3, 4, seed=1)], 2),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)


def reduced_each_way(family, nn):
    return lambda *x: [family(nn, reduction, *x) for reduction in REDUCTIONS]


@FAMILIES
def test_values_are_pytorchs(device, family, inputs, count):
    wanted = reduced_each_way(family, F)(*map(torch.tensor, inputs))
    assert_close(lg.jit(reduced_each_way(family, lg.nn))(*inputs), wanted)


@FAMILIES
def test_16_bit_inputs_are_computed_in_float32_and_rounded_once(family, inputs, count):
    def run(*dtypes):
        arrays = [lg.asarray(x, device="reference") for x in inputs]
        for dtype in dtypes:
            arrays = [x.astype(dtype) if x.dtype != lg.int64 else x for x in arrays]
        return reduced_each_way(family, lg.nn)(*arrays)

    wanted = lg.tree.map(lambda x: x.astype(lg.bfloat16), run(lg.bfloat16, lg.float32))
    # One case makes a weight in the 16-bit type, which may move its result by a last place.
    assert_close(run(lg.bfloat16), wanted, tolerance=2**-7 if family is binary else 0)


@FAMILIES
def test_gradients_are_pytorchs(device, family, inputs, count):
    def total(nn, *x):
        losses = family(nn, "mean", *x) + family(nn, "none", *x)
        return sum((n + 1) * loss.sum() for n, loss in enumerate(losses))

    tensors = [torch.tensor(x, requires_grad=n < count) for n, x in enumerate(inputs)]
    value = total(F, *tensors)
    f = lg.value_and_grad(lambda *x: total(lg.nn, *x), argnums=tuple(range(count)))
    assert_close(lg.jit(f)(*inputs), (value.detach(), torch.autograd.grad(value, tensors[:count])))


MASKED = np.array([[0.0, -np.inf, 1.0], [-np.inf, 2.0, -np.inf]])
SURE = np.array([0.0, 0.0, 1.0, 1.0, 1e-60]), np.array([0.0, 1.0, 0.0, 1.0, 1.0])
EXTREMES = pytest.mark.parametrize(
    ("name", "x", "target"),
    [
        ("cross_entropy", MASKED, np.array([2, 1])),
        ("cross_entropy", MASKED, np.array([-100, 1])),
        ("cross_entropy", MASKED, np.array([-100, -100])),
        ("nll_loss", MASKED, np.array([0, 1])),
        ("binary_cross_entropy", *SURE),
        ("kl_div", -uniform(5), SURE[1]),
        ("huber_loss", np.array([np.inf, 1e200, 0.5]), np.zeros(3)),
    ],
)


@EXTREMES
def test_extreme_values_are_pytorchs(device, name, x, target):
    wanted = getattr(F, name)(torch.tensor(x), torch.tensor(target))
    assert_close(lg.jit(getattr(lg.nn, name))(x, target), wanted)


@EXTREMES
def test_extreme_gradients_are_pytorchs(device, name, x, target):
    tensor = torch.tensor(x, requires_grad=True)
    getattr(F, name)(tensor, torch.tensor(target)).backward()
    result = lg.jit(lg.grad(lambda x, t: getattr(lg.nn, name)(x, t)))(x, target)
    # PyTorch's floor for binary_cross_entropy is a float32.
    np.testing.assert_allclose(np.asarray(result), tensor.grad, rtol=1e-7, atol=1e-15)


def masked_losses(x):
    p = np.array([[0.5, 0, 0.5], [0, 1, 0]])
    logs = np.where(p > 0, np.log(p + (p == 0)), -np.inf)
    log_q = lg.nn.log_softmax(x)
    return [
        lg.nn.cross_entropy(x, p),
        lg.nn.kl_div(log_q, p, reduction="batchmean"),
        lg.nn.kl_div(log_q, logs, reduction="batchmean", log_target=True),
    ]


def test_a_masked_class_with_no_probability_adds_nothing(device):
    entropy = (np.log1p(np.e) - 0.5) / 2
    wanted = [entropy, entropy - np.log(2) / 2, entropy - np.log(2) / 2]
    assert_close(lg.jit(masked_losses)(MASKED), wanted)


def test_a_masked_class_with_no_probability_has_no_gradient(device):
    excess = 1 / (1 + np.e) - 0.5
    wanted = np.array([[excess, 0, -excess], [0, 0, 0]]) * 3 / 2
    assert_close(lg.jit(lg.grad(lambda x: sum(masked_losses(x))))(MASKED), wanted)


def test_a_mean_of_many_16_bit_losses_does_not_overflow(device):
    x = np.full(4000, 200, np.float16)
    assert_close(lg.jit(lg.nn.mse_loss)(x, x * 0), np.float16(40000))


def test_the_batch_and_the_classes_may_be_dynamic(device):
    def losses(nn, x, i):
        return [
            nn.cross_entropy(x, i, label_smoothing=0.1),
            nn.cross_entropy(x, nn.softmax(x * 2, 1), label_smoothing=0.1),
            nn.kl_div(x, abs(x), reduction="batchmean"),
            nn.binary_cross_entropy_with_logits(x, nn.sigmoid(-x), pos_weight=abs(x.sum(0))),
            nn.one_hot(i, x.shape[1]),
        ]

    specs = lg.Spec(["n", "classes"]), lg.Spec(["n"], lg.int64)
    program = lg.jit(lambda x, i: losses(lg.nn, x, i)).compile(*specs)
    for rows, classes in [(1, 2), (6, 11)]:
        x, i = normal(rows, classes), np.arange(rows)
        assert_close(program(x, i), losses(F, torch.tensor(x), torch.tensor(i)))


def test_operands_from_the_host_join_the_others_without_losing_digits():
    with lg.default_device("cpu"):
        x = lg.asarray(np.array([[0.1, 0.7]]), device="reference")
        assert lg.nn.mse_loss(x, [[0.1, 0.7]]).item() == 0
        assert lg.nn.nll_loss(x, np.uint8([1]), [1, 0.1], reduction="sum").item() == -0.7 * 0.1
        assert lg.nn.l1_loss(np.ones((1, 2)), x).device == "reference"
        assert lg.nn.one_hot(x.argmax(1), 3).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_a_class_out_of_range_is_an_index_error(device, bad):
    x, labels = normal(2, 3), np.array([0, bad])
    for call in (
        lambda: lg.nn.cross_entropy(x, labels),
        lambda: lg.nn.nll_loss(x, labels, np.ones(3, "f4"), reduction="none"),
        lambda: lg.nn.one_hot(labels, 3),
    ):
        with pytest.raises(IndexError, match=r"class.* out of range"):
            call().tolist()


def test_a_class_out_of_range_is_an_index_error_in_the_gradient_alone(device):
    f = lg.jit(lg.grad(lambda x, i: lg.nn.cross_entropy(x, i)))
    with pytest.raises(IndexError, match="out of range"):
        f(normal(2, 3), np.array([0, 3])).tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lg.nn.mse_loss(x, x[:, :1]), lg.ShapeError, r"target must have shape \[2, 3\]"),
        (lambda x: lg.nn.kl_div(x, x[0]), lg.ShapeError, "target must have shape"),
        (lambda x: lg.nn.cross_entropy(x, [[0], [1]]), lg.ShapeError, r"indices must .* \[2\]"),
        (lambda x: lg.nn.cross_entropy(x, [0.0, 1.0]), lg.ShapeError, "target of probabilities"),
        (lambda x: lg.nn.cross_entropy(x, [0, 1], [1.0]), lg.ShapeError, "the weight"),
        (lambda x: lg.nn.cross_entropy(1.0, 0), lg.ShapeError, "axis of classes"),
        (lambda x: lg.nn.binary_cross_entropy(x[0], x[0], x), lg.ShapeError, "the weight"),
        (lambda x: lg.nn.nll_loss(x, [0.0, 1.0]), lg.DTypeError, "must be integers"),
        (lambda x: lg.nn.one_hot(x, 3), lg.DTypeError, "must be integers"),
        (lambda x: lg.nn.one_hot([0], -1), lg.ArgumentError, "num_classes"),
        (lambda x: lg.nn.l1_loss(x, x, reduction="batchmean"), lg.ArgumentError, "reduction"),
        (lambda x: lg.nn.cross_entropy(x, x, label_smoothing=2), lg.ArgumentError, "from 0 to 1"),
        (lambda x: lg.nn.cross_entropy(x, x, ignore_index=0), lg.ArgumentError, "ignore_index"),
        (lambda x: lg.nn.huber_loss(x, x, delta=0), lg.ArgumentError, "delta"),
        (lambda x: lg.nn.smooth_l1_loss(x, x, beta=-1), lg.ArgumentError, "beta"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with lg.default_device("reference"), pytest.raises(error, match=message):
        call(normal(2, 3))
