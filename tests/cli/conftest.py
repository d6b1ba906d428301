import pytest

from tests.support import WHISPER


@pytest.fixture
def transcribe(command, cpu, monkeypatch):
    """The command, with a model that is loaded already."""
    from legato.models import Recognizer
    from tests.models.test_whisper import load

    model = load(cpu)
    monkeypatch.setattr(Recognizer, "load", lambda *_, **__: model)
    return lambda *arguments: command("transcribe", "--model", WHISPER, *map(str, arguments))
