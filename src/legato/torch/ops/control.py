"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site, all_nodes, cast, is_random
from legato.torch.lowering.registry import lowers
from legato.torch.ops.numbers import as_array


def run_body(body: fx.GraphModule, inputs: Sequence[Any], site: Site) -> list[Array]:
    scope = site.scope
    outer, scope.assertions = scope.assertions, []
    results = scope.checked(list(map(as_array, lg.tree.leaves(scope.run(body, inputs)))))
    scope.assertions = outer
    return results


def require_steady(body: fx.GraphModule) -> None:
    if any(map(is_random, all_nodes(body))):
        raise lg.CompileError("a random op inside a loop is not supported")


@lowers("higher_order::cond")
def cond(holds: Any, then: Any, otherwise: Any, operands: Sequence[Any], *, site: Site) -> Any:
    return lg.cond(
        cast(holds, lg.bool).reshape(()),
        lambda: run_body(then, operands, site),
        lambda: run_body(otherwise, operands, site),
    )


@lowers("higher_order::while_loop")
def while_loop(test: Any, body: Any, carried: Any, fixed: Any, *, site: Site) -> Any:
    require_steady(body)
    return lg.while_loop(
        lambda state: run_body(test, [*state, *fixed], site)[0].reshape(()),
        lambda state: run_body(body, [*state, *fixed], site),
        list(map(as_array, carried)),
    )


@lowers("higher_order::scan")
def scan(body: Any, carried: Any, sequences: Any, fixed: Any, *, site: Site) -> list[Array]:
    require_steady(body)

    def step(state: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run_body(body, [*state, *items, *fixed], site)
        return results[: len(state)], results[len(state) :]

    state, stacked = lg.scan(step, list(carried), list(sequences))
    return [*state, *stacked]
