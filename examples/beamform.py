"""Pick one talker out of the noise in a microphone array's recording, with an MVDR beamformer.

    python examples/beamform.py [AUDIO] [--noise START END] [--reference CHANNEL] [--output FOLDER]

AUDIO has a channel for each microphone, and no speech from START to END seconds. The array may have
any shape, but nothing may move. Without AUDIO, eight microphones hear a sample sentence in noise.

It writes before.wav and after.wav, and spectrograms.png with the first above the second. It needs
Pillow.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import legato as lg

WINDOW_SECONDS = 0.032
#: Diagonal loading, as a share of a microphone's power. More forgives more, and cancels less.
LOADING = 1e-3
#: The decades of power below the peak that the picture shows.
SHOWN_RANGE = 7
SPEED_OF_SOUND = 343.0


def adjoint(x):
    return x.mT.conj()


def covariances(spectra, mask):
    """[bins, microphones, microphones], over the frames of the mask, which may differ by bin."""
    return (spectra * mask) @ adjoint(spectra) / lg.sum(mask, axis=-1, keepdims=True)


def mvdr_weights(of_speech, of_noise, reference):
    """[bins, microphones, 1], which keep the talker as the reference microphone hears them."""
    count = of_noise.shape[-1]
    power = lg.linalg.trace(of_noise + of_speech).real[:, None, None] / count
    noise_power = lg.linalg.trace(of_noise).real[:, None, None] / count
    # The loading also keeps the matrices regular if a microphone is dead or a band is silent.
    of_noise = of_noise + (LOADING * noise_power + 1e-7 * power + 1e-20) * lg.eye(count)

    # Where the noise is white, the talker's direction is the one with the most power.
    lower = lg.linalg.cholesky(of_noise)
    half = lg.linalg.solve_triangular(lower, of_speech, lower=True)
    whitened = lg.linalg.solve_triangular(lower, adjoint(half), lower=True)
    steering = lower @ lg.linalg.eigh(whitened).eigenvectors[..., -1:]

    weights = lg.linalg.solve(of_noise, steering)
    return weights * steering[:, reference, None].conj() / (adjoint(steering) @ weights)


@lg.jit(static_argnames=["n_fft", "reference"], dynamic={"waves": {1: "samples"}})
def beamform(waves, noise_start, noise_end, n_fft, reference):
    """From [microphones, samples] to one waveform. The noise's ends are in samples."""
    hop = n_fft // 4
    spectra = lg.moveaxis(lg.signal.stft(waves, n_fft, hop), 0, 1)
    centres = lg.arange(spectra.shape[-1]) * hop
    # A network that estimates a mask for each bin and frame would take the place of this line.
    is_noise = (centres >= noise_start) & (centres < noise_end - n_fft // 2)
    of_speech, of_noise = covariances(spectra, ~is_noise), covariances(spectra, is_noise)
    enhanced = adjoint(mvdr_weights(of_speech, of_noise, reference)) @ spectra
    return lg.signal.istft(enhanced[:, 0], n_fft, hop, length=waves.shape[1])


def simulate(lead_seconds, rate=16000, microphones=8, radius=0.05):
    """The speech and the noise at a circular array, each [microphones, samples], and their rate."""
    random = np.random.default_rng(0)
    sentence, _ = lg.audio.load(Path(__file__).parent / "sample.flac", rate)
    talker = np.pad(sentence, (round(lead_seconds * rate), rate // 4))
    frequencies = np.fft.rfftfreq(len(talker), 1 / rate)
    bearings = np.linspace(0, 2 * np.pi, microphones, endpoint=False)[:, None]

    def arriving(spectrum, degrees):
        delays = -radius * np.cos(bearings - np.radians(degrees)) / SPEED_OF_SOUND
        return np.fft.irfft(spectrum * np.exp(-2j * np.pi * frequencies * delays), len(talker))

    def rumble():
        white = np.fft.rfft(random.normal(size=len(talker)))
        return white * frequencies / (frequencies + 200) ** 1.5

    speech = arriving(np.fft.rfft(talker), 0)
    noise = sum(arriving(rumble(), degrees) for degrees in (80, 170, 265))
    noise = noise / noise.std() + 0.03 * random.normal(size=noise.shape)
    return speech, noise * sentence.std(), rate


def snr(wave, speech):
    """In decibels. Distortion of the speech counts as noise."""
    return 10 * np.log10(np.sum(speech**2) / np.sum((wave - speech) ** 2))


def picture(waves, n_fft):
    """One spectrogram above another, with the low frequencies of each at its foot."""
    power = np.abs(np.asarray(lg.signal.stft(waves, n_fft))) ** 2
    levels = np.log10(np.concatenate(power[:, ::-1]) + 1e-20)
    brightness = (1 + (levels - levels.max()) / SHOWN_RANGE).clip(0, 1)
    return Image.fromarray((255 * brightness).astype(np.uint8))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", nargs="?", type=Path)
    parser.add_argument(
        "--noise",
        nargs=2,
        type=float,
        default=[0, 1],
        metavar=("START", "END"),
        help="the seconds between which there is only noise (default: 0 1)",
    )
    parser.add_argument("--reference", type=int, default=0, help="the microphone to sound like")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder to write to")
    options = parser.parse_args()
    (start, end), reference, speech = options.noise, options.reference, None
    if not 0 <= start <= end - 4 * WINDOW_SECONDS < np.inf:
        parser.error(f"--noise needs a stretch of at least {4 * WINDOW_SECONDS} s")
    if options.audio:
        waves, rate = lg.audio.load(options.audio, mono=False)
    else:
        speech, noise, rate = simulate(end)
        waves = (speech + noise).astype(np.float32)
    if len(waves) < 2:
        parser.error(f"{options.audio} has one channel, and an array has at least two")
    if not 0 <= reference < len(waves):
        parser.error(f"--reference is a channel from 0 to {len(waves) - 1}")
    if not waves[reference].any():
        parser.error(f"channel {reference} is silent, so choose another with --reference")
    seconds = waves.shape[1] / rate
    if end > seconds or seconds - (end - start) < 4 * WINDOW_SECONDS:
        parser.error(f"--noise must lie within the {seconds:.1f} s, and leave some for the speech")
    options.output.mkdir(parents=True, exist_ok=True)

    n_fft = 2 ** round(np.log2(WINDOW_SECONDS * rate))
    before = waves[reference]
    after = np.asarray(beamform(waves, round(start * rate), round(end * rate), n_fft, reference))
    if speech is not None:
        ratios = snr(before, speech[reference]), snr(after, speech[reference])
        print("SNR: {:.1f} dB before, {:.1f} dB after".format(*ratios))
    lg.audio.save(options.output / "before.wav", before, rate)
    lg.audio.save(options.output / "after.wav", after, rate)
    picture(np.stack([before, after]), n_fft).save(options.output / "spectrograms.png")
    print(f"Wrote before.wav, after.wav and spectrograms.png in {options.output.resolve()}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, lg.Error) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None
