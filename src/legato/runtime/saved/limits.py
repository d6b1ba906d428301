"""What a file may ask for. Each limit is far above any real model, and may only ever be raised."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from legato.ir import dim


class LimitError(ValueError):
    pass


@dataclass(frozen=True)
class Limit:
    what: str
    most: int

    def check(self, amount: float) -> None:
        if amount > self.most:
            raise LimitError(f"it is beyond the limit of {self.most:,} {self.what}")


HEADER = Limit("bytes in the header", 64 << 20)
TEXT = Limit("bytes of graph", 128 << 20)
NODES = Limit("nodes", 1_000_000)
GRAPH_DEPTH = Limit("nested graphs", 32)
JSON_DEPTH = Limit("levels of JSON", 256)
RANK = Limit("axes in a tensor", 64)
TENSOR = Limit("bytes in a tensor", 1 << 40)
INTEGER = Limit("for an integer", 1 << 64)
ATOMS = Limit("factors in a dynamic size", 1024)
TERMS = Limit("terms in a product of dynamic sizes", 4096)


def check_product(sizes: Iterable[dim.Size]) -> None:
    """Refuse sizes that would take too long to multiply out."""
    TERMS.check(math.prod(len(dim.terms(size)) or 1 for size in sizes))
