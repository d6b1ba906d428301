"""legato's signal ops and delta rule, ready for a training loop. Batch and time are dynamic."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import legato as lg
from legato import Array, nn
from legato.torch.wrapping import Wrapped

# The delta rule has a quicker kernel for a fixed number of tokens up to this.
_FEW_TOKENS = 8
# What these say is of no use here, and changes no result.
_FLA_HINTS = {"cu_seqlens_cpu", "chunk_indices", "disable_recompute"}


def _rank(name: str, x: Any) -> int:
    if not isinstance(x, Tensor):
        raise lg.DTypeError(f"{name} takes tensors, not {type(x).__name__}")
    return int(x.ndim)


@functools.cache
def _over_waveforms(function: Any, names: str, rank: int, is_loss: bool = False) -> Wrapped:
    axes = {axis: f"batch{axis}" for axis in range(rank - 1)} | ({-1: "samples"} if rank else {})
    return Wrapped(function, dict.fromkeys(names, axes), is_loss)


def log_mel(x: Tensor, filters: Any, n_fft: int, hop_length: int, **options: Any) -> Tensor:
    """`lg.signal.log_mel` of a tensor, with the same options.

    `filters` and `window` may be tensors, which get gradients, or NumPy arrays, which are faster.
    """
    wrapped = _over_waveforms(lg.signal.log_mel, "x", _rank("log_mel", x))
    return wrapped(x, filters, n_fft, hop_length, **options)


def mel_loss(
    x: Tensor,
    y: Tensor,
    sample_rate: float,
    *,
    n_ffts: Sequence[int] = (32, 64, 128, 256, 512, 1024, 2048),
    n_mels: Sequence[int] = (5, 10, 20, 40, 80, 160, 320),
    reduction: str = "mean",
) -> Tensor:
    """`lg.signal.mel_loss` of two tensors.

    In float32 or wider, a mean or a sum computes its gradient along with it, so call it under
    `torch.no_grad()` if none is wanted.
    """
    rank = min(_rank("mel_loss", x), _rank("mel_loss", y))
    # In fp16 or bf16, a gradient computed before the loss is scaled could underflow.
    at_once = reduction != "none" and min(x.itemsize, y.itemsize) >= torch.float32.itemsize
    wrapped = _over_waveforms(lg.signal.mel_loss, "xy", rank, at_once)
    return wrapped(x, y, sample_rate, n_ffts=n_ffts, n_mels=n_mels, reduction=reduction)


def _delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Any, cu_seqlens: Any, options: Any
) -> tuple[Array, Array | None]:
    wide = lg.result_type(g, lg.float32)
    if options["A_log"] is not None:
        raw = g.astype(wide) + (0 if options["dt_bias"] is None else options["dt_bias"])
        g = -lg.exp(options["A_log"].astype(wide)) * nn.softplus(raw)
    if options["sigmoid_times"]:
        beta = options["sigmoid_times"] * nn.sigmoid(beta.astype(wide))
    transposed = options["state_v_first"]
    out, state = nn.gated_delta_rule(
        q,
        k,
        v,
        g=g,
        beta=beta,
        scale=options["scale"],
        initial_state=state.mT if transposed and state is not None else state,
        l2norm=options["l2norm"],
        cu_seqlens=cu_seqlens,
    )
    return out.astype(q.dtype), (state.mT if transposed else state) if options[
        "keep_state"
    ] else None


@functools.cache
def _over_tokens(packed: bool, few: bool) -> Wrapped:
    axes = ({} if packed else {0: "batch"}) | ({} if few else {1: "tokens"})
    others = {"state": {0: "sequences" if packed else "batch"}, "cu_seqlens": {0: "edges"}}
    return Wrapped(_delta_rule, dict.fromkeys(("q", "k", "v", "g", "beta"), axes) | others)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    **hints: Any,
) -> tuple[Tensor, Tensor | None]:
    """`lg.nn.gated_delta_rule`, with the arguments of FLA's `chunk_gated_delta_rule`.

    Gives the outputs, and the last state if `output_final_state` or else None. It ignores
    `cu_seqlens_cpu`, `chunk_indices` and `disable_recompute`, and refuses other `hints` if set.
    """
    for name in sorted(hints.keys() - _FLA_HINTS):
        if hints[name] is not None and hints[name] is not False:
            raise lg.ArgumentError(f"gated_delta_rule does not support {name}")
    if use_gate_in_kernel and A_log is None:
        raise lg.ArgumentError("gated_delta_rule: use_gate_in_kernel needs A_log")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise lg.ArgumentError(
            "gated_delta_rule: allow_neg_eigval needs use_beta_sigmoid_in_kernel"
        )
    if _rank("gated_delta_rule", q) != 4:
        raise lg.ShapeError(f"gated_delta_rule: q must be [B, T, H, K], not {list(q.shape)}")
    options = {
        "A_log": A_log if use_gate_in_kernel else None,
        "dt_bias": dt_bias if use_gate_in_kernel else None,
        "sigmoid_times": use_beta_sigmoid_in_kernel * (1 + allow_neg_eigval),
        "state_v_first": state_v_first,
        "scale": scale,
        "l2norm": use_qk_l2norm_in_kernel,
        "keep_state": output_final_state,
    }
    wrapped = _over_tokens(cu_seqlens is not None, q.shape[1] <= _FEW_TOKENS)
    out, state = wrapped(q, k, v, g, beta, initial_state, cu_seqlens, options)
    return out, state
