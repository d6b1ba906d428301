"""The sizes of published speech and language models, and ways to draw the ones that vary."""

import math
import random

from benchmarks.sweep.problem import BF16, FP16, FP32

#: Hidden and intermediate sizes.
SPEECH_WIDTHS = [
    (144, 576),  # Conformer S
    (176, 704),  # NeMo's small Conformer
    (192, 768),  # VITS
    (256, 2048),  # ESPnet
    (288, 1152),  # Moonshine
    (384, 1536),  # Whisper tiny, MiniLM
    (512, 2048),
    (768, 3072),  # wav2vec2, BERT
    (1024, 4096),  # Parakeet
    (1280, 5120),  # Whisper large
]
LANGUAGE_WIDTHS = [
    (576, 1536),  # SmolLM2
    (896, 4864),  # Qwen2.5-0.5B
    (1024, 3072),  # Qwen3-0.6B
    (1152, 6912),  # Gemma 3 1B
    (1536, 8960),  # Qwen2.5-1.5B
    (2048, 8192),  # Llama-3.2-1B
    (2560, 9728),  # Qwen3-4B
    (3584, 18944),  # Qwen2.5-7B
    (4096, 11008),  # Llama 2
    (4096, 14336),  # Llama-3.1-8B
]
WIDTHS = SPEECH_WIDTHS + LANGUAGE_WIDTHS
#: Characters and word pieces with a blank, and codebooks.
SMALL_VOCABULARIES = [29, 32, 129, 500, 1024, 1025, 2048, 4097, 5000, 8193]
LARGE_VOCABULARIES = [30522, 32000, 49152, 50257, 51865, 51866, 128256, 151936, 262144]
VOCABULARIES = SMALL_VOCABULARIES + LARGE_VOCABULARIES


class Picker(random.Random):
    def size(self, least, most):
        """Uniform in its logarithm. Half are powers of two, and the others anything."""
        size = math.exp(self.uniform(math.log(least), math.log(most)))
        if self.chance(0.5):
            size = 2 ** round(math.log2(size))
        return min(max(round(size), least), most)

    def chance(self, probability):
        return self.random() < probability

    def dtype(self, float32=0.25):
        return FP32 if self.chance(float32) else self.choice([FP16, BF16])

    def backward(self):
        return self.chance(0.3)

    def batch(self, most=64):
        return self.size(1, most)

    def rows(self, backward=False):
        """Tokens or frames in a batch. Nobody trains on a handful."""
        return self.size(256 if backward else 1, 32768)

    def frames(self):
        return self.size(50, 3000)

    def width(self):
        return self.choice(WIDTHS)[0]
