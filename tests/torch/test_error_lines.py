"""An error names the user's line, and none of PyTorch's."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore:legato runs these ops")


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rows):
        ctx.save_for_backward(rows)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * grad[ctx.saved_tensors[0]], None  # backward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(4, 3), nn.ReLU())

    def forward(self, x, rows):
        return self.layers(rows)  # module


@torch.library.custom_op("tests::failing", mutates_args=())
def failing(x: torch.Tensor) -> torch.Tensor:
    raise IndexError("its own")


failing.register_fake(torch.empty_like)
CASES = {
    "backward": lambda x, rows: Gather.apply(x, rows),
    "module": Model(),
    "decomposition": lambda x, rows: x.index_add(0, rows, x[:1]),  # decomposition
    "assertion": lambda x, rows: x * functional.one_hot(rows, 3),  # assertion
    "custom": lambda x, rows: x * failing(rows),  # custom
}


def assert_names_only(error, comment):
    """The line of this file that ends with that comment."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"  # {comment}"))
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    assert set(re.findall(r"\w+\.py:\w+", text)) == {f"test_error_lines.py:{number}"}


@pytest.mark.parametrize("name", CASES)
def test_bad_data_is_blamed_on_the_line_that_used_it(name, place):
    x, rows = torch.ones(4, 3, device=place, requires_grad=True), torch.tensor([5], device=place)
    function = CASES[name].to(place) if name == "module" else CASES[name]
    with pytest.raises(IndexError) as raised:
        torch.compile(function, backend="legato")(x, rows).sum().backward()
    assert_names_only(raised.value, name)


def test_a_module_of_pytorchs_own_is_blamed_on_the_call_that_failed(place):
    model = torch.compile(nn.Embedding(4, 3).to(place), backend="legato")
    model(torch.tensor([1], device=place))
    with pytest.raises(IndexError) as raised:
        model(torch.tensor([5], device=place))  # call
    assert_names_only(raised.value, "call")


def test_a_refusal_to_compile_names_the_users_line():
    strict = {"backend": "legato", "options": {"fallback": False}}
    with pytest.raises(RuntimeError) as raised:
        torch.compile(lambda x: failing(x), **strict)(torch.ones(2))  # refusal
    assert_names_only(raised.value.inner_exception, "refusal")
