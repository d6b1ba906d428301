"""examples/finetune_ctc.py."""

import functools
import re
import shutil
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
        ("0.txt", b"a dog", r"0\.flac has transcripts that differ"),
        ("more.trans.txt", b"4 sing", r"4\.flac has transcripts that differ"),
    ],
)
def test_bad_data_is_named_before_training(file, content, message, run, data, speech_peer, cpu):
    (data / file).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(data, data / "new", "--model", speech_peer("wav2vec2").folder)
    assert not (data / "new").exists()


def test_each_visible_recording_is_read_once(data, speech_peer, tmp_path, capsys, cpu):
    (top := tmp_path / "top" / "takes.wav").mkdir(parents=True)
    shutil.copytree(data, top / ".ipynb_checkpoints")
    (top / "linked").symlink_to(data)
    (data / "loop").symlink_to(top)
    soundfile.write(data / "1.mp3", sound(1.55, 1), 16000)
    (data / "lost.txt").write_text("a cat")
    checkpoint = CTCCheckpoint.load(speech_peer("wav2vec2").folder)
    found = finetune_ctc.read_folder(top.parent, checkpoint)
    assert [x.path for x in found] == [top / "linked" / f"{n}.flac" for n in range(6)]
    assert f"left out: 1, such as {top / 'linked' / 'lost'}" in capsys.readouterr().out


def test_copies_are_held_out_and_a_failed_save_loses_no_step(run, data, speech_peer, cpu):
    shutil.copy(data / "0.flac", data / "copy.flac")
    (data / "copy.txt").write_text(TEXTS[0])
    (output := data / "new").mkdir()
    (output / "vocab.json").write_text("{}")
    arguments = data, output, "--model", speech_peer("wav2vec2").folder, "--epochs", 1
    with pytest.raises(lg.FileError, match="of another model"):
        run(*arguments)
    (output / "vocab.json").unlink()
    report = run(*arguments)
    assert report.count("Training on 5 recordings") == 2
    assert "Resuming after step 2 of 2" in report


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet_ctc"])
def test_on_a_gpu_the_step_has_its_kernels_and_no_host_sync(kind, speech_peer, cpu):
    model, optimizer = CTCCheckpoint.load(speech_peer(kind).folder).model, lg.optim.sgd(0.1)
    weights = {name: x for name, x in model.state_dict().items() if "head" in name}
    step, counts = finetune_ctc.make_step(model.blank, optimizer, lg.bfloat16), [1, 1]
    batch = np.zeros((2, 3, 16000), "f"), *map(np.int32, (counts, [[1], [1]], counts))
    program = step.compile(weights, optimizer.init(weights), model, 1, *batch, target="sm_90")
    assert (program.explain().declined, program.explain().host_syncs) == ((), 0)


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
