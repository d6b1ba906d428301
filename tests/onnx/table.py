"""`python -m tests.onnx.table` writes the table at the end of docs/onnx.md."""

from collections import defaultdict

import onnx

from legato.onnx.importer.registry import OPS
from tests.support import ROOT

HEAD = "| Ops | Support |\n|---|---|\n"
CONTRIB = "\nOf ONNX Runtime's own ops, most of which are in `com.microsoft`:\n\n"


def _served(name):
    return f"Yes: {OPS[name].limits}" if OPS[name].limits else "Yes"


def _rows(groups):
    order = sorted(groups, key=lambda support: (support == "No", support))
    return HEAD + "".join(f"| {' '.join(sorted(groups[x]))} | {x} |\n" for x in order)


def table():
    groups, contrib = defaultdict(list), defaultdict(list)
    for schema in onnx.defs.get_all_schemas():
        if schema.domain in ("", "ai.onnx.preview"):
            if schema.name in OPS:
                support = _served(schema.name)
            elif schema.name != "SequenceMap" and (
                schema.has_function or schema.has_context_dependent_function
            ):
                support = "Yes, by ONNX's own definition"
            else:
                support = "No"
            groups[support].append(schema.name)
    for name in OPS.keys() - {name for names in groups.values() for name in names}:
        contrib[_served(name)].append(name.removeprefix("com.microsoft."))
    return _rows(groups) + CONTRIB + _rows(contrib)


if __name__ == "__main__":
    page = ROOT / "docs" / "onnx.md"
    page.write_text(page.read_text().partition(HEAD)[0] + table())
