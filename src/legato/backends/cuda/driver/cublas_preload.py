"""Having cuBLASLt load, ahead of time, the kernels that a program's matmuls will use.

It picks a kernel by the sizes, and loads each on first use, which takes 10 ms or more. No call
lists them, so it is shown a ladder of sizes. Only time depends on this: no choice is kept.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from legato._util.errors import DeviceError
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.cublas import Matmul
from legato.backends.cuda.driver.launch.graphs import capturing
from legato.compiler.fusion.tasks import LibraryGemm
from legato.ir import dim

# The rungs: every small size, then steps that meet every tile and alignment, then ever longer ones.
_LADDER = (*range(1, 32), *range(32, 1024, 7), *(round(1024 * 1.05**n) for n in range(86)))
# The most matmuls that are tried for one program. Each takes about 0.1 ms.
_MAX_TRIED = 4096
# No matmul has a larger side.
_MAX_EXTENT = 2**31 - 1


def preload(context: Context, matmuls: Iterable[LibraryGemm]) -> None:
    distinct = list({id(matmul): matmul for matmul in matmuls}.values())
    seen: set[Hashable] = set()
    for matmul in distinct:
        calls = list(dict.fromkeys(map(matmul.call.bound, _ladder(matmul.call.sizes))))
        dtypes = matmul.operand_dtype, matmul.result_dtype
        for call in calls[:: -(-len(calls) * len(distinct) // _MAX_TRIED)]:
            if all(0 < extent <= _MAX_EXTENT for extent in call.extents):
                # Sizes that the program's guards forbid may have no algorithm.
                with context.lock, contextlib.suppress(DeviceError):
                    chosen = Matmul(context.cublas, call, *dtypes)
                    if (chosen.algorithm, dtypes) not in seen:
                        seen.add((chosen.algorithm, dtypes))
                        _capture(context, chosen)


def _ladder(sizes: Sequence[dim.Size]) -> Iterator[dict[str, int]]:
    """Values for the names in `sizes`: each rising alone, with the others at their least."""
    atoms = itertools.chain(*map(dim.atoms, sizes))
    symbols = list(dict.fromkeys(atom for atom in atoms if isinstance(atom, dim.Symbol)))

    def nearest(symbol: dim.Symbol, rung: int) -> int:
        return int(min(max(rung, symbol.low), symbol.high)) * symbol.multiple_of

    least = {symbol.name: nearest(symbol, 1) for symbol in symbols}
    yield least
    for symbol, rung in itertools.product(symbols, _LADDER):
        yield least | {symbol.name: nearest(symbol, rung)}


def _capture(context: Context, matmul: Matmul) -> None:
    """Launch into a graph that never runs, so any address serves."""
    graph = ok(cu.cuGraphCreate(0))
    try:
        with capturing(context.capture_stream(0), graph) as stream:
            matmul(stream, *[context.cublas.workspace] * 5)
    finally:
        ok(cu.cuGraphDestroy(graph))
