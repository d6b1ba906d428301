"""Saved programs in Ray Data. Ray schedules the batches, and retries those of a lost worker."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import legato as lg

__all__ = ["Predictor"]


class Predictor:
    """For `dataset.map_batches(Predictor, fn_constructor_args=[path], max_task_retries=2)`.

    Each worker loads the saved program once. An input is the column of its name, or of a dotted
    path such as `state.0`. The results are columns named as `legato run` names them, beside those
    that were not inputs. Without `max_task_retries`, Ray retries for ever a batch that kills its
    workers.

    Columns must have the program's dtypes, and its first axis should be dynamic, since the last
    batch may be short. `kernels` and `device` are those of `lg.load`.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, kernels: bool = True, device: str | None = None
    ) -> None:
        self._program = lg.load(path, kernels, device=device)
        self._specs = self._program.inputs
        self._names = {id(spec): name for name, spec in lg.tree.named_leaves(self._specs)}

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        def column(spec: lg.Spec) -> Any:
            name = self._names[id(spec)]
            if name not in batch:
                raise lg.ArgumentError(f"the batch has no column {name!r}, only {list(batch)}")
            return _stacked(name, batch[name])

        bound = inspect.signature(self._program).bind_partial()
        bound.arguments.update(lg.tree.map(column, self._specs))
        results = self._program(*bound.args, **bound.kwargs)
        named = lg.extend.named_results(results, self._program.output_names)
        others = {name: batch[name] for name in batch if name not in self._names.values()}
        return others | {name: np.asarray(x) for name, x in named}


def _stacked(name: str, column: Any) -> Any:
    """Ray gives a column of lists as an array of objects."""
    array = np.asarray(column)
    if array.dtype != object:
        return array
    try:
        return np.stack([_stacked(name, row) if np.ndim(row) else row for row in array])
    except ValueError:
        raise lg.ShapeError(f"the rows of the column {name!r} differ in shape; pad them") from None
