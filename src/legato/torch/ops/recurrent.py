"""`nn.LSTM` and `nn.GRU`, each layer and direction as one loop on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site
from legato.torch.lowering.registry import lowers


def _stack(
    layer: Callable[..., Any],
    x: Array,
    states: Any,
    weights: Sequence[Array],
    options: Sequence[Any],
    site: Site,
) -> list[Array]:
    biased, depth, chance, training, both_ways, batch_first = options
    ways, count = 1 + both_ways, 2 + 2 * biased
    if len(weights) != depth * ways * count:
        raise lg.CompileError("an LSTM with proj_size is not supported")
    x, finals = x if batch_first else x.transpose(1, 0, 2), []
    key = site.key() if training and chance else None
    for level in range(depth):
        if level and key is not None:
            x = nn.dropout(x, chance, key=lg.random.fold_in(key, level))
        outputs = []
        for way in range(ways):
            n = level * ways + way
            state = lg.tree.map(lambda state, n=n: state[n], states)
            y, final = layer(x, *weights[n * count :][:count], state=state, reverse=bool(way))
            outputs.append(y)
            finals.append(lg.tree.leaves(final))
        x = lg.concat(outputs, axis=-1)
    return [x if batch_first else x.transpose(1, 0, 2), *map(lg.stack, zip(*finals, strict=True))]


@lowers("lstm.input")
def lstm(x: Array, states: Any, weights: Any, *options: Any, site: Site) -> list[Array]:
    return _stack(nn.lstm, x, tuple(states), weights, options, site)


@lowers("gru.input")
def gru(x: Array, state: Array, weights: Any, *options: Any, site: Site) -> list[Array]:
    return _stack(nn.gru, x, state, weights, options, site)
