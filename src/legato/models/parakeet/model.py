"""Parakeet's features, FastConformer encoder and heads. Modules have transformers' names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.generation import ctc, transducer
from legato.generation.emissions import Emissions
from legato.generation.hotwords import Trie
from legato.models.layers.conformer import ConformerBlock, relative_positions
from legato.models.layers.mlp import ACTIVATIONS
from legato.models.layers.padding import Augment, masked, moments
from legato.models.parakeet.config import HOP_LENGTH, Config, EncoderConfig, TransducerConfig
from legato.speech.frames import SAMPLE_RATE

_LOG_GUARD, _DEVIATION_GUARD = 2**-24, 1e-5


def features(config: EncoderConfig, audio: Array, samples: Array) -> tuple[Array, Array]:
    """Log-mel as [batch, mels, frames], with each band of each row normalised, and its lengths."""
    emphasised = audio - config.preemphasis * lg.pad(audio, [(0, 0), (1, 0)])[:, :-1]
    energies = lg.signal.log_mel(
        masked(emphasised, samples, axis=1),
        lg.signal.mel_filters(SAMPLE_RATE, config.n_fft, config.num_mel_bins),
        config.n_fft,
        HOP_LENGTH,
        win_length=config.win_length,
        window=np.hanning(config.win_length).astype(np.float32),
        pad_mode="constant",
        floor=0,
        log=None,
    )
    levels, lengths = lg.log(energies[..., :-1] + _LOG_GUARD), samples // HOP_LENGTH
    mean, variance = moments(levels, lengths, correction=1)
    normalised = (levels - mean) / (lg.sqrt(variance) + _DEVIATION_GUARD)
    return masked(normalised, lengths, axis=2), lengths


class Subsampling(nn.Module):
    """Each stage halves time and the mel bands. After the first they are depthwise separable."""

    def __init__(self, config: EncoderConfig) -> None:
        channels, size = config.subsampling_conv_channels, config.subsampling_conv_kernel_size
        # The checkpoint numbers the activations too, and None has their places.
        layers = [nn.Conv2d(1, channels, size, 2, size // 2), None]
        for _ in range(config.subsampling_factor.bit_length() - 2):
            depthwise = nn.Conv2d(channels, channels, size, 2, size // 2, groups=channels)
            layers += depthwise, nn.Conv2d(channels, channels, 1), None
        self.layers, self.activation = layers, ACTIVATIONS[config.subsampler_hidden_act]
        bands = config.num_mel_bins // config.subsampling_factor
        self.linear = nn.Linear(channels * bands, config.hidden_size)

    def __call__(self, x: Array, lengths: Array) -> tuple[Array, Array]:
        x = x.mT[:, None]
        for layer in self.layers:
            if layer is None:
                lengths = (lengths + 1) // 2
                x = masked(self.activation(x), lengths, axis=2)
            else:
                x = layer(x)
        batch, channels, time, bands = x.shape
        return self.linear(x.transpose(0, 2, 1, 3).reshape(batch, time, channels * bands)), lengths


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        self.config = config
        self.subsampling = Subsampling(config)
        self.layers = [
            ConformerBlock(
                config.hidden_size,
                config.num_attention_heads,
                config.intermediate_size,
                config.conv_kernel_size,
                ACTIVATIONS[config.hidden_act],
                linear_bias=config.attention_bias,
                convolution_bias=config.convolution_bias,
            )
            for _ in range(config.num_hidden_layers)
        ]

    def __call__(
        self, audio: Array, samples: Array, augment: Augment = None
    ) -> tuple[Array, Array]:
        """The last hidden state of `audio` [batch, time], and each row's number of frames."""
        config, dtype = self.config, self.subsampling.linear.weight.dtype
        x, lengths = features(config, audio, samples)
        x = masked(augment(x.mT, lengths).mT, lengths, axis=2) if augment else x
        x, lengths = self.subsampling(x.astype(dtype), lengths)
        # Trained models reach 200,000 here, which is beyond fp16.
        x = x.astype(lg.float32) * config.hidden_size**0.5 if config.scale_input else x
        positions = relative_positions(x.shape[1], config.hidden_size).astype(dtype)
        for layer in self.layers:
            x = layer(x, positions, lengths)
        return x, lengths


