"""What a Whisper's config.json and preprocessor_config.json say."""

from __future__ import annotations

from dataclasses import dataclass

from legato.models.checkpoint import Checkpoint
from legato.models.layers.mlp import ACTIVATIONS
from legato.models.pretrained.features import MAX_MELS, feature_settings
from legato.models.settings import MAX_HEADS, MAX_LAYERS, MAX_VOCAB_SIZE
from legato.models.whisper.window import WINDOW_FRAMES, WINDOW_SAMPLES
from legato.speech.frames import SAMPLE_RATE

_MAX_TARGET_POSITIONS = 2**16
# The longest prompt has five special tokens, and half of the positions for its text.
_MIN_TARGET_POSITIONS = 16
# The median's code grows with the square of its width.
_MAX_MEDIAN_WIDTH = 31
#: The only features that `whisper_log_mel` makes.
_FEATURES = {
    "chunk_length": WINDOW_SAMPLES // SAMPLE_RATE,
    "hop_length": 160,
    "n_fft": 400,
    "dither": 0,
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Named as in the file."""

    vocab_size: int
    num_mel_bins: int
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    max_target_positions: int
    activation_function: str
    median_filter_width: int
    tie_word_embeddings: bool

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Config:
        settings = checkpoint.config
        if (family := settings.text("model_type")) != "whisper":
            raise settings.invalid(f"model_type says it is a {family}, not a Whisper")
        settings.require({"max_source_positions": WINDOW_FRAMES, "is_encoder_decoder": True})

        # transformers lets these general names override Whisper's own.
        hidden_size = settings.size("hidden_size", settings.size("d_model", 384))
        layers = settings.size("encoder_layers", 4, MAX_LAYERS)
        heads = settings.size("encoder_attention_heads", 6, MAX_HEADS)
        for name in ("num_key_value_heads", "num_attention_heads"):
            heads = settings.size(name, heads, MAX_HEADS)
        config = cls(
            vocab_size=settings.size("vocab_size", 51865, MAX_VOCAB_SIZE),
            num_mel_bins=settings.size("num_mel_bins", 80, MAX_MELS),
            d_model=hidden_size,
            encoder_layers=settings.size("num_hidden_layers", layers, MAX_LAYERS),
            encoder_attention_heads=heads,
            encoder_ffn_dim=settings.size("encoder_ffn_dim", 1536),
            decoder_layers=settings.size("decoder_layers", 4, MAX_LAYERS),
            decoder_attention_heads=settings.size("decoder_attention_heads", 6, MAX_HEADS),
            decoder_ffn_dim=settings.size("decoder_ffn_dim", 1536),
            max_target_positions=settings.size("max_target_positions", 448, _MAX_TARGET_POSITIONS),
            activation_function=settings.choice("activation_function", "gelu", ACTIVATIONS),
            median_filter_width=settings.size("median_filter_width", 7, _MAX_MEDIAN_WIDTH),
            tie_word_embeddings=settings.flag("tie_word_embeddings", True),
        )
        for name in ("encoder_attention_heads", "decoder_attention_heads"):
            if hidden_size % getattr(config, name):
                raise settings.invalid(f"d_model, {hidden_size}, must be a multiple of {name}")
        if config.median_filter_width % 2 == 0:
            raise settings.invalid("median_filter_width must be odd")
        if config.max_target_positions < _MIN_TARGET_POSITIONS:
            raise settings.invalid(f"max_target_positions must be at least {_MIN_TARGET_POSITIONS}")
        features = feature_settings(checkpoint, "WhisperFeatureExtractor")
        features.require({**_FEATURES, "feature_size": config.num_mel_bins})
        return config
