"""How long BERT-base takes to give a first result, in a new process and at a new length.

The weights are in a file that the system has cached, and Python's bytecode is compiled on both
sides. The peer loads transformers' model with empty caches, and again with those that this left.
legato's caches are empty both times. The median and the worst new length are those of the ratios.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import legato as lg
from benchmarks.bert import Bert
from benchmarks.exclusive import alone, clock
from benchmarks.models.networks import LENGTH, TOLERANCE, bert_peer
from benchmarks.timing import Row, empty_caches, require_agreement, wall, weights_of

REPEATS = 3
NEW_LENGTHS = 24


def first_result(side, folder, environment, wanted):
    """The seconds from starting a process until it has the result on the host."""
    command = [sys.executable, "-m", "benchmarks.host.first_result", side, folder]
    start = clock()
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    require_agreement(side, lg.asarray(np.load(folder / "result.npy")), wanted, TOLERANCE)
    return float(output.stdout.splitlines()[-1]) - start


def both_berts():
    torch.manual_seed(0)
    peer = bert_peer()
    shape = peer.config.num_hidden_layers, peer.config.num_attention_heads
    return peer, Bert(weights_of(peer), *shape)


def process_rows():
    with tempfile.TemporaryDirectory() as folder:
        yield from _process_rows(*both_berts(), Path(folder))


def _process_rows(peer, model, folder):
    tokens = np.random.default_rng(0).integers(peer.config.vocab_size, size=(1, LENGTH))
    wanted = peer(torch.from_numpy(tokens).cuda())[0]
    np.save(folder / "tokens.npy", tokens)
    peer.save_pretrained(folder)
    lg.jit(model).compile(tokens).save(folder / "bert.legato")

    def ours(side):
        return statistics.median(
            first_result(side, folder, empty_caches(folder / f"{side}{n}"), wanted)
            for n in range(REPEATS)
        )

    environment = empty_caches(folder / "peer")
    cold, warm = (first_result("peer", folder, environment, wanted) for _ in range(2))
    yield Row("BERT-base, a new process, empty caches", "torch.compile", ours("traced"), cold, 5)
    yield Row("BERT-base, a new process, saved", "torch.compile, warm", ours("saved"), warm, 5)


def length_rows():
    peer, model = both_berts()
    longest = peer.config.max_position_embeddings
    program = lg.jit(model).compile(lg.Spec([1, lg.Dim("tokens", 1, longest)], lg.int64))
    program.warmup()
    compiled, random = lg.compile_count(), np.random.default_rng(0)
    lengths = random.permutation(longest)[:NEW_LENGTHS] + 1
    texts = [random.integers(peer.config.vocab_size, size=(1, length)) for length in lengths]
    wanted = [peer(torch.from_numpy(tokens).cuda())[0] for tokens in texts]

    def times(tokens, expected):
        start = time.perf_counter()
        result = program(tokens)
        lg.synchronize()
        ours, tensor = time.perf_counter() - start, torch.from_numpy(tokens).cuda()
        require_agreement(f"BERT at {tokens.size}", result, expected, TOLERANCE)
        return ours, wall(lambda: peer(tensor), torch.cuda.synchronize, repeats=5)

    torch.cuda.synchronize()
    with alone():
        pairs = list(map(times, texts, wanted))
    if lg.compile_count() != compiled:
        raise SystemExit("BERT: a new length compiled a kernel after warmup()")
    pairs.sort(key=lambda pair: pair[0] / pair[1])
    for name, pair, target in (("median", pairs[len(pairs) // 2], 1), ("worst", pairs[-1], 0.2)):
        work = f"BERT-base, a new length, {name} of {NEW_LENGTHS}"
        yield Row(work, "eager PyTorch", *pair, target)


def scaling_rows():
    model = both_berts()[1]
    weights, layers, heads = model.weights, model.layers, model.heads
    spec = lg.Spec([1, LENGTH], lg.int64)
    lg.jit(model).compile(spec)

    def compile_seconds(count):
        deep = dict(weights)
        for name in (name for name in weights if name.startswith("encoder.layer.0.")):
            for n in range(layers, count):
                deep[name.replace(".0.", f".{n}.", 1)] = lg.asarray(np.asarray(weights[name]))
        return wall(lambda: lg.jit(Bert(deep, count, heads)).compile(spec), repeats=1, warmups=0)

    base = statistics.median(compile_seconds(layers) for _ in range(REPEATS))
    work = f"Compiling {10 * layers} layers of BERT, kernels cached"
    yield Row(work, f"10 times {layers} layers", compile_seconds(10 * layers), 10 * base, 10 / 12)
