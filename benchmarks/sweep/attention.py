"""Attention, against each backend of `scaled_dot_product_attention` that takes the shape."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import legato as lg
from benchmarks.sweep.problem import FP32, Peer, Problem, by, normal

BACKENDS = {
    "FlashAttention 2": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
#: Up to this many scores, storing them might be PyTorch's fastest way.
MAX_STORED = 1 << 26
#: Heads, heads of keys, and their size.
SPEECH_HEADS = [(h, h, d) for h, d in [(4, 36), (4, 44), (8, 36), (2, 96), (4, 64), (6, 64)]]
SPEECH_HEADS += [(h, h, d) for h, d in [(12, 32), (8, 64), (12, 64), (16, 80), (20, 64), (8, 128)]]
PLAIN_HEADS = [(12, 12, 64), (20, 20, 64), (32, 32, 80), (32, 32, 96), (32, 32, 128)]
GROUPED_HEADS = [(9, 3, 64), (14, 2, 64), (32, 8, 64), (16, 8, 128), (28, 4, 128), (32, 8, 128)]
GROUPED_HEADS += [(4, 1, 256), (8, 2, 256)]


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    queries: int
    keys: int

    def __str__(self):
        text = by(self.batch, self.heads, self.queries, self.head_dim)
        text += f", {self.keys} keys" * (self.keys != self.queries)
        return text + f", {self.kv_heads} KV heads" * (self.kv_heads != self.heads)

    @property
    def scores(self):
        return self.batch * self.heads * self.queries * self.keys


def _expanded(q, *others):
    groups = q.shape[1] // others[0].shape[1]
    return [x.repeat_interleave(groups, 1) if groups > 1 else x for x in others]


def _fused(backend, options, q, k, v, bias=None):
    shape = q.shape
    if shape[2] == 1 and bias is None:  # The heads of a group are queries of one head.
        q = q.view(*k.shape[:2], -1, shape[3])
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        k, v = _expanded(q, k, v)
    if spare := -shape[3] % (16 // q.itemsize):
        q, k, v = (F.pad(x, (0, spare)) for x in (q, k, v))
    with sdpa_kernel(backend):
        result = F.scaled_dot_product_attention(
            q, k, v, bias, scale=shape[3] ** -0.5, enable_gqa=q.shape[1] != k.shape[1], **options
        )
    return (result[..., : shape[3]] if spare else result).reshape(shape)


def _stored(drop, causal, q, k, v, bias=None):
    def grouped(x):
        return x.reshape(*k.shape[:2], -1, x.shape[3])

    scores = (grouped(q * q.shape[3] ** -0.5) @ k.mT).view(*q.shape[:3], -1)
    if bias is not None:
        scores = scores + bias
    if causal:
        places = torch.arange(q.shape[2], device=q.device)
        scores = scores.masked_fill(places[:, None] < places, -torch.inf)
    return (grouped(drop(scores.softmax(-1))) @ v).view(q.shape)


def _heads_inside(*tensors):
    """As a projection leaves them. FlashAttention's backward would copy any other layout."""
    return *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors[:3]), *tensors[3:]


def _peers(dtype, shape, causal, dropout):
    options = {"is_causal": causal, "dropout_p": dropout}
    layout = {"arrange": _heads_inside} if shape.queries > 1 else {}
    peers = [
        Peer(name, partial(_fused, backend, options), may_decline=True, **layout)
        for name, backend in BACKENDS.items()
    ]
    if shape.scores <= MAX_STORED:
        stored = partial(_stored, partial(F.dropout, p=dropout), causal)
        peers.append(Peer("stored scores", stored))
        if dtype == FP32:  # Its only fused backend is slow enough to lose.
            peers.append(Peer("stored scores, compiled", stored, is_compiled=True))
    return peers


