"""The steps between a recording and a model, with a model that reads tones as words.

A word is 0.4 s of a tone, and one sample of each frame says which.
"""

import itertools
import multiprocessing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from legato.speech import pipeline
from legato.speech.decoder import Hypothesis, Span
from legato.speech.frames import FRAME_RATE, FRAME_SAMPLES, power, runs
from legato.speech.recording import Options
from legato.speech.scheduler import Stage
from legato.speech.transcript import Transcript

WORD = 20


def name(number):
    return " " + "".join("bdfgklmnprstvz"[int(digit)] + "a" for digit in f"{number:03}")


def speak(numbers, pauses):
    """The samples, and the second at which each word starts. Pauses are in frames."""
    starts = np.cumsum(pauses) + WORD * np.arange(len(numbers))
    frames = np.zeros((starts[-1] + WORD + 5, FRAME_SAMPLES), np.float32)
    for number, start in zip(numbers, starts, strict=True):
        frames[start : start + WORD] = np.resize([0.5, -0.5], FRAME_SAMPLES)
        frames[start : start + WORD, 2] = number / 2000
    return frames.ravel(), (starts / FRAME_RATE).tolist()


class Detector:
    def launch(self, windows, pool):
        return lambda: [(power(x[a:b].dense()) > 0).astype(np.float32) for x, a, b in windows]


class Model:
    """`distort(words, request)` gives what it writes for the words that are there."""

    window, fill, bytes_per_chunk, has_buckets, language = 1500, 1400, 1, False, "en"
    temperatures, has_prompt, is_verbatim = (0, 0.5, 1), False, True
    no_speech_threshold, logprob_threshold = 0.6, -1

    def __init__(self, distort=lambda words, request: words, logprob=lambda request: -0.2):
        self.distort, self.logprob, self.batches = distort, logprob, []
        self.languages = {"en": 1}
        self._stage = Stage(lambda requests: self.batches.append(requests) or (lambda: requests))

    async def decode(self, request, tasks, pool):
        await tasks.submit(self._stage, request)
        frames = request.samples.dense()
        spans = runs(power(frames) > 0)
        words = [Span(name(round(frames[a, 2] * 2000)), [], a, b, 0.9) for a, b in spans]
        words = self.distort(words, request)
        return Hypothesis(
            phrases=[Span.of(words)] if words else [],
            language="en",
            languages=self.languages,
            language_track=[],
            avg_logprob=self.logprob(request),
            no_speech_prob=0,
            temperature=request.temperature,
            unheard_from=None,
            is_truncated=False,
            is_limited=False,
        )


def events(audios, model, size=8, device="cpu"):
    batching = pipeline.Batching(device, size, model.bytes_per_chunk)
    options = Options(16000, "auto", word_timestamps=True, timestamps=True)
    return pipeline.transcribe(audios, options, model, Detector(), batching, None)


def transcribe(audio, model):
    *_, (_, result) = events([audio], model)
    return result


def timed_words(result):
    return [(word.text, word.start) for segment in result.segments for word in segment.words]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([5, 5, 5, 5, 15, 40, 75, 400, 5950, 17000]), min_size=1, max_size=9),
    st.integers(1, 40),
)
def test_every_word_comes_once_at_its_time_whatever_the_pauses(pauses, run):
    pauses = [x for pause in pauses for x in (pause, *[6] * (run - 1))]
    audio, starts = speak(range(len(pauses)), pauses)
    result = transcribe(audio, Model())
    assert timed_words(result) == list(zip(map(name, itertools.count()), starts, strict=False))
    assert result.duration == audio.size / 16000
    for segment in result.segments:
        assert all(b.start - a.end <= 1.5 for a, b in itertools.pairwise(segment.words))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_chunks_fill_windows_and_share_batches_within_and_between_recordings(device):
    long, short = (speak(range(count), [6] * count)[0] for count in (900, 5))
    model = Model()
    found = [
        x for x in events([long, short, short], model, 8, device) if isinstance(x[1], Transcript)
    ]
    assert {number: len(result.text.split()) for number, result in found} == {0: 900, 1: 5, 2: 5}
    lengths = sorted(len(request.samples) for batch in model.batches for request in batch)
    assert [len(batch) for batch in model.batches] == [8, 8, 3]
    assert 1350 < lengths[3] <= lengths[-1] <= 1500


