"""Attention, norms and GELU that a model writes step by step reach legato's own ops."""

import math

import pytest
import torch
import transformers as hf
from torch.nn import functional

import legato.torch
from tests.torch.support import assert_agree, build, compiled

WHOLE = ("attention", "layer_norm", "rms_norm", "gelu")
STEPS = {"softmax", "erf", "tanh", "sqrt", "rsqrt"}


def ops_of(program):
    return [node.op.name for node in program._traced.graph.pruned().all_nodes()]


def scores(q, k):
    return q @ k.transpose(-1, -2)


def hidden(x):
    """The first query has no key."""
    return torch.ones(6, 6, dtype=torch.bool, device=x.device).triu()


def centred(x):
    return x - x.mean(-1, keepdim=True)


def llama_norm(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def upcast_attention(x, w):
    weights = (scores(x, x * w) * 0.25 + x[:, :1, :, :6]).softmax(-1, dtype=torch.float32)
    return functional.dropout(weights.to(x.dtype), 0.1, False) @ x


def attention_by_bmm(x, w):
    flat = x.reshape(-1, 6, 16)
    biased = torch.bmm(flat * 0.25, flat.mT).view(3, 2, 6, 6) + x[:, :1, :1, :6]
    return torch.bmm(biased.view(-1, 6, 6).softmax(-1), flat)


def filled(fill):
    return lambda x, w: (scores(x, x) / math.sqrt(16)).masked_fill(hidden(x), fill).softmax(-1) @ x


def tanh_gelu(x, w):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))


SPELLED = {
    "plain": ("attention", lambda x, w: scores(x, x * w).softmax(-1) @ x),
    "matrices": ("attention", lambda x, w: (scores(x[0, 0], x[1, 0]) / 4).softmax(1) @ x[2, 1]),
    "one key head": ("attention", lambda x, w: (scores(x, x[:, :1]) / 4).softmax(-1) @ x[:, 1:]),
    "einsum": (
        "attention",
        lambda x, w: torch.einsum(
            "bhts,bhsd->bhtd", (torch.einsum("bhtd,bhsd->bhts", x, x) / 4).softmax(-1), x
        ),
    ),
    "upcast": ("attention", upcast_attention),
    "bmm": ("attention", attention_by_bmm),
    "filled": ("attention", filled(-1e35)),
    "llama": ("rms_norm", llama_norm),
    "inverse": ("rms_norm", lambda x, w: x * (1 / (x.square().sum(-1, True) / 16 + 1e-5).sqrt())),
    "variance": (
        "layer_norm",
        lambda x, w: w * centred(x) / (x.var(-1, False, keepdim=True) + 1e-5).sqrt() + w,
    ),
    "squares": (
        "layer_norm",
        lambda x, w: centred(x) * (centred(x).pow(2).mean(-1, True) + 1e-5).pow(-0.5) * w + w,
    ),
    "erf": ("gelu", lambda x, w: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    "tanh": ("gelu", tanh_gelu),
    "fast": ("gelu", lambda x, w: hf.activations.FastGELUActivation()(x)),
}
LOOKALIKES = {
    "by column": lambda x, w: scores(x, x).softmax(-2) @ x,
    "negative scale": lambda x, w: (scores(x, x) * -0.25).softmax(-1) @ x,
    "a fill that counts": filled(-5.0),
    "a fill that can count": filled(-1e9),
    "regrouped rows": lambda x, w: scores(x, x).reshape(3, 2, 12, 3).softmax(-1) @ x[:, :, :3],
    "weights returned": lambda x, w: ((p := scores(x, x).softmax(-1)) @ x, p),
    "unbiased": lambda x, w: centred(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "another axis": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6),
    "a sum": lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "a maximum": lambda x, w: x * torch.rsqrt(x.pow(2).amax(-1, keepdim=True) / 16 + 1e-6),
    "another gate": lambda x, w: x * 0.5 * (1 + torch.erf(x * w / math.sqrt(2))),
}


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def run(function, place, programs, dtype=torch.float32, tolerance=1e-5):
    x, w = (torch.randn(shape, device=place).to(dtype) for shape in ((3, 2, 6, 16), 16))
    assert_agree(compiled(function)(x, w), function(x, w), tolerance)
    return ops_of(programs[-1])


@pytest.mark.parametrize("name", SPELLED)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_a_spelled_out_op_becomes_one(name, dtype, tolerance, place, programs):
    whole, function = SPELLED[name]
    ops = run(function, place, programs, dtype, tolerance)
    assert [x for x in ops if x in WHOLE] == [whole]
    assert not STEPS & set(ops)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays_as_it_is(name, cpu, programs):
    assert not set(WHOLE) & set(run(LOOKALIKES[name], "cpu", programs))


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_nan_appears_where_it_does_in_pytorch(fill, place):
    def function(q, k, v):
        return scores(q, k).masked_fill(hidden(q), fill).softmax(-1) @ v

    for spoilt in range(4):
        qkv = torch.randn(4, 1, 2, 6, 16, device=place)
        qkv[spoilt, :, :, 3, 0] = math.nan
        torch.testing.assert_close(compiled(function)(*qkv[:3]), function(*qkv[:3]), equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "mask_dtype", "fill"),
    [
        (torch.float16, torch.float16, -65504),
        (torch.float32, torch.float16, -65504),
        (torch.bfloat16, torch.bfloat16, -10000),
        (torch.float32, torch.float64, -1e9),
    ],
)
def test_a_wholly_masked_query_follows_the_dtype_of_the_sum(dtype, mask_dtype, fill, place):
    def function(x, mask):
        return (scores(x, x) / 8 + mask).softmax(-1).to(x.dtype) @ x

    x = torch.randn(1, 2, 6, 16, device=place).to(dtype)
    mask = hidden(x).to(mask_dtype) * fill
    assert_agree(
        compiled(function)(x, mask), function(x, mask), 2e-2 if dtype.itemsize == 2 else 5e-3
    )


def test_training_keeps_the_steps_that_the_backward_reads(cpu, programs):
    x = torch.randn(3, 16, requires_grad=True)
    compiled(llama_norm)(x, torch.ones(16)).sum().backward()
    assert [x for program in programs for x in ops_of(program) if x in WHOLE] == []


@pytest.mark.parametrize(
    ("name", "counts"), [("llama", [2, 0, 5, 0]), ("gpt2", [2, 5, 0, 2]), ("bert", [2, 5, 0, 2])]
)
def test_an_exported_model_with_eager_attention_has_only_whole_ops(name, counts, cpu):
    model, arguments = build(name, "cpu")
    model.set_attn_implementation("eager")
    model.config.use_cache = False
    model = FirstResult(model)
    given, length = arguments(2, 9), torch.export.Dim("length", max=64)
    dynamic = {key: {1: length} for key in given}
    exported = torch.export.export(model, (), given, dynamic_shapes=dynamic)
    program, given = legato.torch.load(exported, "reference"), arguments(2, 13)
    ours = program(**{key: x.numpy() for key, x in given.items()})
    assert_agree(torch.from_dlpack(ours), model(**given))
    assert [ops_of(program).count(op) for op in WHOLE] == counts


def test_in_fp16_the_attention_is_flashattention_on_a_gpu():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return (scores(q, k) / 8).masked_fill(mask, -math.inf).softmax(-1) @ v

    qkv = [torch.randn(2, 4, 256, 64).half() for _ in range(3)]
    exported = torch.export.export(Attention(), (*qkv, torch.zeros(256, 256, dtype=torch.bool)))
    report = legato.torch.load(exported, target="sm_90").explain()
    assert "attention" in [kernel.name for kernel in report.kernels]
