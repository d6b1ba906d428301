"""Gradients of the CTC recognisers, their transcripts' labels, and the folders that they save."""

import numpy as np
import pytest
import torch
import transformers

import legato as lg
from legato.models import CTCCheckpoint, Recognizer
from legato.models.frame_synchronous.spelling import spelt
from tests.models.tiny_speech import LETTERS, sound
from tests.support import assert_close

CLIPS, TEXTS = [sound(1.5, 1), sound(1.1, 2)], ["the ring", "hello"]
#: These change no result. A bias of the keys cancels in the softmax.
UNUSED = "masked_spec_embed", "num_batches_tracked", "attention.k_proj.bias"


def gradients(checkpoint):
    labels = list(map(checkpoint.encode, TEXTS))
    audio = np.stack([np.pad(x, (0, 25600 - len(x)), constant_values=np.nan) for x in CLIPS])

    def loss(model):
        logits, frames = model.logits(audio, lg.asarray([len(x) for x in CLIPS], lg.int32))
        log_probs, counts = lg.nn.log_softmax(logits).transpose(1, 0, 2), list(map(len, labels))
        return lg.nn.ctc_loss(log_probs, np.concatenate(labels), frames, counts, model.blank, "sum")

    return lg.jit(lg.value_and_grad(loss))(checkpoint.model)


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet_ctc", "hubert", "wavlm_large"])
@pytest.mark.sampled(2)
def test_a_padded_batch_has_the_gradients_of_transformers(kind, speech_peer, compiled_device):
    peer = speech_peer(kind)
    checkpoint, model = CTCCheckpoint.load(peer.folder), peer.model
    value, found = gradients(checkpoint)
    total = 0
    for clip, text in zip(CLIPS, TEXTS, strict=True):
        logits = model(**peer._inputs(clip)).logits[0, : len(peer.encoded(clip))]
        labels = torch.tensor(checkpoint.encode(text))
        lengths = (len(logits),), (len(labels),)
        total += torch.nn.functional.ctc_loss(
            logits.log_softmax(-1), labels, *lengths, peer.blank, "sum"
        )
    assert value.item() == pytest.approx(total.item(), 1e-4)
    named = {k: x for k, x in model.named_parameters() if not k.endswith(UNUSED)}
    wanted = torch.autograd.grad(total, list(named.values()))
    scale, ours = max(x.abs().max().item() for x in wanted), found.state_dict()
    for key, gradient in zip(named, wanted, strict=True):
        name = key.removeprefix(f"{model.config.model_type}.")
        name = name.replace("parametrizations.weight.original0", "weight_g")
        name = name.replace("parametrizations.weight.original1", "weight_v")
        np.testing.assert_allclose(ours[name], gradient, 1e-3, 1e-4 * scale, err_msg=name)


@pytest.mark.parametrize("kind", ["wav2vec2", "parakeet_ctc", "hubert"])
def test_a_saved_folder_has_the_new_weights_for_both_libraries(kind, speech_peer, tmp_path, cpu):
    peer = speech_peer(kind)
    checkpoint = CTCCheckpoint.load(peer.folder)
    changed = lg.tree.map(lambda x: np.asarray(x) * 2, checkpoint.model)
    for model in (checkpoint.model, changed):
        checkpoint.save(tmp_path / "new", model)
    theirs, report = transformers.AutoModelForCTC.from_pretrained(
        tmp_path / "new", output_loading_info=True
    )
    assert not any(report.values())
    for (name, new), old in zip(
        theirs.state_dict().items(), peer.model.state_dict().values(), strict=True
    ):
        is_ours = not name.endswith(UNUSED)
        assert torch.equal(new, old * 2 if is_ours else old)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new").pad_token_id == peer.blank
    loaded = Recognizer.load(tmp_path / "new")._programs.model
    assert_close(loaded.state_dict(), changed.state_dict(), 0)


def test_saving_refuses_other_weights_and_another_models_folder(speech_peer, tmp_path, cpu):
    one, other = (CTCCheckpoint.load(speech_peer(x).folder) for x in ("wav2vec2", "wavlm"))
    other.save(tmp_path, other.model)
    before = {x.name: x.read_bytes() for x in tmp_path.iterdir()}
    with pytest.raises(lg.FileError, match=r"has the config\.json of another model"):
        one.save(tmp_path, one.model)
    with pytest.raises(lg.ArgumentError, match="missing weights"):
        other.save(tmp_path, one.model)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [("wav2vec2", "IT'S A WELL KNOWN THING"), ("parakeet_ctc", "its a well known thing.")],
)
def test_labels_are_transformers_for_the_text_in_the_models_letters(kind, wanted, speech_peer, cpu):
    folder = speech_peer(kind).folder
    checkpoint = CTCCheckpoint.load(folder)
    labels = checkpoint.encode('\ufeff It\u2019s a "well-known"\u00a0th\u00ading.\r\n')
    assert labels == transformers.AutoTokenizer.from_pretrained(folder)(wanted).input_ids
    assert checkpoint.decode([*labels, checkpoint.blank]) == wanted
    assert checkpoint.encode(" ") == []
    for text in ("room 7", "ten %", "caf\u00e9"):
        with pytest.raises(lg.ArgumentError, match=f"no token for '{text[-1]}'"):
            checkpoint.encode(text)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("\u2018No\u2019, she said, \u2018it\u2019s fine.\u2019", "no she said it's fine"),
        ("'Never again', he said. 'Why?' ' '", "never again he said why"),
        ("The dogs' bowls, 'tis said", "the dogs' bowls 'tis said"),
        ("\u2018Get \u2019em\u2019", "get 'em"),
        ("don\u2018t don`t don\u00b4t", "don't don't don't"),
        ("\ufb01rst \uff27ru\u00df", "first gruss"),
    ],
)
def test_typography_leaves_only_the_words(text, wanted):
    assert spelt(text, set(f"{LETTERS}' ")) == wanted
    assert spelt(text, set(f"{LETTERS.upper()}' ")) == wanted.upper()


def test_a_transducer_is_refused(speech_peer):
    with pytest.raises(lg.FileError, match="it is a parakeet_tdt; the CTC recognisers are"):
        CTCCheckpoint.load(speech_peer("parakeet_tdt").folder)
