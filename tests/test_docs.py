import re
from types import ModuleType

import pytest

import legato as lg
from tests.support import ROOT, WHISPER

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{n}": code
    for page in PAGES
    for n, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs_without_a_warning(code, compiled_device, monkeypatch, recwarn):
    monkeypatch.chdir(ROOT)
    exec(code.replace("openai/whisper-tiny", WHISPER), {})
    assert not [w for w in recwarn if issubclass(w.category, RuntimeWarning)]


def test_the_api_page_names_every_export():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    modules = [lg, *(x for x in map(vars(lg).get, lg.__all__) if isinstance(x, ModuleType))]
    exported = {name for module in modules for name in module.__all__}
    assert {name for name in exported - words if not re.fullmatch(r"u?int\d+", name)} == set()
