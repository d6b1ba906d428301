"""What PyTorch's OpInfo samples leave out: ties, zeros, other dtypes, a second size, bad data."""

import pytest
import torch
from torch.nn import functional

from tests.torch.support import compiled, tensors


def whole(function, **options):
    return compiled(function, options={"fallback": False}, **options)


def bags(n):
    """The first bag is empty, and the second has only the padding."""
    indices = torch.cat([torch.tensor([1, 1]), torch.randint(6, (n,))])
    return torch.randn(6, 3), indices, torch.tensor([0, 0, 2, 4])


def bag_of(mode):
    return lambda w, i, offsets: functional.embedding_bag(i, w, offsets, mode=mode, padding_idx=1)


def few_values(n):
    return (torch.randint(3, (n, 2)),)


def factors(n):
    return torch.randn(4), torch.randint(3, (n,)), torch.randint(-1, 3, (n,)).float()


CASES = {
    "the mean of bags": (bag_of("mean"), bags),
    "the largest of bags": (bag_of("max"), bags),
    "grid_sample": (
        lambda x, grid: functional.grid_sample(
            x, grid, padding_mode="reflection", align_corners=False
        ),
        lambda n: (torch.randn(2, 3, n, 4), 2 * torch.randn(2, 3, n + 2, 2)),
    ),
    "a product with zeros": (lambda x, i, y: x.scatter_reduce(0, i, y, "prod"), factors),
    "the loss of one target": (
        lambda x, target: functional.cross_entropy(x, target, reduction="none"),
        lambda n: (torch.randn(n), torch.randint(n, ())),
    ),
    "unique rows": (lambda x: x.unique(True, True, True, dim=0), few_values),
    "runs": (lambda x: x.unique_consecutive(True, True), few_values),
    "mode": (lambda x: x.mode(0).values, few_values),
    "nanmedian": (lambda x: x.log().nanmedian(0).values, lambda n: (torch.randn(n, 3),)),
    "gcd and lcm": (
        lambda a, b: (a.gcd(b), a.lcm(b)),
        lambda n: (torch.randint(-60, 60, (n, 1)), torch.tensor([0, -12, 35, 1])),
    ),
    "frexp": (
        lambda x: x.frexp()[1],
        lambda n: (torch.tensor([0, 5e-324, -3.0, 1e308] * n, dtype=torch.float64),),
    ),
}


def results_of(function, arguments, place):
    own = [x.to(place).clone().requires_grad_(x.dtype == torch.float32) for x in arguments]
    results = tensors(function(*own))
    if not results[0].requires_grad:
        return results
    varied = [x for x in own if x.requires_grad]
    return [*results, *torch.autograd.grad(results[0].sin().nansum(), varied)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_one_graph_gives_eagers_results_at_two_sizes(name, place):
    function, make = CASES[name]
    ours = whole(function, dynamic=True)
    for n, stance in ((9, "default"), (14, "fail_on_recompile")):
        arguments = make(n)
        with torch.compiler.set_stance(stance):
            found = results_of(ours, arguments, place)
        wanted = results_of(function, arguments, place)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_function_transforms_differentiate_pooling_padding_and_resizing(place):
    def loss(x):
        x = functional.pad(x, (1, 2, 0, 1), "replicate")
        x = functional.interpolate(x, (4, 3), mode="bilinear", antialias=True)
        return functional.adaptive_avg_pool2d(x, (3, 2)).square().sum()

    x, gradient = torch.randn(1, 2, 9, 8, device=place), torch.func.grad(loss)
    torch.testing.assert_close(whole(gradient)(x), gradient(x))


@pytest.mark.parametrize(
    ("indices", "offsets"),
    [([0, 6], [0, 1]), ([0, -1], [0, 1]), ([0, 1], [1, 1]), ([0, 1], [0, 3])],
)
def test_a_bag_of_bad_indices_or_offsets_is_refused(indices, offsets, place):
    arguments = torch.ones(6, 3), torch.tensor(indices), torch.tensor(offsets)
    with pytest.raises((IndexError, RuntimeError)):
        bag_of("sum")(*arguments)
    with pytest.raises(IndexError):
        whole(bag_of("sum"))(*(x.to(place) for x in arguments))
