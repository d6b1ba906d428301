"""Whisper's windows from several threads, in batches that they join and leave."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import legato as lg
from legato.models import Whisper
from legato.models.whisper.runner import WhisperRunner
from tests.models.test_whisper import SPANISH, SPEECH, load, peer_tokens, tokens_of
from tests.support import WHISPER

ONCE = {"temperature": 0, "min_tokens": 1, "task": "translate"}


@pytest.fixture
def crowded(compiled_device):
    """A model that another thread is using, so that every small batch goes to the engine."""
    model = Whisper.load(WHISPER, lg.float32)
    sharing = model._programs._sharing
    sharing.pays = True
    with ThreadPoolExecutor(1) as pool, pool.submit(sharing.turn, 1).result():
        yield model
    for engine in sharing._engines.values():
        engine.join()
        assert engine._runner.states.arrays is None


@pytest.mark.parametrize("beams", [1, 5])
@pytest.mark.sampled(2)
def test_a_window_that_joins_a_running_batch_gets_the_tokens_of_transformers(
    crowded, beams, monkeypatch
):
    real, batches, late = WhisperRunner.decode, [], []

    def transcribe(audio):
        return crowded.transcribe(audio, beam_size=beams, **ONCE)

    def decode(runner, rows):
        batches.append([x.computed for x, _ in rows])
        if len(batches) == 1:
            late.append(pool.submit(transcribe, SPEECH))
            (engine,) = crowded._programs._sharing._engines.values()
            while not (engine._inbox or late[0].done()):
                os.sched_yield()
        return real(runner, rows)

    monkeypatch.setattr(WhisperRunner, "decode", decode)
    with ThreadPoolExecutor(1) as pool:
        results = transcribe(SPANISH), late[0].result()
    assert batches[:2] == [[0], [8, 0]]
    peers = {"task": "translate", "return_timestamps": True, "num_beams": beams}
    assert list(map(tokens_of, results)) == [peer_tokens(x, **peers) for x in (True, False)]


def test_a_shared_batch_gives_all_that_a_batch_alone_does(crowded, compiled_device):
    """A prompt, a draw, scores, languages and words."""
    options = {"initial_prompt": "Music.", "temperature": 0.4, "word_timestamps": True}
    audios, alone = [SPANISH, SPEECH, SPEECH[:20000]], load(compiled_device)
    for ours, wanted in zip(
        *(x.transcribe_many(audios, **options) for x in (crowded, alone)), strict=True
    ):
        assert (tokens_of(ours), ours.language) == (tokens_of(wanted), wanted.language)
        for a, b in zip(ours.segments, wanted.segments, strict=True):
            assert [(x.start, x.end) for x in a.words] == [(x.start, x.end) for x in b.words]
            assert a.avg_logprob == pytest.approx(b.avg_logprob, abs=1e-3)
            assert a.no_speech_prob == pytest.approx(b.no_speech_prob, abs=1e-3)


def test_a_window_that_is_preempted_starts_again(crowded, compiled_device, monkeypatch):
    real, starts = WhisperRunner.decode, []

    def decode(runner, rows):
        starts.extend(x for x, _ in rows if not x.computed)
        return real(runner, rows)

    def three_pages(runner, *arguments, make=WhisperRunner.__init__):
        make(runner, *arguments)
        runner.kv._least, runner.kv._is_fixed = 3, True

    monkeypatch.setattr(WhisperRunner, "decode", decode)
    monkeypatch.setattr(WhisperRunner, "__init__", three_pages)
    options = {**ONCE, "min_tokens": 40, "max_tokens": 40}
    ours, wanted = (
        list(x.transcribe_many([SPANISH, SPEECH], **options))
        for x in (crowded, load(compiled_device))
    )
    assert list(map(tokens_of, ours)) == list(map(tokens_of, wanted))
    assert len(starts) > 2


def test_only_the_small_batches_of_threads_that_overlap_are_shared(cpu):
    sharing = Whisper.load(WHISPER)._programs._sharing
    sharing.pays, turns = True, []
    first = sharing.turn(1)
    assert not (first.is_shared or sharing.turn(1).is_shared)

    def from_another_thread(windows):
        thread = threading.Thread(target=lambda: turns.append(sharing.turn(windows).is_shared))
        thread.start()
        thread.join()

    with first:
        from_another_thread(1)
        from_another_thread(16)
    from_another_thread(1)
    assert turns == [True, False, False]
