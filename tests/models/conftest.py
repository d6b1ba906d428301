import functools
import shutil

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's language model. The Qwen2 and Qwen3 have no tokenizer."""
    from tests.models.tiny_language import make_peer, make_tokenizer

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        make_peer(family).save_pretrained(folder)
        if family not in ("qwen2", "qwen3"):
            make_tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the Llama, to change."""
    return shutil.copytree(saved("llama"), tmp_path / "model")


@pytest.fixture(scope="session")
def speech_peer(tmp_path_factory):
    """The `Peer` of one of the kinds in `tiny_speech`."""
    from tests.models.tiny_speech import Peer

    return functools.cache(lambda kind: Peer(kind, tmp_path_factory.mktemp(kind)))
