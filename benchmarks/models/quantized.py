"""Quantised language models beside the same ones in bfloat16."""

from benchmarks.models.generation import SHAPES, prompts, step_seconds
from benchmarks.models.language import random_model
from benchmarks.timing import Row, wall

PEER, CONTEXT, PROMPT = "legato in bfloat16", 128, 2048
#: For each model and format: the least ratio of a step, by its batch.
TARGETS = {
    "Llama-3.1-8B": {"int4": {1: 2.4, 32: 1.6}, "int8": {1: None, 32: None}},
    "Qwen3-0.6B": {"int4": {1: None, 32: None}},
}


def prefill_seconds(model):
    return wall(lambda: model.generate(prompts(1, PROMPT + 1)[0], 1), repeats=3, warmups=2)


def rows(name):
    exact = random_model(settings=SHAPES[name])
    steps, prefill = {n: step_seconds(exact, n, CONTEXT) for n in (1, 32)}, prefill_seconds(exact)
    del exact
    for kind, targets in TARGETS[name].items():
        model = random_model(kind, SHAPES[name])
        for batch, target in targets.items():
            work = f"A step of {name}, {kind}, batch {batch}"
            yield Row(work, PEER, step_seconds(model, batch, CONTEXT), steps[batch], target)
        work = f"Prefill of {PROMPT} tokens, {name}, {kind}"
        yield Row(work, PEER, prefill_seconds(model), prefill, None)
