"""Recover a waveform from its log-mel spectrogram, by gradient descent on the samples.

    python examples/invert_mel.py [AUDIO] [--steps N] [--output FOLDER]

It writes recovered.wav, and spectrograms.png with the original above the recovered one. It needs
soundfile and Pillow.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

import legato as lg

RATE, N_FFT, HOP, MELS = 16000, 512, 128, 80
FILTERS = lg.signal.mel_filters(RATE, N_FFT, MELS)
#: The decades of power below the peak that the picture shows.
SHOWN_RANGE = 8


def features(wave):
    return lg.signal.log_mel(wave, FILTERS, N_FFT, HOP, floor=1e-8)


def loss(wave, target):
    """On the cube root of the power. On its logarithm, the silences would count for most."""
    return lg.nn.mse_loss(10 ** (features(wave) / 3), 10 ** (target / 3))


def recover(target, samples, steps):
    optimizer = lg.optim.adam(lg.optim.cosine_decay_schedule(0.01, steps))

    @lg.jit(donate_argnames=["wave", "state"])
    def step(wave, state, target):
        value, gradient = lg.value_and_grad(loss)(wave, target)
        updates, state = optimizer.update(gradient, state, wave)
        return lg.optim.apply_updates(wave, updates), state, value

    # Silence has no gradient, so the search starts from faint noise.
    wave = lg.asarray(np.random.default_rng(0).normal(0, 1e-3, samples), lg.float32)
    state = optimizer.init(wave)
    for number in range(1, steps + 1):
        wave, state, value = step(wave, state, target)
        if number in (1, steps) or number % 100 == 0:
            print(f"step {number}: loss {value.item():.6f}")
    return wave


def picture(*spectrograms):
    """One above another, with the low frequencies of each at its foot."""
    levels = np.concatenate([np.asarray(x)[::-1] for x in spectrograms])
    brightness = (1 + (levels - levels.max()) / SHOWN_RANGE).clip(0, 1)
    return Image.fromarray((255 * brightness).astype(np.uint8))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "audio", nargs="?", type=Path, default=Path(__file__).parent / "sample.flac"
    )
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder to write to")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("at least one step is needed")
    original, _ = lg.audio.load(options.audio, RATE)
    options.output.mkdir(parents=True, exist_ok=True)

    target = features(original)
    wave = recover(target, len(original), options.steps)
    with open(options.output / "recovered.wav", "wb") as file:
        soundfile.write(file, np.asarray(wave).clip(-1, 1), RATE)
    picture(target, features(wave)).save(options.output / "spectrograms.png")
    print(f"Wrote recovered.wav and spectrograms.png in {options.output.resolve()}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, lg.Error) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None
