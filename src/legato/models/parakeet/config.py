"""What a Parakeet's config.json and the settings of its feature extractor say."""

from __future__ import annotations

from dataclasses import dataclass

from legato.models.checkpoint import Checkpoint
from legato.models.layers.mlp import ACTIVATIONS
from legato.models.pretrained.features import MAX_MELS, feature_settings
from legato.models.settings import (
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCAB_SIZE,
    Settings,
    is_integer,
    list_of,
)

MODEL_TYPES = "parakeet_ctc", "parakeet_rnnt", "parakeet_tdt"
HOP_LENGTH = 160
_MAX_KERNEL_SIZE, _MAX_N_FFT = 255, 8192
_MAX_SYMBOLS, _MAX_DURATIONS = 100, 64


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Named as in the files."""

    n_fft: int
    win_length: int
    preemphasis: float
    num_mel_bins: int
    subsampling_factor: int
    subsampling_conv_channels: int
    subsampling_conv_kernel_size: int
    subsampler_hidden_act: str
    scale_input: bool
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    conv_kernel_size: int
    hidden_act: str
    attention_bias: bool
    convolution_bias: bool

    @classmethod
    def read(cls, settings: Settings, features: Settings) -> EncoderConfig:
        # Here null turns it off.
        default_preemphasis = 0 if "preemphasis" in features.values else 0.97
        config = cls(
            n_fft=features.size("n_fft", 512, _MAX_N_FFT),
            win_length=features.size("win_length", 400, _MAX_N_FFT),
            preemphasis=features.number("preemphasis", default_preemphasis, above=-1),
            num_mel_bins=settings.size("num_mel_bins", 80, MAX_MELS),
            subsampling_factor=settings.get(
                "subsampling_factor",
                8,
                lambda x: type(x) is int and x in (2, 4, 8, 16),
                "2, 4, 8 or 16",
            ),
            subsampling_conv_channels=settings.size("subsampling_conv_channels", 256),
            subsampling_conv_kernel_size=_odd(settings, "subsampling_conv_kernel_size", 3),
            subsampler_hidden_act=settings.choice("subsampler_hidden_act", "relu", ACTIVATIONS),
            scale_input=settings.flag("scale_input", True),
            hidden_size=settings.size("hidden_size", 1024),
            num_hidden_layers=settings.size("num_hidden_layers", 24, MAX_LAYERS),
            num_attention_heads=settings.size("num_attention_heads", 8, MAX_HEADS),
            intermediate_size=settings.size("intermediate_size", 4096),
            conv_kernel_size=_odd(settings, "conv_kernel_size", 9),
            hidden_act=settings.choice("hidden_act", "silu", ACTIVATIONS),
            attention_bias=settings.flag("attention_bias", True),
            convolution_bias=settings.flag("convolution_bias", True),
        )
        width, heads = config.hidden_size, config.num_attention_heads
        if width % heads or width % 2:
            raise settings.invalid(
                "hidden_size must be even, and a multiple of num_attention_heads"
            )
        if config.num_mel_bins % config.subsampling_factor:
            raise settings.invalid("num_mel_bins must be a multiple of subsampling_factor")
        if config.n_fft % 2 or config.n_fft < max(config.win_length, HOP_LENGTH):
            raise features.invalid("n_fft must be even, and at least win_length and hop_length")
        settings.require({"subsampling_conv_stride": 2, "head_dim": width // heads})
        features.require({"feature_size": config.num_mel_bins, "hop_length": HOP_LENGTH})
        return config


@dataclass(frozen=True, kw_only=True)
class TransducerConfig:
    decoder_hidden_size: int
    num_decoder_layers: int
    hidden_act: str
    max_symbols_per_step: int
    #: An RNN-T has none.
    durations: tuple[int, ...]

    @classmethod
    def read(cls, settings: Settings, has_durations: bool) -> TransducerConfig:
        are_frames = list_of(lambda x: is_integer(x, 0, _MAX_DURATIONS))
        durations = settings.get(
            "durations",
            range(5),
            lambda x: are_frames(x) and 0 < len(x) <= _MAX_DURATIONS,
            f"a list of up to {_MAX_DURATIONS} integers from 0 to {_MAX_DURATIONS}",
        )
        return cls(
            decoder_hidden_size=settings.size("decoder_hidden_size", 640),
            num_decoder_layers=settings.size("num_decoder_layers", 2, MAX_LAYERS),
            hidden_act=settings.choice("hidden_act", "relu", ACTIVATIONS),
            max_symbols_per_step=settings.size("max_symbols_per_step", 10, _MAX_SYMBOLS),
            durations=tuple(durations) if has_durations else (),
        )


@dataclass(frozen=True, kw_only=True)
class Config:
    encoder: EncoderConfig
    #: None for a CTC model.
    transducer: TransducerConfig | None
    vocab_size: int
    blank: int

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Config:
        settings = checkpoint.config
        if (family := settings.text("model_type")) not in MODEL_TYPES:
            raise settings.invalid(f"model_type says it is a {family}, not a Parakeet with a head")
        features = feature_settings(checkpoint, "ParakeetFeatureExtractor")
        is_ctc = family == "parakeet_ctc"
        size = settings.size("vocab_size", 1025 if is_ctc else 8193, MAX_VOCAB_SIZE)
        name, default = ("pad_token_id", 1024) if is_ctc else ("blank_token_id", 8192)
        if (blank := settings.count(name, default)) >= size:
            raise settings.invalid(f"{name}, {blank}, must be under vocab_size, {size}")
        return cls(
            encoder=EncoderConfig.read(settings.section("encoder_config"), features),
            transducer=None
            if is_ctc
            else TransducerConfig.read(settings, family == "parakeet_tdt"),
            vocab_size=size,
            blank=blank,
        )


def _odd(settings: Settings, name: str, default: int) -> int:
    if (size := settings.size(name, default, _MAX_KERNEL_SIZE)) % 2 == 0:
        raise settings.invalid(f"{name} must be odd")
    return size
