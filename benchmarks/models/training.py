"""The step of examples/gpt.py. Each side runs in a process of its own, with empty caches."""

import json
import subprocess
import sys
import tempfile

import numpy as np
import optree
import torch

import legato as lg
from benchmarks.exclusive import clock
from benchmarks.models import training_peer
from benchmarks.timing import Row, empty_caches, graphed, wall
from examples import gpt

SIZE = gpt.Size()
RATE, DECAY = 1e-3, 0.1
CHECKED_STEPS = 4


def inputs():
    with lg.default_device("reference"):
        parameters = lg.tree.map(np.asarray, gpt.initial_parameters(lg.random.key(0), SIZE))
    return parameters, next(gpt.batches(gpt.python_manual(), SIZE))


def measure(step, wait):
    """The time of the first step, which compiles, and the first few losses."""
    wait()
    start = clock()
    losses = [step().item()]
    cold = clock() - start
    return {"cold": cold, "losses": losses + [step().item() for _ in range(CHECKED_STEPS - 1)]}


def ours():
    parameters, text = lg.tree.map(lg.asarray, inputs())
    optimizer = lg.optim.adamw(RATE, weight_decay=DECAY)
    compiled, state = gpt.make_step(gpt.loss, optimizer, lg.bfloat16), optimizer.init(parameters)

    def step():
        nonlocal parameters, state
        parameters, state, value = compiled(parameters, state, text)
        return value

    result = measure(step, lg.synchronize)
    result["step"] = wall(step, lg.synchronize, batch=20)
    stats = lg.memory_stats()
    return result | {"memory": stats["array_bytes"] + stats["cached_bytes"] + stats["arena_bytes"]}


def theirs():
    parameters, text = inputs()
    parameters, text = training_peer.as_tensors(parameters, "cuda"), torch.tensor(text).cuda()
    leaves = optree.tree_leaves(parameters)
    optimizer = torch.optim.AdamW(leaves, RATE, weight_decay=DECAY, fused=True, capturable=True)
    compiled = torch.compile(training_peer.loss, fullgraph=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            value = compiled(parameters, text)
        value.backward()
        optimizer.step()
        return value.detach()

    result = measure(step, torch.cuda.synchronize)
    # Tensors alone in one step: neither what compiling took, nor what its allocator keeps.
    torch.cuda.reset_peak_memory_stats()
    step()
    result["memory"] = torch.cuda.max_memory_allocated()
    return result | {"step": wall(graphed(step)[0].replay, torch.cuda.synchronize, batch=20)}


def in_new_process(side):
    with tempfile.TemporaryDirectory() as folder:
        environment = empty_caches(folder)
        command = [sys.executable, "-m", __name__, side]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def rows():
    mine, peer = map(in_new_process, ("ours", "theirs"))
    if not np.allclose(mine["losses"], peer["losses"], rtol=0.01):
        raise SystemExit(f"GPT: the losses differ: {mine['losses']} and {peer['losses']}")
    yield Row("GPT training step", "torch.compile in a graph", mine["step"], peer["step"], 1)
    yield Row("its memory", "the same", mine["memory"], peer["memory"], 1, is_memory=True)
    yield Row("its first step, from empty caches", "torch.compile", mine["cold"], peer["cold"], 3)


if __name__ == "__main__":
    print(json.dumps({"ours": ours, "theirs": theirs}[sys.argv[1]]()))
