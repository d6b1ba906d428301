"""Published models against ONNX Runtime, each at three lengths from one load."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import legato as lg
import legato.onnx
from benchmarks.models.networks import randomized
from benchmarks.models.onnx_models import exported
from tests.onnx.support import assert_agrees, ops_of, peer, relative_error
from tests.support import SAMPLE, normal

MINILM = "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
LENGTHS = (6, 19, 40)


def find(source, name):
    """LEGATO_TEST_ONNX may name a folder with the files, for a machine with no network."""
    if folder := os.environ.get("LEGATO_TEST_ONNX"):
        path = Path(folder, Path(name).name)
        return path if path.exists() else pytest.skip(f"{path.name} is not in LEGATO_TEST_ONNX")
    package = importlib.util.find_spec(source) if source.isidentifier() else None
    return Path(package.origin).parent / name if package else hf_hub_download(source, name)


def tokens(rows, length, low, high):
    return np.random.default_rng(length).integers(low, high, (rows, length))


def sentences(length):
    mask = (np.arange(length) < [[length], [length - 2]]).astype(np.int64)
    return {
        "input_ids": tokens(2, length, 1000, 9000),
        "attention_mask": mask,
        "token_type_ids": mask * 0,
    }


def test_minilm_agrees(compiled_device):
    path = find(MINILM, "onnx/model.onnx")
    model = legato.onnx.load(path)
    assert_agrees(model, peer(path), *map(sentences, LENGTHS), tolerance=1e-3)
    counts = [ops_of(model).count(op) for op in ("attention", "layer_norm", "gelu")]
    assert (counts, len(model._traces)) == ([6, 13, 6], 1)


def test_quantised_minilm_agrees(compiled_device):
    path = find(MINILM, "onnx/model_quantized.onnx")
    model, session = legato.onnx.load(path), peer(path)
    for feed in map(sentences, LENGTHS):
        ours, theirs = np.asarray(model(**feed)).ravel(), session.run(None, feed)[0].ravel()
        assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) >= 0.99
    assert len(model._traces) == 1


def test_silero_agrees_over_a_recording_with_its_state_carried(compiled_device):
    path = find("silero_vad", "data/silero_vad.onnx")
    model, session = legato.onnx.load(path), peer(path)

    def probabilities(run, audio, rate, rows):
        chunk, context = rate * 32 // 1000, rate * 4 // 1000
        padded = np.stack(
            [np.pad(audio, (context + 4000 * n, 4000 * (rows - n))) for n in range(rows)]
        )
        state, found = np.zeros((2, rows, 128), np.float32), []
        for start in range(0, padded.shape[1] - chunk - context, chunk):
            window = padded[:, start : start + context + chunk]
            speech, state = run({"input": window, "state": state, "sr": np.array(rate)})
            found.append(speech)
        return np.array(found), np.asarray(state)

    for rate, rows in ((16000, 1), (16000, 3), (8000, 2)):
        audio, _ = lg.audio.load(SAMPLE, rate)
        ours = probabilities(lambda feed: model(**feed), audio, rate, rows)
        theirs = probabilities(lambda feed: session.run(None, feed), audio, rate, rows)
        assert max(map(relative_error, ours, theirs)) <= 1e-3
        assert ours[0].min() < 0.1 < 0.9 < ours[0].max()


@pytest.mark.parametrize(
    "device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)], indirect=True
)
def test_piper_agrees_with_one_read_back(device):
    path, scales = find(*PIPER), np.float32([0, 1, 0])
    model = legato.onnx.load(path)
    feeds = (
        {"input": tokens(1, n, 1, 100), "input_lengths": np.array([n]), "scales": scales}
        for n in LENGTHS
    )
    assert_agrees(model, peer(path), *feeds, tolerance=1e-3)
    assert (ops_of(model).count("measure"), len(model._traces)) == (1, 1)


@pytest.mark.slow
def test_kokoro_agrees_node_by_node_and_in_its_length(cpu):
    path = find(*KOKORO)
    model, session = legato.onnx.load(path), peer(path)
    for n in LENGTHS:
        feed = {
            "input_ids": tokens(1, n, 1, 100),
            "style": normal(1, 256) / 10,
            "speed": np.float32([1]),
        }
        results = list(legato.onnx.check(path, feed))
        assert len(results) == 2463
        assert [x for x in results if x.note or not x.error <= 1e-3] == []
        waveform = np.asarray(model(**feed))
        assert (waveform.shape, np.isfinite(waveform).all()) == (
            session.run(None, feed)[0].shape,
            True,
        )
    assert (ops_of(model).count("measure"), len(model._traces)) == (1, 1)


def test_an_exported_bert_agrees_in_float32_and_in_half_precision(compiled_device):
    """On a GPU it is BERT-base."""
    small = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 128}
    config = transformers.BertConfig(**small if compiled_device == "cpu" else {})
    torch.manual_seed(0)
    bert = randomized(transformers.BertModel(config, add_pooling_layer=False))
    data = exported(bert, list(sentences(2)))
    session = peer(data)
    for dtype, tolerance in ((None, 1e-3), (lg.float16, 1e-2)):
        model = legato.onnx.load(data, dtype=dtype)
        assert_agrees(model, session, *map(sentences, LENGTHS), tolerance=tolerance)
        assert ops_of(model).count("attention") == config.num_hidden_layers
