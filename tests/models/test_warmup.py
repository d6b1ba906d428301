"""After `warmup()`, nothing is traced, planned or compiled, and results are as without it."""

import contextlib
import functools
import itertools
import queue

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.driver.context import Context
from legato.generation.storage import Storage
from legato.models import LanguageModel, Recognizer
from legato.models.whisper.decoding import Method
from legato.models.whisper.logit_filters import DecodeLimits
from legato.models.whisper.programs import Window
from legato.runtime.jit import Jitted
from legato.runtime.runner import Runner
from legato.speech.frames import FRAME_SAMPLES, Spliced
from legato.speech.staging import Inline
from legato.speech.transcript import Segment
from tests.models.test_whisper_folders import save_whisper
from tests.models.tiny_language import edit
from tests.models.tiny_speech import sound
from tests.speech.voices import words
from tests.support import SAMPLE, WHISPER

SENTENCE = lg.audio.load(SAMPLE, 16000)[0]
SCHEMA = {"type": "array", "items": {"enum": ["a b", 3, None]}, "minItems": 1, "maxItems": 4}


@contextlib.contextmanager
def nothing_compiles():
    """Every plan is made for a `Runner`, gcc runs only then, and a `Context` loads every cubin."""
    seen = []

    def spy(patch, owner, name):
        original = getattr(owner, name)

        def spied(*args, **kwargs):
            seen.append(f"{owner.__name__}.{name}: {args[1]!s:.300}")
            return original(*args, **kwargs)

        patch.setattr(owner, name, spied)

    with pytest.MonkeyPatch.context() as patch:
        spy(patch, Jitted, "_trace")
        spy(patch, Runner, "__init__")
        spy(patch, Context, "load")
        yield
    assert not seen


def test_a_warm_function_compiles_for_no_size_of_any_kind_of_argument(compiled_device):
    total = lg.jit(lambda x: x.sum(1), dynamic={"x": {0: "rows", 1: "columns"}})
    total(np.ones((2, 2), np.float32))
    total.compile(lg.Spec([2, 2], lg.int32))
    total.warmup()
    with nothing_compiles():
        for dtype in (np.float32, np.int32):
            for rows, columns in [(1, 1), (3, 100_001), (5000, 4)]:
                assert total(np.ones((rows, columns), dtype)).tolist() == [columns] * rows


def language_work(model):
    """The tokens of each row. The pools grow from the third call on."""
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 256, n).tolist() for n in random.integers(1, 200, 70)]
    drawn = {"temperature": 1.0, "seed": 3}
    results = [
        model.generate([prompts[0]], 12),
        model.generate([prompts[0], prompts[0] + [1, 2]], 12),
        model.generate(prompts[:20], 12, top_k=5, min_p=0.01, **drawn),
        model.generate(prompts, 3),
        model.generate(prompts[1:4], 12, repetition_penalty=1.5),
        model.generate(prompts[4:6], 30, json_schema=SCHEMA, top_p=0.9, **drawn),
    ]
    return [[row.tokens for row in result] for result in results]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.sampled(2)
def test_a_warm_language_model_compiles_nothing(family, saved, compiled_device, monkeypatch):
    model, cold = (LanguageModel.load(saved(family), lg.float32) for _ in range(2))
    check_language_model(model, cold, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("packs", [False, True])
def test_nor_does_one_that_pads_and_queues_ahead_as_on_a_gpu(packs, saved, monkeypatch):
    model, cold = (LanguageModel.load(saved("qwen3_5_text"), device="cpu") for _ in range(2))
    model._runner.is_async, model._runner.packs = True, packs
    check_language_model(model, cold, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "mamba", "mamba2"])
def test_nor_does_a_mixture_or_one_with_no_kv_cache(family, saved, compiled_device, monkeypatch):
    model, cold = (LanguageModel.load(saved(family), lg.float32) for _ in range(2))
    check_language_model(model, cold, monkeypatch)


@pytest.mark.slow
def test_nor_does_one_whose_checkpoint_has_a_penalty(folder, monkeypatch):
    edit(folder / "generation_config.json", repetition_penalty=1.3)
    model, cold = (LanguageModel.load(folder, device="cpu") for _ in range(2))
    check_language_model(model, cold, monkeypatch)


def check_language_model(model, cold, monkeypatch):
    model.warmup()
    with nothing_compiles():
        model.warmup()
        found = language_work(model)
        monkeypatch.setattr(Storage, "is_oversized", property(lambda self: self.capacity > 0))
        scored = model.generate("hello", 5, logprobs=2)
        model._engine.join()
        assert not model._runner.kv.capacity
        assert language_work(model) == found
        chat = [{"role": "user", "content": "hi"}]
        list(model.stream(chat, 5))
    assert found == language_work(cold)
    assert scored.tokens == cold.generate("hello", 5).tokens
    assert [len(x.top) for x in scored.logprobs] == [2] * 5


