import re
from types import ModuleType

import pytest

import legato as lg
from benchmarks import chart
from tests.support import ROOT, WHISPER

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
BLOCKS["tutorial.md"] = ["".join(BLOCKS["tutorial.md"])]  # Each goes on from the one before.
EXAMPLES = {f"{name}-{n}": code for name, page in BLOCKS.items() for n, code in enumerate(page)}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs_without_a_warning(code, compiled_device, monkeypatch, recwarn):
    monkeypatch.chdir(ROOT)
    exec(code.replace("openai/whisper-tiny", WHISPER), {})
    assert not [str(w.message) for w in recwarn if issubclass(w.category, RuntimeWarning)]


def test_the_api_page_names_every_export():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    modules = [lg, *(x for x in map(vars(lg).get, lg.__all__) if isinstance(x, ModuleType))]
    exported = {name for module in modules for name in module.__all__}
    assert {name for name in exported - words if not re.fullmatch(r"u?int\d+", name)} == set()


def test_the_chart_is_drawn_from_the_table_of_figures():
    table = (ROOT / "docs" / "performance.md").read_text().splitlines()
    assert (ROOT / "docs" / "speed.svg").read_text() == chart.svg(chart.ratios(table)) + "\n"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M
            )
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in ["", *anchors], (page.name, file, anchor)
