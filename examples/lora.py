"""Fine-tune the GPT of gpt.py with LoRA, which trains only a low-rank change to some matrices.

    python examples/lora.py [TEXT] [--base FILE] [--steps N] [--save FILE]

The base is what `gpt.py --save` wrote, or else is trained here first. Without a file to learn from
it learns the manual in capitals. The base is an argument that is neither differentiated nor
donated, so it has no gradient, no optimizer state and no copy.
"""

import argparse
from pathlib import Path

import gpt

import legato as lg

RANK = 8
ADAPTED = ("qkv", "up", "down")


def initial_adapters(key, base):
    """One factor starts at zero, so the first step sees the base model."""
    keys = iter(lg.random.split(key, len(base["blocks"]) * len(ADAPTED)))

    def factors(outputs, inputs):
        narrowing = lg.random.normal(next(keys), (RANK, inputs)) * inputs**-0.5
        return lg.zeros((outputs, RANK)), narrowing

    return [
        {name: factors(*block[name]["weight"].shape) for name in ADAPTED}
        for block in base["blocks"]
    ]


def merged(base, adapters):
    blocks = [
        block
        | {
            name: block[name] | {"weight": block[name]["weight"] + b @ a}
            for name, (b, a) in own.items()
        }
        for block, own in zip(base["blocks"], adapters, strict=True)
    ]
    return base | {"blocks": blocks}


def loss(adapters, text, base):
    return gpt.loss(merged(base, adapters), text)


def count(nest):
    return sum(x.size for x in lg.tree.leaves(nest))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a file to learn from")
    parser.add_argument("--base", type=Path, help="parameters from gpt.py --save")
    parser.add_argument("--steps", type=gpt.step_count, default=500)
    parser.add_argument("--save", type=Path, help="where to keep the adapters")
    options = parser.parse_args()
    size = gpt.Size() if gpt.on_gpu() else gpt.SMALL
    if options.base:
        base = lg.load_arrays(options.base)
        if not (isinstance(base, dict) and "blocks" in base):
            parser.error(f"{options.base} is not from gpt.py --save")
        size = gpt.Size(
            len(base["blocks"]), base["tokens"].shape[1], size.batch, len(base["positions"])
        )
    else:
        print("Training a base model")
        base = gpt.initial_parameters(lg.random.key(0), size)
        base = gpt.train(gpt.loss, base, gpt.python_manual(), size, options.steps)

    data = options.text.read_bytes() if options.text else gpt.python_manual().upper()
    adapters = initial_adapters(lg.random.key(2), base)
    print(f"Training {count(adapters):,} parameters beside {count(base):,} frozen ones")
    adapters = gpt.train(loss, adapters, data, size, options.steps, base, rate=1e-2)
    if options.save:
        lg.save_arrays(options.save, adapters)
    gpt.show_sample(merged(base, adapters), data, size)


if __name__ == "__main__":
    gpt.run(main)
