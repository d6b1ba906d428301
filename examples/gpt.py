"""Train a small GPT on bytes of text, from scratch.

    python examples/gpt.py [TEXT] [--steps N] [--save FILE]

Without a file it reads the Python manual that comes with Python. A step (the forward pass, the
backward pass and AdamW's update of the donated parameters) is one program, and one CUDA graph.
"""

import argparse
import functools
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import legato as lg

VOCABULARY = 256
HEAD_SIZE = 64


@dataclass(frozen=True)
class Size:
    layers: int = 6
    width: int = 384
    batch: int = 16
    context: int = 256


#: What a CPU trains in a minute or so.
SMALL = Size(layers=2, width=128, batch=8, context=64)


def initial_parameters(key, size):
    keys = iter(lg.random.split(key, 4 * size.layers + 2))

    def matrix(rows, columns):
        return 0.02 * lg.random.normal(next(keys), (rows, columns))

    def linear(outputs, inputs):
        return {"weight": matrix(outputs, inputs), "bias": lg.zeros(outputs)}

    def norm():
        return {"weight": lg.ones(size.width), "bias": lg.zeros(size.width)}

    def block():
        return {
            "attention_norm": norm(),
            "qkv": linear(3 * size.width, size.width),
            "mix": linear(size.width, size.width),
            "mlp_norm": norm(),
            "up": linear(4 * size.width, size.width),
            "down": linear(size.width, 4 * size.width),
        }

    return {
        "tokens": matrix(VOCABULARY, size.width),
        "positions": matrix(size.context, size.width),
        "blocks": [block() for _ in range(size.layers)],
        "norm": norm(),
    }


def normalize(x, parameters):
    return lg.nn.layer_norm(x, x.shape[-1], **parameters)


def attend(qkv):
    """Causal attention, spelled out."""
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, -1, HEAD_SIZE).transpose(2, 0, 3, 1, 4)
    seen = lg.arange(length)[:, None] >= lg.arange(length)
    weights = lg.nn.softmax(lg.where(seen, q @ k.mT * HEAD_SIZE**-0.5, -lg.inf))
    return (weights @ v).transpose(0, 2, 1, 3).reshape(batch, length, -1)


def logits(parameters, tokens):
    x = lg.nn.embedding(tokens, parameters["tokens"]) + parameters["positions"][: tokens.shape[1]]
    for block in parameters["blocks"]:
        qkv = lg.nn.linear(normalize(x, block["attention_norm"]), **block["qkv"])
        x = x + lg.nn.linear(attend(qkv), **block["mix"])
        hidden = lg.nn.gelu(lg.nn.linear(normalize(x, block["mlp_norm"]), **block["up"]))
        x = x + lg.nn.linear(hidden, **block["down"])
    return lg.nn.linear(normalize(x, parameters["norm"]), parameters["tokens"])


def loss(parameters, text):
    """The mean surprise, in nats, at each byte of `text` [batch, context + 1] but the first."""
    predicted = logits(parameters, text[:, :-1])
    return lg.nn.cross_entropy(predicted.reshape(-1, VOCABULARY), text[:, 1:].reshape(-1))


def make_step(loss, optimizer, dtype):
    """`(parameters, state, *arguments)` to the next parameters and state, and the loss."""

    @lg.jit(donate_argnames=["parameters", "state"])
    def step(parameters, state, *arguments):
        value, gradients = lg.value_and_grad(lg.autocast(loss, dtype))(parameters, *arguments)
        updates, state = optimizer.update(gradients, state, parameters)
        return lg.optim.apply_updates(parameters, updates), state, value

    return step


def batches(data, size, seed=0):
    if len(data) <= size.context:
        raise SystemExit(f"the text must be longer than {size.context} bytes")
    text, rng = np.frombuffer(data, np.uint8), np.random.default_rng(seed)
    while True:
        starts = rng.integers(len(text) - size.context, size=(size.batch, 1))
        yield text[starts + np.arange(size.context + 1)]


def train(loss, parameters, data, size, steps, *constants, rate=1e-3):
    """The parameters after `steps` steps on `data`. `loss` takes `constants` after the text."""
    warmup = max(steps // 10, 1)
    schedule = lg.optim.warmup_cosine_decay_schedule(0, rate, warmup, steps + warmup)
    optimizer = lg.optim.adamw(schedule, weight_decay=0.1)
    step = make_step(loss, optimizer, lg.bfloat16 if on_gpu() else lg.float32)
    state, start = optimizer.init(parameters), time.perf_counter()
    for number, text in zip(range(1, steps + 1), batches(data, size), strict=False):
        parameters, state, value = step(parameters, state, text, *constants)
        if number == 1 or number % warmup == 0:
            print(f"step {number}: loss {value.item():.3f} ({time.perf_counter() - start:.1f} s)")
    return parameters


@functools.partial(lg.jit, static_argnames="count")
def sample(parameters, prompt, key, count):
    """`count` bytes that go on from `prompt`, which is as long as the context."""

    def next_byte(window, key):
        byte = lg.random.categorical(key, logits(parameters, window[None])[0, -1] / 0.8)
        return lg.roll(window, -1).at[-1].set(byte.astype(lg.uint8)), byte

    return lg.scan(next_byte, prompt, lg.random.split(key, count))[1]


def show_sample(parameters, data, size):
    prompt = np.frombuffer(data[: size.context], np.uint8)
    written = bytes(sample(parameters, prompt, lg.random.key(1), 200).tolist())
    print(written.decode(errors="replace").encode("ascii", "replace").decode())


def on_gpu():
    with lg.default_device(None) as name:
        return name.startswith("cuda")


def python_manual():
    return "\n".join(topics.values()).encode()


def step_count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("at least one step is needed")
    return int(text)


def run(main):
    try:
        main()
    except OSError as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a file to learn from")
    parser.add_argument("--steps", type=step_count, default=1000)
    parser.add_argument("--save", type=Path, help="where to keep the parameters")
    options = parser.parse_args()
    size = Size() if on_gpu() else SMALL
    data = options.text.read_bytes() if options.text else python_manual()
    parameters = train(loss, initial_parameters(lg.random.key(0), size), data, size, options.steps)
    if options.save:
        lg.save_arrays(options.save, parameters)
    show_sample(parameters, data, size)


if __name__ == "__main__":
    run(main)
