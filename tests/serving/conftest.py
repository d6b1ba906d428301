import shutil

import pytest

from tests.models.conftest import saved, speech_peer  # noqa: F401
from tests.support import WHISPER

TOOLS_TEMPLATE = (
    "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}{{ mood }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}[reply]"
)


@pytest.fixture(scope="session")
def folders(saved, speech_peer, tmp_path_factory):  # noqa: F811
    """whisper-tiny, and a Parakeet and a Llama with random weights."""
    llama = shutil.copytree(saved("llama"), tmp_path_factory.mktemp("served") / "llama")
    (llama / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    return {"whisper": WHISPER, "parakeet": speech_peer("parakeet_tdt").folder, "llama": llama}


@pytest.fixture(scope="session")
def models(folders):
    from legato.models import LanguageModel, Recognizer

    kinds = {"whisper": Recognizer, "parakeet": Recognizer, "llama": LanguageModel}
    return {name: kind.load(folders[name], device="cpu") for name, kind in kinds.items()}


@pytest.fixture(scope="session")
def served(models):
    from tests.serving.support import on_a_thread

    with on_a_thread(models) as server:
        yield server


@pytest.fixture
def client(served):
    with served.client() as made:
        yield made
