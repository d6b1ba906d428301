"""Mixtures of experts: steps of Qwen3-30B-A3B's shape, and the grouped GEMM beside PyTorch's."""

import torch

import legato as lg
from benchmarks.models.generation import prompts, step_seconds
from benchmarks.models.language import copy_rate, random_model
from benchmarks.timing import DEVICE, Row, Work, noise, wall

HIDDEN, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": INNER,
    "norm_topk_prob": True,
}
#: By batch: the least share of the copy rate.
STEP_TARGETS = {1: 0.55, 32: None}
CONTEXT, PREFILL = 128, 4096


def active_bytes(model, tokens):
    """The weights that so many tokens read, if each chooses its experts at random."""
    share = 1 - (1 - TOP_K / EXPERTS) ** tokens
    weights = model._model.state_dict()
    del weights["embed_tokens.weight"]
    return sum(
        x.size * x.dtype.itemsize * (share if ".experts." in name else 1)
        for name, x in weights.items()
    )


def model_rows():
    """It takes 61 GB of the GPU's memory."""
    rate, model = copy_rate(), random_model(settings=QWEN3_MOE)

    def row(work, tokens, seconds, target=None):
        nbytes = active_bytes(model, tokens)
        peer = f"its {nbytes / 1e9:.1f} GB of active weights at {rate / 1e12:.2f} TB/s"
        return Row(f"Qwen3-30B-A3B, {work}", peer, seconds, nbytes / rate, target)

    for batch, target in STEP_TARGETS.items():
        work = f"a step of batch {batch}, context {CONTEXT}"
        yield row(work, batch, step_seconds(model, batch, CONTEXT), target)
    seconds = wall(lambda: model.generate(prompts(1, PREFILL), 1), repeats=3, warmups=2)
    yield row(f"prefill of {PREFILL} tokens", PREFILL, seconds)


def _ours(x, weights, groups):
    return lg.nn.grouped_matmul(x[:, None], weights, groups)


def _our_gradients(x, weights, groups, cotangent):
    return list(lg.vjp(lambda x, w: _ours(x, w, groups), x, weights)[1](cotangent))


def _sorted(groups):
    ordered, order = groups.flatten().sort()
    experts = torch.arange(EXPERTS, device=DEVICE)
    return order, torch.searchsorted(ordered, experts, right=True, out_int32=True)


def _unsorted(rows, order):
    return torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (-1, TOP_K))


def _theirs(x, weights, groups):
    order, ends = _sorted(groups)
    return _unsorted(torch._grouped_mm(x[order // TOP_K], weights.mT, ends), order)


def _their_gradients(x, weights, groups, cotangent):
    order, ends = _sorted(groups)
    rows = cotangent.flatten(0, 1)[order]
    of_x = _unsorted(torch._grouped_mm(rows, weights, ends), order).sum(1)
    return [of_x, torch._grouped_mm(rows.T, x[order // TOP_K], ends)]


def gemm_rows():
    """Both sides start from rows in the order of their tokens, and end with them."""
    weights = noise(EXPERTS, 2 * INNER, HIDDEN, dtype=torch.bfloat16)
    peer, options = (
        "torch._grouped_mm, with its sort and gathers",
        {"target": None, "tolerance": 1e-2},
    )
    for tokens in (32, 512, PREFILL):
        x, groups = (
            noise(tokens, HIDDEN, dtype=torch.bfloat16),
            noise(tokens, EXPERTS).topk(TOP_K)[1],
        )
        name = f"grouped_matmul, {tokens} tokens to {TOP_K} of {list(weights.shape)}, bfloat16"
        work = Work(name, _ours, [x, weights, groups])
        yield work.against(peer, _theirs, **options)
    order, ends = _sorted(groups)
    rows = x[order // TOP_K]
    yield work.against(
        "torch._grouped_mm alone, on sorted rows",
        lambda *_: torch._grouped_mm(rows, weights.mT, ends),
        arrange=lambda result: _unsorted(result, order),
        **options,
    )
    cotangent = noise(tokens, TOP_K, 2 * INNER, dtype=torch.bfloat16)
    work = Work(f"{name}, gradients", _our_gradients, [x, weights, groups, cotangent])
    yield work.against(peer, _their_gradients, **options)
