"""Finding instructions that touch the registers of a wgmma which has not been waited for.

The assembler can schedule such an instruction itself, and the result is then wrong only at times.
"""

import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?(\S+) ?(.*?) ?;", re.M)
# Those with no register as a destination.
_STORES = ("ST", "RED", "ATOM")


class Instruction(NamedTuple):
    is_conditional: bool
    op: str
    operands: str


def disassembled(cubin):
    """Its instructions, and the place of each label."""
    tool = shutil.which("nvdisasm") or next(
        x.locate() for x in importlib.metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm"
    )
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin), file.flush()
        text = subprocess.check_output([tool, "-c", file.name], text=True)
    code, labels = [], {}
    for label, condition, op, operands in _LINE.findall(text):
        if label:
            labels[label] = len(code)
        else:
            code.append(Instruction(bool(condition), op, operands))
    return code, labels


def _registers(operands):
    return [int(n) for n in re.findall(r"\bR(\d+)", operands)]


def _held_by(mma):
    """Its accumulators, and its A operand if that is in registers."""
    first, *others = _registers(mma.operands)
    count = int(re.search(r"64x(\d+)x", mma.op)[1]) // 2
    a = others[0] if re.match(r"R\d+, R\d+", mma.operands) else None
    return set(range(first, first + count)), set() if a is None else set(range(a, a + 4))


def wgmma_hazards(code, labels):
    """Along any path. A state is the groups in flight, the open one last, as (sums, inputs)."""
    nothing = frozenset(), frozenset()
    found, seen, paths = {}, set(), [(0, (nothing,))]
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(code):
            continue
        seen.add(state)
        x = code[at]
        if "GMMA" in x.op:
            sums, inputs = _held_by(x) if _registers(x.operands) else nothing
            last = groups[-1][0] | sums, groups[-1][1] | inputs
            groups = (*groups[:-1], last, *[nothing] * ("gsb0" in x.operands))[-9:]
        elif x.op.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(x.operands.split()[-1], 16) :]
        elif used := _registers(x.operands):
            written = [] if x.op.startswith(_STORES) else _registers(x.operands.split(",")[0])
            if any(
                sums.intersection(used) or inputs.intersection(written) for sums, inputs in groups
            ):
                found[at] = f"{x.op} {x.operands}"
        target = re.search(r"\.L_\w+", x.operands) if x.op.startswith("BRA") else None
        if target:
            paths.append((labels[target[0]], groups))
        always_leaves = x.op == "EXIT" or (x.op == "BRA" and x.operands.startswith("`"))
        if x.is_conditional or not always_leaves:
            paths.append((at + 1, groups))
    return list(found.values())
