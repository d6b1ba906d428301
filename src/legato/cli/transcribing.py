"""From files to the text of their transcripts: in this process, or on a Ray cluster."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import legato as lg
from legato.models import Whisper

#: A file's number, and its transcript's text or what was wrong with it.
Result: TypeAlias = tuple[int, str | lg.Error]

# A worker on the CPU gets about this many cores, beyond which one model gains little.
_CORES_FOR_A_WORKER = 4


@dataclasses.dataclass(frozen=True)
class Task:
    model: str
    device: str | None
    dtype: str | None
    format: str
    batch_size: int
    #: Whether a file may be given before an earlier one that takes longer.
    any_order: bool
    #: For `transcribe_many`.
    options: Mapping[str, Any]


class Worker:
    def __init__(self, task: Task) -> None:
        self._task, self._whisper = task, Whisper.load(task.model, task.dtype, task.device)

    def transcribe(
        self, paths: Sequence[Path], progress: Callable[[int, float], object] | None = None
    ) -> Generator[Result, None, None]:
        task = self._task
        how: dict[str, Any] = {
            "return_errors": True,
            "as_completed": task.any_order,
            "progress": progress,
        }
        outcomes = self._whisper.transcribe_many(paths, task.batch_size, **how | dict(task.options))
        for number, outcome in outcomes if task.any_order else enumerate(outcomes):
            yield number, outcome if isinstance(outcome, lg.Error) else outcome.format(task.format)


class _Actor:
    """It only gives text back. The caller writes it, so a batch that Ray retries is harmless."""

    def __init__(self, task: Task) -> None:
        # Ray would start a worker that fails here again and again, so loading waits for a batch.
        self._worker = functools.cache(lambda: Worker(task))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        paths = [Path(os.fsdecode(path)) for path in batch["path"]]
        with warnings.catch_warnings(record=True) as caught:
            try:
                results = self._worker().transcribe(paths)
                events = [_event(int(batch["number"][n]), text) for n, text in results]
            except lg.Error as error:
                events = [("fatal", 0, error.message)]
        events += [("warning", 0, str(x.message)) for x in caught if x.category is RuntimeWarning]
        # JSON carries the names of files that are not UTF-8, which Arrow's strings cannot.
        return {"event": list(map(json.dumps, events))}


def _event(number: int, text: str | lg.Error) -> tuple[str, int, str]:
    return ("text", number, text) if isinstance(text, str) else ("error", number, text.message)


def on_ray(
    task: Task, paths: Sequence[Path], address: str, workers: int | None
) -> Generator[Result, None, None]:
    """In the order in which they finish. Every node must see the files at the same paths."""
    ray = _connect(address)
    try:
        resources = ray.cluster_resources()
        on_gpus = (task.device or "cuda").startswith("cuda") and resources.get("GPU", 0) >= 1
        if not on_gpus and (task.device or "").startswith("cuda"):
            raise lg.DeviceError("the Ray cluster has no GPU")
        count, needs = _layout(resources, on_gpus, workers, len(paths))
        model = os.path.abspath(task.model) if os.path.isdir(task.model) else task.model
        # Ray shows each worker only its own GPU.
        device = "cuda" if on_gpus else task.device or "cpu"
        size = max(min(task.batch_size, len(paths) // count), 1)
        rows = [{"number": n, "path": os.fsencode(x.absolute())} for n, x in enumerate(paths)]
        results = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // size)).map_batches(
            _Actor,
            fn_constructor_args=[dataclasses.replace(task, model=model, device=device)],
            batch_size=size,
            compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=1),
            **needs,
        )
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            for kind, number, text in map(json.loads, batch["event"]):
                if kind == "fatal":
                    raise lg.Error(text)
                if kind == "warning":
                    warnings.warn(text, RuntimeWarning, stacklevel=1)
                else:
                    yield number, text if kind == "text" else lg.FileError(text)
    except ray.exceptions.RayError as error:
        raise lg.DeviceError(f"Ray gave up: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def _layout(
    resources: Mapping[str, float], on_gpus: bool, workers: int | None, files: int
) -> tuple[int, dict[str, Any]]:
    """How many workers to start, and what each needs."""
    cores = int(resources.get("CPU", 0))
    most = int(resources["GPU"]) if on_gpus else cores
    if (workers or 1) > most:
        unit = "GPUs" if on_gpus else "cores"
        raise lg.ArgumentError(
            f"the Ray cluster has {most} {unit}, too few for {workers or 1} workers"
        )
    if on_gpus:
        return min(workers or most, files), {"num_gpus": 1}
    count = min(workers or max(cores // _CORES_FOR_A_WORKER, 1), files)
    # A worker must fit on one node, whose size is not the cluster's.
    return count, {"num_cpus": min(cores // count, _CORES_FOR_A_WORKER)}


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise lg.DependencyError('--ray needs legato\'s extra "ray"') from error
    # A cluster of our own listens to this machine alone.
    local = (
        {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise lg.DeviceError(f"cannot reach Ray at {address}: {error}") from error
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    return ray