@pytest.mark.parametrize(("count", "batches"), [(8, [8]), (19, [19]), (40, [32, 8])])
def test_an_idle_gpu_starts_on_the_first_clips_before_the_others_are_read(count, batches):
    model, taken, heads = Model(), [], []
    launch = model._stage.launch

    def head_start(first):
        heads.append(len(taken))
        return lambda requests: launch([*first, *requests[len(first) :]])

    model._stage = Stage(launch, head_start=head_start)
    audios = (taken.append(n) or speak([n], [6])[0] for n in range(count))
    options = Options(16000, "auto", word_timestamps=True, timestamps=True)
    found = pipeline.transcribe(
        audios, options, model, None, pipeline.Batching("cuda", 32, 1), None
    )
    texts = {number: x.text for number, x in found if isinstance(x, Transcript)}
    assert texts == {n: name(n).strip() for n in range(count)}
    assert heads == [8]
    assert list(map(len, model.batches)) == batches


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_starts_threads_of_its_own():
    def work():
        assert len(list(events([speak([1], [6])[0]] * 3, Model()))) == 6

    work()
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_segments_come_long_before_the_end_has_been_read():
    model = Model()
    next(events([speak(np.arange(4000) % 1000, [6] * 4000)[0]], model, 4))
    assert len(model.batches) == 1


@pytest.mark.parametrize("lost", [slice(0, 6), slice(20, 26), slice(44, 50)], ids=str)
def test_speech_that_the_model_skips_is_heard_again(lost):
    def skip(words, request):
        return [x for x in words if len(words) < 30 or x not in words[lost]]

    audio, starts = speak(range(50), [6] * 50)
    assert [start for _, start in timed_words(transcribe(audio, Model(skip)))] == starts


@pytest.mark.parametrize("written", [lambda n: min(n, 3), lambda n: 1, lambda n: n + n // 4 * 60])
def test_repeats_are_counted_by_their_pauses_and_nothing_is_drawn(written):
    model = Model(
        lambda words, _: [words[min(n, len(words) - 1)] for n in range(written(len(words)))]
    )
    result = transcribe(speak([7] * 11, [20] * 11)[0], model)
    assert result.text.split() == [name(7).strip()] * 11
    assert {request.temperature for batch in model.batches for request in batch} == {0}


def test_parts_that_give_less_do_not_replace_the_whole():
    def distort(words, request):
        return words[:-6] if len(words) == 50 else words[:1]

    result = transcribe(speak(range(50), [6] * 50)[0], Model(distort))
    assert result.text == "".join(map(name, range(44))).strip()


@pytest.mark.parametrize(("believed", "temperature", "word"), [(1, 1, 9), (None, 0, 7)])
def test_a_loop_with_no_pause_takes_only_a_draw_that_the_model_believes(
    believed, temperature, word
):
    def distort(words, request):
        return [Span(name(9), [], 0, WORD, 0.9)] if request.temperature else words * 60

    model = Model(distort, lambda request: -0.2 if request.temperature in (0, believed) else -3)
    (segment,) = transcribe(speak([7], [0])[0], model).segments
    assert (segment.text, segment.temperature) == (name(word), temperature)


@pytest.mark.parametrize(("languages", "text"), [({}, name(7).strip()), ({"en": 0.5}, "")])
def test_a_loop_of_one_word_is_a_cry_only_if_the_model_doubts_its_language(languages, text):
    model = Model(lambda words, _: words * 60)
    model.languages = languages
    assert transcribe(speak([7], [0])[0], model).text == text


def test_the_limit_on_samples_is_on_each_and_not_on_their_frame():
    audio, _ = speak([1], [5])
    assert transcribe(audio * 199, Model()).segments
    audio[0] = 100.5
    assert "these reach 100.5" in str(transcribe(audio, Model()))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_one_clip_is_heard_without_asking_the_device_for_its_free_memory(device, monkeypatch):
    monkeypatch.delattr("legato.extend.free_memory")
    audio, starts = speak([1, 2], [5, 200])
    options, batching = Options(16000, "auto", True, True), pipeline.Batching(device, None, 1)
    *_, (_, result) = pipeline.transcribe([audio], options, Model(), None, batching, None)
    assert [text for text, _ in timed_words(result)] == [name(1), name(2)]
    assert np.allclose([start for _, start in timed_words(result)], starts, atol=0.05)
