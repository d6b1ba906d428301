"""`python -m tests.onnx.table` writes the table at the end of docs/onnx.md."""

from collections import defaultdict

import onnx

from legato.onnx.importer.registry import OPS
from tests.support import ROOT

HEAD = "| Ops | Support |\n|---|---|\n"


def table():
    groups = defaultdict(list)
    for schema in onnx.defs.get_all_schemas():
        if schema.domain in ("", "ai.onnx.preview"):
            if schema.name in OPS:
                limits = OPS[schema.name].limits
                support = f"Yes: {limits}" if limits else "Yes"
            elif schema.name != "SequenceMap" and (
                schema.has_function or schema.has_context_dependent_function
            ):
                support = "Yes, by ONNX's own definition"
            else:
                support = "No"
            groups[support].append(schema.name)
    order = sorted(groups, key=lambda support: (support == "No", support))
    return HEAD + "".join(f"| {' '.join(sorted(groups[x]))} | {x} |\n" for x in order)


if __name__ == "__main__":
    page = ROOT / "docs" / "onnx.md"
    page.write_text(page.read_text().partition(HEAD)[0] + table())
