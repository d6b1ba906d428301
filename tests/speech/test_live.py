"""Live streams, with a model that reads its words off the samples, and with whisper-tiny."""

import gc
import itertools
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import legato as lg
from legato.speech.batcher import Batcher
from legato.speech.decoder import Hypothesis, Span
from legato.speech.frames import power, runs
from legato.speech.live.settling import Settling
from legato.speech.live.stream import LiveStream
from legato.speech.scheduler import Stage
from legato.speech.transcript import Word
from tests.speech.test_pipeline import Detector, name, speak
from tests.speech.voices import RATE, joined, music, noise, said, word_error_rate


class Model:
    """Its times are a little off in each window, and it gets wrong a word that is cut."""

    bytes_per_chunk, has_buckets = 1, False

    def __init__(self):
        self.batches, self.failures, self.gate = [], [], threading.Event()
        self.gate.set()
        self._stage = Stage(self._launch)

    def _launch(self, requests):
        self.gate.wait()
        if self.failures:
            raise self.failures.pop()
        self.batches.append(len(requests))
        return lambda: requests

    async def decode(self, request, tasks, pool):
        await tasks.submit(self._stage, request)
        frames, shift, words = request.samples.dense(), len(self.batches) % 3, []
        for a, b in runs(power(frames) > 0):
            text = name(round(frames[a, 2] * 2000)) if b < len(frames) else " um"
            words.append(Span(text, [], min(a + shift, b), b))
        return Hypothesis(phrases=[Span.of(words)] if words else [], language=None, avg_logprob=0)


def stream_of(model, batcher=None):
    return LiveStream(RATE, model, Detector(), batcher or Batcher("cpu"))


def spoken(count, seed=0):
    """A third of its words repeat the one before."""
    random = np.random.default_rng(seed)
    numbers = np.cumsum(random.random(count) > 0.3) % 200 + 1
    audio, _ = speak(
        numbers.tolist(), random.choice([2, 2, 5, 20, 700], count, p=[0.245] * 4 + [0.02])
    )
    return audio, "".join(map(name, numbers.tolist()))


def pushed(stream, audio, size, **options):
    pieces = (audio[n : n + size] for n in range(0, len(audio), size))
    return [x for piece in pieces for x in stream.push(piece, **options)] + stream.close()


def final_text(updates):
    return "".join(update.text for update in updates if update.is_final)


@pytest.mark.parametrize(
    ("size", "wait"), [(161, True), (1600, False), (33_333, True), (10**8, True)]
)
def test_every_word_is_final_once_however_the_samples_are_cut(size, wait):
    audio, text = spoken(120)
    updates = pushed(stream_of(Model()), audio, size, wait=wait)
    assert final_text(updates) == text and updates[-1].is_final
    words = [word for update in updates if update.is_final for word in update.words]
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(words))


def test_partial_text_comes_at_the_next_step_and_final_text_within_two_seconds():
    (audio, _), stream, delays = spoken(60), stream_of(Model()), ({}, {})
    for end in range(320, len(audio), 320):
        for update in stream.push(audio[end - 320 : end]):
            for word in update.words:
                delays[update.is_final].setdefault(word.end, end / RATE - word.end)
    assert max(delays[False].values()) <= 0.65 and max(delays[True].values()) < 1.8


def test_streams_share_batches_and_keep_their_own_text():
    model, batcher, cases = Model(), Batcher("cpu"), [spoken(20, seed) for seed in range(6)]
    streams = [stream_of(model, batcher) for _ in cases]
    model.gate.clear()
    for stream, (audio, _) in zip(streams, cases, strict=True):
        assert stream.push(audio[: 16 * RATE], wait=False) == []
    model.gate.set()
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda x, case: pushed(x, case[0][16 * RATE :], 4000), streams, cases)
    assert list(map(final_text, found)) == [text for _, text in cases]
    assert max(model.batches) >= 3


def test_memory_does_not_grow_with_a_streams_length():
    (audio, _), stream, held = spoken(100), stream_of(Model()), []
    tracemalloc.start()
    try:
        for _ in range(5):
            for piece in np.split(audio, [5, 20_000]):
                stream.push(piece)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held) < 2 * 2**20 < audio.nbytes


def test_bad_samples_and_a_failed_step_lose_nothing():
    (audio, text), model = spoken(12), Model()
    stream = stream_of(model)
    updates = stream.push(audio[:RATE])
    for bad in ([np.nan], [3000.0], np.zeros(5, np.int64), np.zeros((1, 1, 1)), "file.wav"):
        with pytest.raises((ValueError, TypeError)):
            stream.push(bad)
    model.failures.append(lg.OutOfMemoryError("full"))
    with pytest.raises(MemoryError):
        stream.push(audio[RATE:])
    assert final_text(updates + stream.close()) == text
    assert stream.close() == []
    with pytest.raises(ValueError, match="closed"):
        stream.push(audio)


def test_channels_in_opposite_phase_do_not_cancel():
    (audio, text), stream = spoken(12), stream_of(Model())
    pieces = np.split(np.stack([audio, -audio]), [1, 2, 5000], axis=1)
    assert final_text([x for piece in pieces for x in stream.push(piece)] + stream.close()) == text


def test_a_final_word_that_is_spelt_otherwise_later_is_not_taken_for_its_next_use():
    def words(text):
        return [Word(text=x, start=1 + n / 5, end=1.2 + n / 5) for n, x in enumerate(text.split())]

    for later in ("four two for me", "four for me"):
        settling = Settling(0.8)
        assert settling.split(words("for"), now=2.1) == (words("for"), [])
        assert [x.text for x in settling.split(words(later), now=9)[0]] == later.split()[1:]


def test_a_buffer_may_be_filled_again_as_soon_as_it_is_pushed():
    (audio, text), stream, buffer, updates = spoken(12), stream_of(Model()), np.empty(320, "f"), []
    for frame in audio.reshape(-1, 320):
        buffer[:] = frame
        updates += stream.push(buffer, wait=False)
    assert final_text(updates + stream.close()) == text


def test_whisper_follows_speech_at_another_rate_and_writes_nothing_for_noise_or_music(asr):
    clips = [said("en-us")[n] for n in (4, 7, 8)]
    audio = np.concatenate([noise(2, 0.01), joined(clips, 0.4), music(4)])
    twice = (np.repeat(audio, 2) * 20000).astype(np.int16)
    updates = pushed(asr.live(2 * RATE), twice, 4 * RATE)
    assert word_error_rate(final_text(updates), " ".join(clip.text for clip in clips)) < 0.15
    assert asr.live().close() == []


def test_an_option_that_a_live_stream_lacks_is_named(cpu_asr):
    with pytest.raises(TypeError, match="Whisper's live stream has no option 'channels'"):
        cpu_asr.live(channels="each")
