"""Having cuBLASLt load, ahead of time, the kernels that a program's products will use.

It picks a kernel by the sizes, and loads each on first use, which takes 10 ms or more. No call
lists them, so it is shown a ladder of sizes. Only time depends on this: no choice is kept.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from legato._util.errors import DeviceError
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.cublas import Product
from legato.backends.cuda.driver.launch.graphs import capturing
from legato.compiler.fusion.tasks import LibraryGemm
from legato.ir import dim

# The rungs: every small size, then steps that meet every tile and alignment, then ever longer ones.
_LADDER = (*range(1, 32), *range(32, 1024, 7), *(round(1024 * 1.05**n) for n in range(86)))
# The most products that are tried for one program. Each takes about 0.1 ms.
_MAX_TRIED = 4096
# No product has a larger side.
_LARGEST = 2**31 - 1


def preload(context: Context, products: Iterable[LibraryGemm]) -> None:
    distinct = list({id(product): product for product in products}.values())
    seen: set[Hashable] = set()
    for product in distinct:
        calls = list(dict.fromkeys(map(product.call.bound, _ladder(product.call.sizes))))
        dtypes = product.operand_dtype, product.result_dtype
        for call in calls[:: -(-len(calls) * len(distinct) // _MAX_TRIED)]:
            if all(0 < extent <= _LARGEST for extent in call.extents):
                # Sizes that the program's guards forbid may have no algorithm.
                with context.lock, contextlib.suppress(DeviceError):
                    chosen = Product(context.cublas, call, *dtypes)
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


def _capture(context: Context, product: Product) -> None:
    """Launch into a graph that never runs, so any address serves."""
    graph = ok(cu.cuGraphCreate(0))
    try:
        with capturing(context.capture_stream(0), graph) as stream:
            product(stream, *[context.cublas.workspace] * 5)
    finally:
        ok(cu.cuGraphDestroy(graph))
