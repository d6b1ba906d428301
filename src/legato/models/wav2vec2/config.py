"""What the config.json of a wav2vec2, HuBERT or WavLM says."""

from __future__ import annotations

import math
from dataclasses import dataclass

from legato.models.checkpoint import Checkpoint
from legato.models.layers.mlp import ACTIVATIONS
from legato.models.pretrained.features import feature_settings
from legato.models.settings import (
    MAX_HEADS,
    MAX_LAYERS,
    MAX_SIZE,
    MAX_VOCAB_SIZE,
    Settings,
    is_integer,
    list_of,
)
from legato.speech.frames import FRAME_SAMPLES

MODEL_TYPES = "wav2vec2", "hubert", "wavlm"
# In samples, for a frame and for what it is made of. Published models have 320 and 400.
_MIN_STRIDE, _MAX_SPAN = 20, 5 * FRAME_SAMPLES


@dataclass(frozen=True, kw_only=True)
class Config:
    """Named as in the files."""

    do_normalize: bool
    conv_dim: tuple[int, ...]
    conv_kernel: tuple[int, ...]
    conv_stride: tuple[int, ...]
    conv_bias: bool
    feat_extract_norm: str
    feat_extract_activation: str
    feat_proj_layer_norm: bool
    num_conv_pos_embeddings: int
    num_conv_pos_embedding_groups: int
    conv_pos_batch_norm: bool
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: str
    layer_norm_eps: float
    do_stable_layer_norm: bool
    #: Those of WavLM's relative positions. The others have no buckets.
    num_buckets: int
    max_bucket_distance: int
    vocab_size: int
    pad_token_id: int

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Config:
        settings = checkpoint.config
        if (family := settings.text("model_type")) not in MODEL_TYPES:
            raise settings.invalid(
                f"model_type says it is a {family}, not a wav2vec2, HuBERT or WavLM"
            )
        names = settings.get("architectures", [], list_of(lambda x: isinstance(x, str)), "names")
        if names and not any(name.endswith("ForCTC") for name in names):
            raise settings.invalid(f"a {names[0]:.80} has no CTC head, and so cannot transcribe")
        settings.require({"add_adapter": None, "adapter_attn_dim": None})
        features = feature_settings(checkpoint, "Wav2Vec2FeatureExtractor")
        features.require({"feature_size": 1})
        config = cls(
            do_normalize=features.flag("do_normalize", True),
            conv_dim=_sizes(settings, "conv_dim", [512] * 7),
            conv_kernel=_sizes(settings, "conv_kernel", [10, 3, 3, 3, 3, 2, 2]),
            conv_stride=_sizes(settings, "conv_stride", [5, 2, 2, 2, 2, 2, 2]),
            conv_bias=settings.flag("conv_bias"),
            feat_extract_norm=settings.choice("feat_extract_norm", "group", ("group", "layer")),
            feat_extract_activation=settings.choice("feat_extract_activation", "gelu", ACTIVATIONS),
            feat_proj_layer_norm=family != "hubert" or settings.flag("feat_proj_layer_norm", True),
            num_conv_pos_embeddings=settings.size("num_conv_pos_embeddings", 128),
            num_conv_pos_embedding_groups=settings.size("num_conv_pos_embedding_groups", 16),
            conv_pos_batch_norm=family == "hubert" and settings.flag("conv_pos_batch_norm"),
            hidden_size=settings.size("hidden_size", 768),
            num_hidden_layers=settings.size("num_hidden_layers", 12, MAX_LAYERS),
            num_attention_heads=settings.size("num_attention_heads", 12, MAX_HEADS),
            intermediate_size=settings.size("intermediate_size", 3072),
            hidden_act=settings.choice("hidden_act", "gelu", ACTIVATIONS),
            layer_norm_eps=settings.number("layer_norm_eps", 1e-5),
            do_stable_layer_norm=settings.flag("do_stable_layer_norm"),
            num_buckets=settings.size("num_buckets", 320) if family == "wavlm" else 0,
            max_bucket_distance=settings.size("max_bucket_distance", 800),
            vocab_size=settings.size("vocab_size", 32, MAX_VOCAB_SIZE),
            pad_token_id=settings.count("pad_token_id", 0),
        )
        if problem := config._problem():
            raise settings.invalid(problem)
        return config

    @property
    def frame_samples(self) -> int:
        return math.prod(self.conv_stride)

    def _problem(self) -> str | None:
        if len({*map(len, (self.conv_dim, self.conv_kernel, self.conv_stride))}) > 1:
            return "conv_dim, conv_kernel and conv_stride must be equally long"
        strides = (math.prod(self.conv_stride[:n]) for n in range(len(self.conv_stride)))
        span = 1 + sum((size - 1) * x for size, x in zip(self.conv_kernel, strides, strict=True))
        if self.frame_samples < _MIN_STRIDE or max(span, self.frame_samples) > _MAX_SPAN:
            return f"the convolutions must give frames of {_MIN_STRIDE} to {_MAX_SPAN} samples"
        for name in ("num_attention_heads", "num_conv_pos_embedding_groups"):
            if self.hidden_size % getattr(self, name):
                return f"hidden_size, {self.hidden_size}, must be a multiple of {name}"
        if self.num_buckets and not 1 <= self.num_buckets // 4 < self.max_bucket_distance:
            return "num_buckets must be at least 4, and under 4 times max_bucket_distance"
        return (
            None if self.pad_token_id < self.vocab_size else "pad_token_id must be under vocab_size"
        )


def _sizes(settings: Settings, name: str, default: list[int]) -> tuple[int, ...]:
    are_sizes = list_of(lambda x: is_integer(x, 1, MAX_SIZE))
    wanted = f"a list of up to {MAX_LAYERS} positive integers"
    return tuple(
        settings.get(name, default, lambda x: are_sizes(x) and 0 < len(x) <= MAX_LAYERS, wanted)
    )
