import functools

import pytest

import legato as lg
from tests.support import WHISPER


@functools.cache
def load(name, device):
    from legato.models import Recognizer

    return Recognizer.load(name, device=device)


@pytest.fixture
def asr(compiled_device):
    """whisper-tiny, in the device's default dtype."""
    return load(WHISPER, compiled_device)


@pytest.fixture
def cpu_asr():
    with lg.default_device("cpu"):
        yield load(WHISPER, "cpu")


@pytest.fixture(params=["synthesised", "recorded"])
def voices(request):
    from tests.speech import voices

    return getattr(voices, request.param)()
