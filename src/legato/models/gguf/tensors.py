"""A GGUF file's tensors under transformers' names, with what llama.cpp's converter did undone."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato.models.checkpoint import optional
from legato.models.gguf import blocks
from legato.models.gguf.architectures import ROPE_FACTORS
from legato.models.gguf.header import TensorInfo
from legato.models.pretrained.stored import QUANTIZED, Shapes, Stored, Tensor

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?([a-z_0-9]+)(?:\.(\d{1,9}))?(\.weight|\.bias|)")
_OUTSIDE_LAYERS = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
#: A tensor has the rows of those of its modules that the layer has, one after the other.
_MODULES = {
    "attn_norm": "input_layernorm norm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj linear_attn.in_proj_qkv",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv linear_attn.in_proj_z",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_up_exps": "mlp.experts.gate_proj mlp.experts.up_proj",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    "ssm_in": "mixer.in_proj",
    "ssm_x": "mixer.x_proj",
    "ssm_d": "mixer.D",
    "ssm_dt": "mixer.dt_proj mixer.dt_bias linear_attn.dt_bias",
    "ssm_a": "mixer.A_log linear_attn.A_log",
    "ssm_conv1d": "mixer.conv1d linear_attn.conv1d",
    "ssm_norm": "mixer.norm linear_attn.norm",
    "ssm_out": "mixer.out_proj linear_attn.out_proj",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_beta_alpha": "linear_attn.in_proj_b linear_attn.in_proj_a",
}
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": lg.bfloat16}


@dataclass(frozen=True)
class TensorReader:
    infos: Mapping[str, TensorInfo]
    #: Makes the error for a problem in a file.
    invalid: Callable[[str, object], lg.FileError]

    def floats(self, key: str) -> Tensor:
        info = self.infos[key]
        data = self._bytes(info)
        if info.type.name in _FLOATS:
            return data.view(_FLOATS[info.type.name])
        self._require_convertible(key)
        values: Tensor = optional("gguf").dequantize(data, info.type)
        return values

    def stored(
        self, config: Mapping[str, Any], shapes: Shapes, dtype: Any
    ) -> Iterator[tuple[str, Stored]]:
        """The weights of a model with these `shapes`. A tensor that it would not use is refused."""
        for key, info in self.infos.items():
            match = _NAME.fullmatch(key)
            if key == ROPE_FACTORS or _predicts_further(key, config):
                continue
            targets = _targets(match, shapes) if match else {}
            if not targets:
                problem = f"the model that its metadata describes has no place for {key!r:.80}"
                raise self.invalid(info.path.name, problem)
            first = next(iter(targets.values()))
            axis = int(key.endswith("_exps.weight"))
            ends = list(itertools.accumulate(shape[axis] for shape in targets.values()))
            whole = (*first[:axis], ends[-1], *first[axis + 1 :])
            if _squeezed(info.shape) != _squeezed(whole) and not _is_grouped_norm(key, info, whole):
                problem = f"{key} is {list(info.shape)}, but its metadata implies {list(whole)}"
                raise self.invalid(info.path.name, problem)
            self._require_convertible(key)
            for (name, shape), end in zip(targets.items(), ends, strict=True):
                rows, columns = _order(config, name, shape)
                rows = slice(end - shape[axis], end) if rows is None else rows + end - shape[0]
                index = (*[slice(None)] * axis, rows)
                is_packed = info.type.name in blocks.PACKED and len(info.shape) > 1
                if is_packed and info.shape == whole and _keeps_groups(columns, config):
                    read = functools.partial(self._packed, info, index, columns, dtype)
                    yield name, Stored(info.path.name, shape, QUANTIZED, read)
                else:
                    read = functools.partial(self._plain, key, whole, index, columns, name, config)
                    yield name, Stored(info.path.name, shape, "F32", read)

    def _bytes(self, info: TensorInfo) -> Tensor:
        return info.read(functools.partial(self.invalid, info.path.name))

    def _require_convertible(self, key: str) -> None:
        gguf, info = optional("gguf"), self.infos[key]
        if info.type.name not in _FLOATS and info.type.name not in blocks.PACKED:
            try:
                gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[info.type][1], np.uint8), info.type)
            except NotImplementedError:
                problem = f"{key} is {info.type.name}, which the gguf package cannot convert"
                raise self.invalid(info.path.name, problem) from None

    def _packed(self, info: TensorInfo, index: Any, columns: Tensor | None, dtype: Any) -> Any:
        block_bytes = optional("gguf").GGML_QUANT_SIZES[info.type][1]
        rows = self._bytes(info)[index]
        return blocks.repacked(rows, info.type.name, block_bytes, dtype, columns)

    def _plain(
        self,
        key: str,
        shape: tuple[int, ...],
        index: Any,
        columns: Tensor | None,
        name: str,
        config: Mapping[str, Any],
    ) -> Tensor:
        values = self.floats(key).reshape(shape)[index]
        if name.endswith("A_log"):
            if not (values < 0).all():
                raise self.invalid(self.infos[key].path.name, f"{key} must be negative")
            return np.asarray(np.log(-values.astype(np.float64)))
        if _is_qwen3_5(config) and name.endswith("norm.weight") and "linear_attn" not in name:
            return np.asarray(values.astype(np.float32) - 1)
        return np.asarray(values if columns is None else values[:, columns])


def _predicts_further(key: str, config: Mapping[str, Any]) -> bool:
    first, match = config["num_hidden_layers"], re.match(r"blk\.(\d{1,9})\.", key)
    return bool(match and 0 <= int(match[1]) - first < config["num_nextn_predict_layers"])


def _targets(match: re.Match[str], shapes: Shapes) -> Shapes:
    layer, base, expert, suffix = match.groups()
    if expert:
        # Mixtral's first files have a tensor for each expert.
        projection = f"{base.removeprefix('ffn_')}_proj"
        stack = shapes.get(f"layers.{layer}.mlp.experts.{projection}")
        name = f"layers.{layer}.mlp.experts.{expert}.{projection}{suffix}"
        return {name: stack[1:]} if stack and int(expert) < stack[0] and suffix != ".bias" else {}
    if layer:
        modules = [f"layers.{layer}.{x}" for x in _MODULES.get(base, "").split()]
    else:
        modules = _OUTSIDE_LAYERS.get(base, "").split()
    return {x: shapes[x] for module in modules for x in (module + suffix, module) if x in shapes}


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_grouped_norm(key: str, info: TensorInfo, shape: tuple[int, ...]) -> bool:
    """Mamba-2's has a row for each group."""
    return key.endswith("ssm_norm.weight") and (math.prod(info.shape),) == shape


def _is_qwen3_5(config: Mapping[str, Any]) -> bool:
    return "linear_num_value_heads" in config


def _keeps_groups(columns: Tensor | None, config: Mapping[str, Any]) -> bool:
    return columns is None or config["linear_value_head_dim"] % blocks.MAX_GROUP_SIZE == 0


def _order(config: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Where the file has each of a weight's rows, and each of its columns. None if in order."""
    is_llama = config["model_type"] in ("llama", "mistral", "mixtral")
    if is_llama and (".q_proj." in name or ".k_proj." in name):
        # llama.cpp's RoPE turns neighbours, and transformers' the two halves of a head.
        return np.arange(shape[0]).reshape(-1, config["head_dim"] // 2, 2).mT.ravel(), None
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return None, None
    # Value heads that share a key head lie a whole set of key heads apart, and not side by side.
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if keys == values:
        return None, None
    size = 1 if shape[0] == values and "out_proj" not in name else config["linear_value_head_dim"]
    order = np.arange(values * size).reshape(-1, keys, size).swapaxes(0, 1).ravel()
    if "out_proj" in name:
        return None, order
    before = shape[0] - len(order)
    return np.concatenate([np.arange(before), before + order]), None
