"""FP8 weights and activations: single matmuls, and the prefill of a whole model."""

import torch

from benchmarks.models.generation import SHAPES, prompts
from benchmarks.models.language import random_model
from benchmarks.timing import Row, Work, in_turns, noise, nothing
from legato.ops.linalg.fp8_matmul import fp8_matmul

MODEL, PROMPT = "Llama-3.1-8B", 4096
#: M, N and K of that model's matmuls, for a chunk of a prefill.
SIZES = [(2048, 6144, 4096), (2048, 4096, 4096), (2048, 28672, 4096), (2048, 4096, 14336)]
E4M3_MAX = 448


def quantized(x):
    scales = x.float().abs().amax(dim=1, keepdim=True) / E4M3_MAX
    return (x / scales).to(torch.float8_e4m3fn), scales


def pytorch_matmul():
    quantize = torch.compile(quantized, dynamic=False)

    def matmul(x, qweight, scales):
        values, row_scales = quantize(x)
        return torch._scaled_mm(values, qweight.T, row_scales, scales[..., 0].T, out_dtype=x.dtype)

    return matmul


def matmul_rows():
    """Both sides quantise the activations by rows, and promote their sums."""
    torch.manual_seed(0)
    for m, n, k in SIZES:
        qweight, scales = quantized(noise(n, k))
        tensors = [noise(m, k, dtype=torch.bfloat16), qweight, scales[..., None]]
        work = Work(f"FP8 matmul, {m}×{n}×{k}", fp8_matmul, tensors)  # noqa: RUF001
        yield work.against("torch._scaled_mm", pytorch_matmul(), target=None, tolerance=2e-2)


def prefill_rows(settings=SHAPES[MODEL]):
    """The time to a first token. Each prompt is new, so none of it is cached."""
    models = [random_model(quantize, settings) for quantize in ("fp8", None)]
    sides = [(lambda x=x: x.generate(prompts(1, PROMPT + 1)[0], 1), nothing) for x in models]
    seconds = in_turns(sides, rounds=5, repeats=3)
    yield Row(
        f"Prefill of {PROMPT} tokens, {MODEL}'s shape, FP8", "legato in bfloat16", *seconds, 1.4
    )
