"""The recognisers take `quantize`, and still hear what was said."""

import difflib

import pytest

import legato as lg
from legato.models import Recognizer, recognizer_quantization
from tests.models.tiny_speech import sound
from tests.speech.voices import word_error_rate
from tests.support import ROOT

WHISPER = "openai/whisper-tiny"


def weight_bytes(recognizer):
    arrays = {id(x): x for x in lg.tree.leaves(recognizer._programs.model)}
    return sum(x.size * x.dtype.itemsize for x in arrays.values())


@pytest.mark.parametrize(
    ("kind", "share"),
    [("int4", 0.4), *(pytest.param(x, 0.45, marks=pytest.mark.slow) for x in ("int8", "fp8"))],
)
def test_whisper_is_smaller_and_gives_the_same_words(cpu, kind, share):
    exact, model = Recognizer.load(WHISPER), Recognizer.load(WHISPER, quantize=kind)
    assert weight_bytes(model) < share * weight_bytes(exact)
    ours, theirs = (
        x.transcribe(ROOT / "examples" / "sample.flac", vad=False) for x in (model, exact)
    )
    assert word_error_rate(ours.text, theirs.text) <= 0.1


# A transducer feeds its tokens back, so in fp16 one near tie changes all that follow.
@pytest.mark.parametrize(("kind", "dtype"), [("parakeet_tdt", lg.float32), ("wavlm", None)])
def test_every_linear_layer_may_be_quantised(
    compiled_device, speech_peer, monkeypatch, kind, dtype
):
    monkeypatch.setattr(recognizer_quantization, "_MIN_WEIGHTS", 0)
    peer, audio = speech_peer(kind), sound(3)
    model = Recognizer.load(peer.folder, dtype, quantize="int8")
    layers = lg.tree.leaves(model._programs.model, lambda x: isinstance(x, lg.nn.QuantizedLinear))
    assert sum(isinstance(x, lg.nn.QuantizedLinear) for x in layers) > 12
    tokens = [x for part in model.transcribe(audio, vad=False).segments for x in part.tokens]
    # A random model has near ties at every frame.
    assert difflib.SequenceMatcher(None, tokens, list(peer.tokens(audio))).ratio() > 0.8


def test_an_unknown_kind_is_refused_before_any_weights_are_read():
    with pytest.raises(lg.ArgumentError, match="quantize must be"):
        Recognizer.load(WHISPER, quantize="int3")
