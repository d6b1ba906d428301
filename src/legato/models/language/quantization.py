"""Which of a language model's matrices `quantize=` puts in which format."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from legato.models.language import naming
from legato.models.pretrained import quantizer
from legato.models.pretrained.stored import Shapes

EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"


class Format(NamedTuple):
    kind: str
    group_size: int | None = None


class _Budget(NamedTuple):
    #: For a model whose matmuls have fewer weights than this.
    weights: float
    group_size: int
    #: The most of those weights that may stay in 8 bits.
    share: float


# A small model loses more to rounding, and less of its time goes to reading weights.
_INT4_BUDGETS = (_Budget(2e9, 32, 0.4), _Budget(6e9, 64, 0.2), _Budget(math.inf, 128, 0.1))
# The share of the layers, from the last, whose MLPs are sensitive.
_LATE_LAYERS = 0.1


def formats(shapes: Shapes, kind: str | None) -> dict[str, Format]:
    """For each weight that is to be quantised. `shapes` leave out a tied output matrix."""
    sizes = {
        name: math.prod(shape)
        for name, shape in shapes.items()
        if quantizer.can_quantize(shape) and naming.may_be_quantized(name)
    }
    if kind != "int4":
        # No large matmul reads these two, so they gain nothing from FP8, which is the coarser.
        tables = (EMBEDDING, _OUTPUT)
        return {x: Format("int8" if x in tables else kind) for x in sizes} if kind else {}
    output = _OUTPUT if _OUTPUT in shapes else EMBEDDING
    total = sum(size for name, size in sizes.items() if name != EMBEDDING or name == output)
    budget = next(x for x in _INT4_BUDGETS if total < x.weights)
    chosen, room = dict.fromkeys(sizes, Format("int4", budget.group_size)), budget.share * total
    for prefix, suffix in _sensitive(output, shapes):
        names = [x for x in sizes if x.startswith(prefix) and x.endswith(suffix)]
        if (size := sum(sizes[x] for x in names)) <= room:
            chosen |= dict.fromkeys(names, Format("int8"))
            room -= size
    return chosen


def _sensitive(output: str, shapes: Shapes) -> Iterator[tuple[str, str]]:
    """How the names start and end in each set of matrices, by the error that a byte saves."""
    layers = len({name.split(".")[1] for name in shapes if name.startswith("layers.")})
    last, *late = (f"layers.{layers - 1 - n}.mlp." for n in range(math.ceil(layers * _LATE_LAYERS)))
    yield output, ""
    yield "", "v_proj.weight"
    yield last, ""
    yield "", "k_proj.weight"
    yield from ((prefix, "") for prefix in late)