def _reveal_dropout(rate, causal, forward, q, k, v):
    """With equal scores and rows of the identity as values, a result shows which keys were kept."""
    identity = torch.eye(k.shape[2], dtype=v.dtype, device=v.device)
    columns = F.pad(identity, (0, -k.shape[2] % v.shape[3])).split(v.shape[3], 1)
    shown = [forward(torch.zeros_like(q), k, x.expand_as(v)) > 0 for x in columns]
    kept = torch.cat(shown, -1)[..., : k.shape[2]]
    unmasked = torch.ones_like(kept).tril() if causal else torch.ones_like(kept)
    count = unmasked.count_nonzero().item()
    share = 1 - kept.count_nonzero().item() / count
    if abs(share - rate) > 6 * (rate / count) ** 0.5 + 1 / 256:
        raise SystemExit(f"it drops {share:.3f} of the scores, not {rate}")
    return partial(_stored, lambda weights: weights * kept / (1 - rate), causal)


def attention(dtype, shape, causal=False, bias=None, dropout=0.0, backward=False):
    """`bias` is the shape of what is added to the scores."""

    def ours(q, k, v, mask=None):
        random = {"dropout": dropout, "key": lg.random.key(0)} if dropout else {}
        return lg.nn.attention(q, k, v, mask=mask, causal=causal, **random)

    def reference(q, k, v, mask=None):
        if shape.scores <= MAX_STORED or dtype == FP32:
            return _stored(lambda weights: weights, causal, q, k, v, mask)
        return F.scaled_dot_product_attention(q, *_expanded(q, k, v), mask, is_causal=causal)

    keys = normal(shape.batch, shape.kv_heads, shape.keys, shape.head_dim)
    operands = [replace(keys, shape=(shape.batch, shape.heads, shape.queries, shape.head_dim))]
    operands += [keys, keys]
    if bias:  # A mask of padding is not learned.
        operands.append(normal(*bias, has_gradient=bias[2] > 1))
    details = ", causal" * causal + (f", bias {by(*bias)}" if bias else "")
    return Problem(
        f"attention {shape}{details}" + f", dropout {dropout}" * bool(dropout),
        dtype,
        operands,
        ours,
        _peers(dtype, shape, causal, dropout),
        backward,
        reference,
        partial(_reveal_dropout, dropout, causal) if dropout else None,
        flops=4 * shape.scores * shape.head_dim,
        elements=shape.scores * bool(dtype == FP32 or dropout or bias),
    )


def draw_encoder(pick):
    """Self-attention over frames, or a decoder's tokens attending to them."""
    keys = pick.frames()
    queries = pick.size(4, 448) if pick.chance(0.25) else keys
    shape = Shape(pick.batch(), *pick.choice(SPEECH_HEADS), queries, keys)
    return attention(pick.dtype(), shape, backward=pick.backward())


def _draw_prefill(heads, pick):
    tokens = pick.size(32, 8192)
    shape = Shape(pick.batch(16), *pick.choice(heads), tokens, tokens)
    return attention(pick.dtype(0.15), shape, causal=True, backward=pick.backward())


def _draw_decode(heads, pick):
    shape = Shape(pick.batch(128), *pick.choice(heads), 1, pick.size(64, 32768))
    return attention(pick.dtype(0.15), shape)


def draw_biased(pick):
    """Relative positions, for each clip or shared, or a mask of padding."""
    batch, heads, frames = pick.batch(32), pick.choice(SPEECH_HEADS), pick.size(50, 1500)
    square = heads[0], frames, frames
    bias = pick.choice([(batch, *square), (1, *square), (batch, 1, 1, frames)])
    shape = Shape(batch, *heads, frames, frames)
    return attention(pick.dtype(), shape, bias=bias, backward=pick.backward())


def draw_dropout(pick):
    frames = pick.size(50, 1500)
    shape = Shape(pick.batch(32), *pick.choice(SPEECH_HEADS), frames, frames)
    return attention(pick.dtype(), shape, pick.chance(0.3), dropout=0.1, backward=pick.chance(0.8))


KINDS = [
    draw_encoder,
    partial(_draw_decode, GROUPED_HEADS),
    draw_biased,
    partial(_draw_prefill, GROUPED_HEADS),
    draw_dropout,
    partial(_draw_decode, PLAIN_HEADS),
    partial(_draw_prefill, PLAIN_HEADS),
]
