"""wav2vec2, and what HuBERT and WavLM change in it. Modules have transformers' names."""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, nn
from legato.generation import ctc
from legato.generation.emissions import Emissions
from legato.generation.hotwords import Trie
from legato.models.layers.attention import MultiHeadAttention, split_heads
from legato.models.layers.conformer import BatchNorm
from legato.models.layers.mlp import ACTIVATIONS
from legato.models.layers.padding import Augment, masked, moments
from legato.models.wav2vec2.config import Config


def _normalised(x: Array, lengths: Array, eps: float) -> Array:
    """Over each row's own time, in float32."""
    mean, variance = moments(x, lengths)
    return (x.astype(lg.float32) - mean) * lg.rsqrt(variance + eps)


class InstanceNorm(nn.Module):
    """A group norm with a group for each channel."""

    def __init__(self, channels: int) -> None:
        self.weight: Any = lg.Spec([channels])
        self.bias: Any = lg.Spec([channels])

    def __call__(self, x: Array, lengths: Array) -> Array:
        y: Array = _normalised(x, lengths, 1e-5) * self.weight[:, None] + self.bias[:, None]
        return y.astype(x.dtype)


class ConvLayer(nn.Module):
    def __init__(self, config: Config, number: int) -> None:
        inputs, channels = (1, *config.conv_dim)[number : number + 2]
        size, stride = config.conv_kernel[number], config.conv_stride[number]
        self.conv = nn.Conv1d(inputs, channels, size, stride, bias=config.conv_bias)
        first_norm = None if number else InstanceNorm(channels)
        self.layer_norm = (
            nn.LayerNorm(channels) if config.feat_extract_norm == "layer" else first_norm
        )
        self.activation = ACTIVATIONS[config.feat_extract_activation]

    def __call__(self, x: Array, lengths: Array) -> tuple[Array, Array]:
        (size,), (stride,) = self.conv.kernel_size, self.conv.stride
        x, lengths = self.conv(x), lg.maximum((lengths - size) // stride + 1, 0)
        if isinstance(self.layer_norm, InstanceNorm):
            x = self.layer_norm(x, lengths)
        elif self.layer_norm:
            x = self.layer_norm(x.mT).mT
        return self.activation(x), lengths


class FeatureEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        self.conv_layers = [ConvLayer(config, n) for n in range(len(config.conv_dim))]

    def __call__(self, audio: Array, lengths: Array) -> tuple[Array, Array]:
        x = audio[:, None]
        for layer in self.conv_layers:
            x, lengths = layer(x, lengths)
        return x.mT, lengths


class FeatureProjection(nn.Module):
    def __init__(self, config: Config) -> None:
        norm = nn.LayerNorm(config.conv_dim[-1], config.layer_norm_eps)
        self.layer_norm = norm if config.feat_proj_layer_norm else None
        self.projection = nn.Linear(config.conv_dim[-1], config.hidden_size)

    def __call__(self, x: Array) -> Array:
        return self.projection(self.layer_norm(x) if self.layer_norm else x)


class WeightNormConv1d(nn.Module):
    """The weights of each tap have the direction `weight_v` and the norm `weight_g`."""

    def __init__(self, channels: int, size: int, groups: int) -> None:
        self.weight_g: Any = lg.Spec([1, 1, size])
        self.weight_v: Any = lg.Spec([channels, channels // groups, size])
        self.bias: Any = lg.Spec([channels])
        self.padding, self.groups = size // 2, groups

    def __call__(self, x: Array) -> Array:
        weight = nn.weight_norm(self.weight_v, self.weight_g, 2).astype(x.dtype)
        return nn.conv1d(x, weight, self.bias, padding=self.padding, groups=self.groups)


class PositionalConvolution(nn.Module):
    def __init__(self, config: Config) -> None:
        width, size = config.hidden_size, config.num_conv_pos_embeddings
        groups = config.num_conv_pos_embedding_groups
        self.batch_norm = BatchNorm(width) if config.conv_pos_batch_norm else None
        plain = nn.Conv1d(width, width, size, padding=size // 2, groups=groups)
        self.conv = plain if self.batch_norm else WeightNormConv1d(width, size, groups)
        self.activation = ACTIVATIONS[config.feat_extract_activation]

    def __call__(self, x: Array, lengths: Array) -> Array:
        h = masked(self.batch_norm(x.mT) if self.batch_norm else x.mT, lengths, axis=2)
        return self.activation(self.conv(h)[..., : x.shape[1]]).mT


class GatedRelativeAttention(MultiHeadAttention):
    """WavLM's: each query scales a bias by distance, which the first layer has for all."""

    def __init__(self, config: Config, is_first: bool) -> None:
        heads = config.num_attention_heads
        super().__init__(config.hidden_size, heads)
        self.gru_rel_pos_const: Any = lg.Spec([1, heads, 1, 1])
        self.gru_rel_pos_linear = nn.Linear(self.head_dim, 8)
        self.rel_attn_embed = nn.Embedding(config.num_buckets, heads) if is_first else None
        self.max_distance = config.max_bucket_distance

    def position_bias(self, frames: Any) -> Array | None:
        """[heads, queries, keys]. As in T5, far distances share buckets that grow in size."""
        if self.rel_attn_embed is None:
            return None
        half, time = self.rel_attn_embed.num_embeddings // 2, lg.arange(frames, dtype=lg.int32)
        exact, offset = half // 2, time - time[:, None]
        growth = lg.log(lg.maximum(abs(offset), exact) / exact) / math.log(
            self.max_distance / exact
        )
        far = lg.minimum((exact + growth * (half - exact)).astype(lg.int32), half - 1)
        buckets = lg.where(abs(offset) < exact, abs(offset), far) + lg.where(offset > 0, half, 0)
        return self.rel_attn_embed(buckets).transpose(2, 0, 1)

    def gate(self, x: Array) -> Array:
        scores = self.gru_rel_pos_linear(split_heads(x, self.num_heads))
        a, b = (nn.sigmoid(scores[..., n : n + 4].sum(-1, keepdims=True)) for n in (0, 4))
        gate: Array = a * (b * self.gru_rel_pos_const - 1) + 2
        return gate


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        self.intermediate_dense = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.output_dense = nn.Linear(config.intermediate_size, config.hidden_size)

    def __call__(self, x: Array) -> Array:
        return self.output_dense(self.activation(self.intermediate_dense(x)))


class EncoderLayer(nn.Module):
    def __init__(self, config: Config, is_first: bool) -> None:
        self.attention = (
            GatedRelativeAttention(config, is_first)
            if config.num_buckets
            else MultiHeadAttention(config.hidden_size, config.num_attention_heads)
        )
        self.layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.feed_forward = FeedForward(config)
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.is_pre_norm = config.do_stable_layer_norm

    def __call__(self, x: Array, lengths: Array, position_bias: Array | None) -> Array:
        if self.is_pre_norm:
            x = x + self._attend(self.layer_norm(x), lengths, position_bias)
            return x + self.feed_forward(self.final_layer_norm(x))
        x = self.layer_norm(x + self._attend(x, lengths, position_bias))
        return self.final_layer_norm(x + self.feed_forward(x))

    def _attend(self, x: Array, lengths: Array, bias: Array | None) -> Array:
        if isinstance(self.attention, GatedRelativeAttention) and bias is not None:
            bias = self.attention.gate(x) * bias
        return self.attention(x, self.attention.project_kv(x), kv_length=lengths, mask=bias)


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        self.pos_conv_embed = PositionalConvolution(config)
        self.layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layers = [EncoderLayer(config, not n) for n in range(config.num_hidden_layers)]
        self.is_pre_norm = config.do_stable_layer_norm

    def __call__(self, x: Array, lengths: Array) -> Array:
        x, first = x + self.pos_conv_embed(x, lengths), self.layers[0].attention
        x = x if self.is_pre_norm else self.layer_norm(x)
        bias = (
            first.position_bias(x.shape[1]) if isinstance(first, GatedRelativeAttention) else None
        )
        for layer in self.layers:
            x = layer(x, lengths, bias)
        return self.layer_norm(x) if self.is_pre_norm else x


class Wav2Vec2ForCTC(nn.Module):
    def __init__(self, config: Config) -> None:
        self.do_normalize, self.blank = config.do_normalize, config.pad_token_id
        self.feature_extractor = FeatureEncoder(config)
        self.feature_projection = FeatureProjection(config)
        self.encoder = Encoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.frame_samples, self.heads = config.frame_samples, config.num_attention_heads
        self.elements_per_sample = 2 * config.conv_dim[0] / config.conv_stride[0]

    def encode(self, audio: Array, samples: Array, augment: Augment = None) -> tuple[Array, Array]:
        """The last hidden state of `audio` [batch, time], and each row's number of frames."""
        audio = _normalised(audio, samples, 1e-7) if self.do_normalize else audio
        audio = masked(audio, samples, axis=1).astype(self.lm_head.weight.dtype)
        x, lengths = self.feature_extractor(audio, samples)
        x = self.feature_projection(x)
        return self.encoder(augment(x, lengths) if augment else x, lengths), lengths

    def logits(self, audio: Array, samples: Array, augment: Augment = None) -> tuple[Array, Array]:
        encoded, lengths = self.encode(audio, samples, augment)
        return self.lm_head(encoded), lengths

    def __call__(self, audio: Array, samples: Array, trie: Trie | None) -> Emissions:
        return ctc.decode(*self.logits(audio, samples), self.blank, trie)
