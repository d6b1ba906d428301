"""The settings of a speech model's feature extractor."""

from legato.models.checkpoint import Checkpoint
from legato.models.settings import Settings
from legato.speech.frames import SAMPLE_RATE

MAX_MELS = 1024


def feature_settings(checkpoint: Checkpoint, extractor: str) -> Settings:
    """They must be of the class `extractor`. A processor's own file comes first."""
    processor = checkpoint.settings("processor_config.json", required=False)
    name = next((x for x in ("feature_extractor", "audio_processor") if x in processor), None)
    file = "preprocessor_config.json"
    settings = processor.section(name) if name else checkpoint.settings(file, required=False)
    padding = {"padding_value": 0, "padding_side": "right"}
    settings.require({"feature_extractor_type": extractor, "sampling_rate": SAMPLE_RATE, **padding})
    return settings