class _Parakeet(nn.Module):
    def __init__(self, config: Config) -> None:
        self.encoder = Encoder(config.encoder)
        self.blank, self.vocab_size = config.blank, config.vocab_size
        self.frame_samples = HOP_LENGTH * config.encoder.subsampling_factor
        self.heads = config.encoder.num_attention_heads
        first_stage = config.encoder.subsampling_conv_channels * config.encoder.num_mel_bins / 4
        self.elements_per_sample = 2 * first_stage / HOP_LENGTH


class ParakeetForCTC(_Parakeet):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.ctc_head = nn.Conv1d(config.encoder.hidden_size, config.vocab_size, 1)

    def logits(self, audio: Array, samples: Array, augment: Augment = None) -> tuple[Array, Array]:
        encoded, lengths = self.encoder(audio, samples, augment)
        return self.ctc_head(encoded.mT).mT, lengths

    def __call__(self, audio: Array, samples: Array, trie: Trie | None) -> Emissions:
        return ctc.decode(*self.logits(audio, samples), self.blank, trie)


class PredictionNetwork(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, num_layers: int) -> None:
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.lstm = nn.LSTM(hidden_size, hidden_size, num_layers)
        self.decoder_projector = nn.Linear(hidden_size, hidden_size)

    def __call__(self, tokens: Array, state: Any) -> tuple[Array, Any]:
        """One step. `state` has each layer's `h` and `c`."""
        x, following = self.embedding(tokens), []
        zeros = lg.zeros_like(x), lg.zeros_like(x, dtype=lg.float32)
        for layer, (h, c) in enumerate(state or [zeros] * self.lstm.num_layers):
            gates = self._project("ih", layer, x) + self._project("hh", layer, h)
            i, f, g, o = lg.unstack(gates.reshape(x.shape[0], 4, x.shape[1]), axis=1)
            c = nn.sigmoid(f) * c + nn.sigmoid(i) * lg.tanh(g)
            x = (nn.sigmoid(o) * lg.tanh(c)).astype(x.dtype)
            following.append((x, c))
        return self.decoder_projector(x), following

    def _project(self, kind: str, layer: int, x: Array) -> Array:
        weights = (getattr(self.lstm, f"{name}_{kind}_l{layer}") for name in ("weight", "bias"))
        return nn.linear(x, *weights).astype(lg.float32)


class JointNetwork(nn.Module):
    def __init__(self, config: TransducerConfig, outputs: int) -> None:
        self.activation = ACTIVATIONS[config.hidden_act]
        self.head = nn.Linear(config.decoder_hidden_size, outputs)

    def __call__(self, encoded: Array, predicted: Array) -> Array:
        return self.head(self.activation(encoded + predicted))


class ParakeetTransducer(_Parakeet):
    """An RNN-T or, if it has durations, a token-and-duration transducer (TDT)."""

    def __init__(self, config: Config, head: TransducerConfig) -> None:
        super().__init__(config)
        width = head.decoder_hidden_size
        self.durations: Sequence[int] = head.durations
        self.max_symbols = head.max_symbols_per_step
        self.encoder_projector = nn.Linear(config.encoder.hidden_size, width)
        self.decoder = PredictionNetwork(config.vocab_size, width, head.num_decoder_layers)
        self.joint = JointNetwork(head, config.vocab_size + len(head.durations))

    def __call__(self, audio: Array, samples: Array, trie: Trie | None) -> Emissions:
        encoded, lengths = self.encoder(audio, samples)
        return transducer.decode(self, self.encoder_projector(encoded), lengths, trie)

    def predict(self, tokens: Array, state: Any) -> tuple[Array, Any]:
        return self.decoder(tokens, state)

    def join(self, encoded: Array, predicted: Array) -> tuple[Array, Array]:
        logits = self.joint(encoded, predicted)
        return logits[..., : self.vocab_size], logits[..., self.vocab_size :]
