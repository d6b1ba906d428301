"""examples/finetune_ctc.py."""

import functools
import re
import sys

import numpy as np
import pytest
import soundfile

import legato as lg
from examples import finetune_ctc
from legato.models import CTCCheckpoint
from tests.models.tiny_speech import sound
from tests.speech.voices import said

TEXTS = ["A cat.", "The dog!", "", "Her ring", "on", "Sing, then"]


@pytest.fixture
def run(monkeypatch, capsys):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["finetune_ctc.py", *map(str, arguments)])
        finetune_ctc.transcripts_in.cache_clear()
        finetune_ctc.main()
        return capsys.readouterr().out

    return main


@pytest.fixture
def data(tmp_path):
    """Half of the transcripts are as in LibriSpeech."""
    (folder := tmp_path / "data" / "speaker").mkdir(parents=True)
    for n, text in enumerate(TEXTS):
        soundfile.write(folder / f"{n}.flac", sound(1.3 + n / 4, n), 16000)
        if n % 2:
            (folder / f"{n}.txt").write_text(f"{text}\r\n", "utf-8-sig")
    (folder / "all.trans.txt").write_text("".join(f"{n}\t{TEXTS[n]}\n\n" for n in (0, 2, 4)))
    return folder


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet_ctc"])
@pytest.mark.sampled(2)
def test_a_resumed_run_ends_with_the_same_weights(
    kind, run, data, speech_peer, tmp_path, monkeypatch, compiled_device
):
    source = speech_peer(kind).folder
    options = "--model", source, "--epochs", 3, "--batch-seconds", 4, "--save-every", 4
    run(data.parent, tmp_path / "whole", *options)

    def interrupted(*arguments, save=lg.save_arrays):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lg, "save_arrays", interrupted)
        run(data.parent, tmp_path / "resumed", *options)
    with pytest.raises(SystemExit, match="is of other data or options"):
        run(data.parent, tmp_path / "resumed", *options, "--rate", 1e-3)
    assert "Resuming after step 4" in run(data.parent, tmp_path / "resumed", *options)

    old, whole, resumed = (
        CTCCheckpoint.load(x).model.state_dict()
        for x in (source, tmp_path / "whole", tmp_path / "resumed")
    )
    for name, x in whole.items():
        assert np.array_equal(x, resumed[name])
        is_frozen = name.startswith("feature_extractor") or "running" in name
        assert np.array_equal(x, old[name]) == is_frozen or name.endswith("bias"), name
    with pytest.raises(SystemExit):
        run(data.parent, tmp_path / "whole", *options)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1.txt", b"room 7", r"1\.flac: the model has no token for '7'"),
        ("1.txt", "a cat".encode("utf-16"), r"1\.txt is not in UTF-8"),
        ("1.txt", b"a cat " * 20, r"1\.flac is too short for its transcript"),
        ("all.trans.txt", b"", r"0\.flac has no transcript"),
    ],
)
def test_bad_data_is_named_before_training(file, content, message, run, data, speech_peer, cpu):
    (data / file).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(data, data / "new", "--model", speech_peer("wav2vec2").folder)
    assert not (data / "new").exists()


def test_spec_augment_hides_spans_of_about_its_share(cpu):
    masked = functools.partial(finetune_ctc.spec_augment, lg.random.key(0), lengths=None)
    is_hidden = np.asarray(lg.jit(masked)(np.ones((200, 300, 48), np.float32))) == 0
    steps, channels = is_hidden.all(2), is_hidden.all(1)
    assert np.array_equal(is_hidden, steps[..., None] | channels[:, None])
    assert (steps.mean(), channels.mean()) == pytest.approx((0.05, 0.05), abs=0.015)


@pytest.mark.slow
def test_it_learns_a_voice_that_the_model_gets_wrong(run, tmp_path, compiled_device):
    for n, clip in enumerate(said("en-us")):
        (folder := tmp_path / ("train" if n % 4 else "test")).mkdir(exist_ok=True)
        soundfile.write(folder / f"{n}.wav", clip.samples, 16000)
        (folder / f"{n}.txt").write_text(clip.text)
    report = run(tmp_path / "train", tmp_path / "new", "--test", tmp_path / "test")
    before, after = map(float, re.findall(r"error rate \w+: ([\d.]+)%", report))
    assert after < before
