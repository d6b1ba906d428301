"""A step of fine-tuning six Parakeet layers: the CTC loss under bfloat16 autocast, and AdamW.

Neither side has dropout, and batch norms keep their statistics. legato starts from the samples, and
transformers' model is given their features. Of PyTorch's CTC kernels, a graph can hold only cuDNN's.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import legato as lg
from benchmarks.timing import COMPILED, DEVICE, Row, graphed, in_turns, weights_of
from legato.models.checkpoint import Checkpoint
from legato.models.parakeet.config import Config
from legato.models.parakeet.model import ParakeetForCTC, features

RATE, LABELS_PER_SECOND = 16000, 4
LEARNING_RATE, DECAY = 1e-5, 0.01
CHECKED_STEPS = 4


def models(layers):
    """transformers' model, and ours with the same weights. cuDNN needs the blank to be class 0."""
    settings = {"pad_token_id": 0, "encoder_config": {"num_hidden_layers": layers}}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        peer = transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(**settings)).eval()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings | {"model_type": "parakeet_ctc"}))
        config = Config.load(Checkpoint(folder))
    weights = {name: x for name, x in weights_of(peer).items() if "num_batches" not in name}
    return peer, lg.nn.skip_init(ParakeetForCTC, config).load_state_dict(weights)


def our_step(model, audio, samples, labels, counts):
    """The compiled step, and a function that takes one."""
    weights, frozen = {}, {}
    for name, x in model.state_dict().items():
        (frozen if ".running_" in name else weights)[name] = x
    optimizer = lg.optim.adamw(LEARNING_RATE, weight_decay=DECAY)
    state, batch = optimizer.init(weights), (frozen, audio, samples, labels, counts)

    def loss(weights, frozen, audio, samples, labels, counts):
        logits, frames = model.load_state_dict(weights | frozen).logits(audio, samples)
        return lg.nn.ctc_loss(lg.nn.log_softmax(logits).transpose(1, 0, 2), labels, frames, counts)

    @lg.jit(donate_argnames=["weights", "state"])
    def update(weights, state, *batch):
        value, gradients = lg.value_and_grad(lg.autocast(loss, lg.bfloat16))(weights, *batch)
        updates, state = optimizer.update(gradients, state, weights)
        return lg.optim.apply_updates(weights, updates), state, value

    program = update.compile(weights, state, *batch)

    def step():
        nonlocal weights, state
        weights, state, value = program(weights, state, *batch)
        return value

    return program, step


def their_step(model, levels, labels, counts):
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=DECAY, fused=True, capturable=True
    )
    labels = labels.flatten()

    @torch.compile(fullgraph=True)
    def log_probs(levels):
        return model(input_features=levels).logits.float().log_softmax(-1).transpose(0, 1)

    def step():
        optimizer.zero_grad()
        with torch.enable_grad():
            with torch.autocast(DEVICE, torch.bfloat16):
                x = log_probs(levels)
            frames = torch.full_like(counts, len(x))
            value = torch.nn.functional.ctc_loss(x.contiguous(), labels, frames, counts)
            value.backward()
        optimizer.step()
        return value.detach()

    return step


def sides(batch=16, seconds=15, layers=6):
    peer, model = models(layers)
    random, count = np.random.default_rng(0), LABELS_PER_SECOND * seconds
    audio, samples, labels, counts = given = lg.tree.map(
        lg.asarray,
        (
            random.standard_normal((batch, seconds * RATE), np.float32),
            np.full(batch, seconds * RATE, np.int32),
            random.integers(1, model.vocab_size, (batch, count), np.int32),
            np.full(batch, count, np.int32),
        ),
    )
    levels = features(model.encoder.config, audio, samples)[0].mT
    tensors = (torch.from_dlpack(x).clone() for x in (levels, labels, counts))
    return *our_step(model, *given), their_step(peer, *tensors)


def rows():
    _, *steps = sides()
    losses = [[step().item() for _ in range(CHECKED_STEPS)] for step in steps]
    if not np.allclose(*losses, rtol=0.01):
        raise SystemExit(f"Parakeet: the losses differ: {losses[0]} and {losses[1]}")
    timed = (steps[0], lg.synchronize), (graphed(steps[1])[0].replay, torch.cuda.synchronize)
    work = "A training step of 6 Parakeet layers with CTC and AdamW, 16×15 s"  # noqa: RUF001
    yield Row(work, COMPILED, *in_turns(timed, batch=5, repeats=1), 1.4)