def submitted(asr, audios, **options):
    ends = [queue.SimpleQueue() for _ in audios]

    def tell(end, event):
        if not isinstance(event, Segment):
            end.put(event)

    for audio, end in zip(audios, ends, strict=True):
        asr.submit(audio, functools.partial(tell, end), **options)
    return [end.get() for end in ends]


def outline(transcripts):
    return [(x.language, [segment.tokens for segment in x.segments]) for x in transcripts]


def pcm(audio):
    return (np.clip(audio, -1, 1) * 32767).astype(np.int16)


def speak(asr, audio, **options):
    stream = asr.live(**options)
    for piece in np.array_split(audio, 2):
        stream.push(piece)
    stream.close()


@pytest.mark.parametrize("kind", ["parakeet_ctc", "parakeet_tdt", "wav2vec2"])
@pytest.mark.sampled(3)
def test_a_warm_frame_synchronous_model_compiles_nothing(kind, speech_peer, compiled_device):
    asr, cold = (Recognizer.load(speech_peer(kind).folder, lg.float32) for _ in range(2))
    check_frame_synchronous(asr, cold)


@pytest.mark.slow
def test_nor_does_one_with_the_row_buckets_of_a_gpu(speech_peer):
    asr, cold = (
        Recognizer.load(speech_peer("parakeet_tdt").folder, device="cpu") for _ in range(2)
    )
    asr._programs._on_gpu = True
    check_frame_synchronous(asr, cold)


def check_frame_synchronous(asr, cold):
    clips = [sound(seconds, n) for n, seconds in enumerate([0.1, 2.0137, 1.28, 9.0])]
    hotwords = [max(asr._pieces.texts, key=str.isalpha)]

    def work(asr):
        return [
            asr.transcribe(pcm(clips[1]), vad=False),
            asr.transcribe(clips[2], vad=False, hotwords=hotwords),
            *submitted(asr, clips, vad=False, hotwords=hotwords, word_timestamps=True),
            *asr.transcribe_many([clips[0]] * 70, 128, vad=False),
        ]

    asr.warmup(vad=False)
    with nothing_compiles():
        asr.warmup(vad=False)
        found = work(asr)
        speak(asr, clips[1], vad=False)
    assert outline(found) == outline(work(cold))


def test_a_warm_whisper_compiles_nothing(compiled_device):
    asr, cold = (Recognizer.load(WHISPER, lg.float32) for _ in range(2))
    sampled = {"language": "en", "temperature": 0.4, "hotwords": ["friends"]}
    asr.warmup()
    with nothing_compiles():
        asr.warmup()
        greedy = asr.transcribe(pcm(SENTENCE), "en", initial_prompt="Hello.", word_timestamps=True)
        drawn = submitted(asr, [SENTENCE], **sampled)
        asr.transcribe(SENTENCE, task="translate", timestamps=False, temperature=1, max_tokens=3)
        list(asr.transcribe_many([SENTENCE[:32000]] * 2, vad=False, max_tokens=3))
        speak(asr, SENTENCE[:32000])
    assert {"today", "friends"} <= {*words(greedy.text)}
    assert outline(drawn) == outline(submitted(cold, [SENTENCE], **sampled))


@pytest.mark.parametrize("beams", [1, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "compiled_device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_every_method_and_size_of_batch_finds_a_warm_program(beams, tmp_path, compiled_device):
    """On the CPU too, with the programs of a GPU."""
    edit(save_whisper(tmp_path) / "generation_config.json", num_beams=beams)
    asr = Recognizer.load(tmp_path)
    programs, prompt = asr._programs, asr._vocabulary.prompt("en", "transcribe", True)
    programs._on_gpu = True
    asr.warmup(vad=False)
    samples = Spliced((SENTENCE[: 10 * FRAME_SAMPLES].reshape(10, -1),))
    limits = DecodeLimits(0, len(prompt), len(prompt), len(prompt) + 2)
    with nothing_compiles():
        for timestamps, sampled, tracks in itertools.product([False, True], repeat=3):
            method = Method(timestamps, 1 if sampled else beams, sampled, tracks)
            window = Window(samples, None, prompt, limits, 0.5 * sampled)
            for count in (1, 2, 17, 65):
                launch = functools.partial(programs.launch, method, Inline())
                if count > 8:
                    launch = programs.head_start(method, Inline(), [window] * 8)
                answers = launch([window] * count)()
                assert [len(x.languages) > 1 for x in answers] == [tracks] * count
