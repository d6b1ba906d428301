"""Gathers and scatters. PyTorch may add with atomics, though their order changes its bits."""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.sweep import sizes
from benchmarks.sweep.problem import (
    Problem,
    by,
    distinct,
    eager_and_compiled,
    integers,
    normal,
    weight,
)


def scatter_add(dtype, count, rows, width):
    return Problem(
        f"scatter-add of {count} rows into {by(rows, width)}",
        dtype,
        [normal(rows, width), integers(count, below=rows), normal(count, width)],
        lambda x, places, values: x.at[places].add(values),
        eager_and_compiled(lambda x, places, values: x.index_add(0, places, values)),
    )


def _draw_embedding(pick, backward):
    count, table = pick.rows(backward), (pick.choice(sizes.VOCABULARIES), pick.width())
    return Problem(
        f"embedding of {count} in {by(*table)}",
        pick.dtype(),
        [integers(count, below=table[0]), weight(*table)],
        lg.nn.embedding,
        eager_and_compiled(lambda tokens, table: F.embedding(tokens, table)),
        backward,
        elements=count * table[1],
    )


def draw_take(pick):
    """A KV cache in the order of its beams, or phonemes repeated for their frames."""
    if pick.chance(0.5):
        count = 5 * pick.batch(16)
        shape, axis = (count, pick.choice([6, 12, 20]), pick.size(8, 448), 64), 0
    else:
        count, axis = pick.frames(), pick.choice([1, 2])
        sides = pick.size(16, 256), pick.choice([192, 256, 384])
        shape = pick.batch(32), *sides[:: 1 if axis == 1 else -1]
    return Problem(
        f"take of {count} from {by(*shape)} along {axis}",
        pick.dtype(),
        [normal(*shape), integers(count, below=shape[axis])],
        lambda x, places: lg.take(x, places, axis=axis),
        eager_and_compiled(lambda x, places: x.index_select(axis, places)),
        axis > 0 and pick.backward(),
    )


def draw_gather(pick):
    """The scores of a row's labels."""
    backward = pick.backward()
    rows, width = pick.rows(backward), pick.choice(sizes.VOCABULARIES)
    count = pick.choice([1, pick.size(2, 400)])
    return Problem(
        f"gather of {count} from each row of {by(rows, width)}",
        pick.dtype(),
        [normal(rows, width), integers(rows, count, below=width)],
        lambda x, places: lg.take_along_axis(x, places, axis=1),
        eager_and_compiled(lambda x, places: x.gather(1, places)),
        backward,
    )


def draw_scatter_add(pick):
    """Experts' results back to their tokens, or vectors to their codes."""
    rows = pick.rows()
    if pick.chance(0.5):
        return scatter_add(pick.dtype(), rows * pick.choice([2, 4, 8]), rows, pick.width())
    codebook = pick.choice([320, 1024, 2048]), pick.choice([8, 128, 256])
    return scatter_add(pick.dtype(0.5), pick.rows(backward=True), *codebook)


def draw_scatter_rows(pick):
    """Audio's embeddings into their places in a prompt, or packed frames into a padded batch."""
    rows, width = pick.size(64, 32768), pick.width()
    count = pick.randint(rows // 4, rows)
    return Problem(
        f"scatter of {count} rows into {by(rows, width)}",
        pick.dtype(),
        [normal(rows, width), distinct(count, below=rows), normal(count, width)],
        lambda x, places, values: x.at[places].set(values),
        eager_and_compiled(lambda x, places, values: x.index_copy(0, places, values)),
        pick.backward(),
    )


def draw_scatter_logits(pick):
    """A repetition penalty, or sorted logits back into their places."""
    rows, width = pick.batch(128), pick.choice(sizes.VOCABULARIES)
    count = width if pick.chance(0.3) else pick.size(8, min(width, 2048))
    return Problem(
        f"scatter of {count} into each row of {by(rows, width)}",
        pick.dtype(0.5),
        [normal(rows, width), distinct(rows, count, below=width), normal(rows, count)],
        lambda x, places, values: x.at[lg.arange(rows)[:, None], places].set(values),
        eager_and_compiled(lambda x, places, values: torch.scatter(x, 1, places, values)),
    )


KINDS = [
    lambda pick: _draw_embedding(pick, backward=False),
    draw_scatter_add,
    draw_gather,
    draw_scatter_rows,
    draw_take,
    lambda pick: _draw_embedding(pick, backward=True),
    draw_scatter_logits,
]
