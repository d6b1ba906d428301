"""A step of fine-tuning six Parakeet layers: the CTC loss under bfloat16 autocast, and AdamW.

Neither side has dropout, and batch norms keep their statistics. legato starts from the samples, and
transformers' model is given their features. No graph can hold PyTorch's CTC, so it is queued
between two, while the first runs.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import legato as lg
from benchmarks.timing import DEVICE, Row, graphed, in_turns, nothing, weights_of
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
        Path(folder, "config.json").write_text(
            json.dumps(settings | {"model_type": "parakeet_ctc"})
        )
        config = Config.load(Checkpoint(folder))
    weights = {name: x for name, x in weights_of(peer).items() if "num_batches" not in name}
    return peer, lg.nn.skip_init(ParakeetForCTC, config).load_state_dict(weights)


def our_step(model, audio, samples, labels, counts):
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

    return step


class Peer:
    def __init__(self, model, levels, labels):
        self.optimizer = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, weight_decay=DECAY, fused=True, capturable=True
        )
        self.levels, self.labels = levels, labels.cpu()

        @torch.compile(fullgraph=True)
        def log_probs(levels):
            return model(input_features=levels).logits.float().log_softmax(-1).transpose(0, 1)

        self.log_probs = log_probs

    @torch.enable_grad()
    def forward(self):
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.log_probs(self.levels)

    @torch.enable_grad()
    def loss(self, x):
        """With its gradient. Labels on the host choose cuDNN, and a mean would wait for the GPU."""
        x, (batch, count) = x.detach().requires_grad_(), self.labels.shape
        lengths = [len(x)] * batch, [count] * batch
        total = torch.nn.functional.ctc_loss(x, self.labels.flatten(), *lengths, reduction="sum")
        value = total / self.labels.numel()
        return value.detach(), *torch.autograd.grad(value, x)

    def backward(self, x, cotangent):
        x.backward(cotangent)
        self.optimizer.step()

    def step(self):
        x = self.forward()
        value, cotangent = self.loss(x)
        self.backward(x, cotangent)
        return value

    def graphed_step(self):
        first, x = graphed(self.forward, warm_up=self.step)
        cotangent = torch.zeros_like(x)
        second, _ = graphed(lambda: self.backward(x, cotangent), warm_up=nothing)

        def step():
            first.replay()
            cotangent.copy_(self.loss(x)[1])
            second.replay()

        return step


def sides(batch=16, seconds=15, layers=6):
    peer, model = models(layers)
    random, count = np.random.default_rng(0), LABELS_PER_SECOND * seconds
    audio, samples, labels, _ = given = lg.tree.map(
        lg.asarray,
        (
            random.standard_normal((batch, seconds * RATE), np.float32),
            np.full(batch, seconds * RATE, np.int32),
            random.integers(1, model.vocab_size, (batch, count), np.int32),
            np.full(batch, count, np.int32),
        ),
    )
    levels = features(model.encoder.config, audio, samples)[0].mT
    tensors = (torch.from_dlpack(x).clone() for x in (levels, labels))
    return our_step(model, *given), Peer(peer, *tensors)


def rows():
    ours, peer = sides()
    losses = [[step().item() for _ in range(CHECKED_STEPS)] for step in (ours, peer.step)]
    if not np.allclose(*losses, rtol=0.01):
        raise SystemExit(f"Parakeet: the losses differ: {losses[0]} and {losses[1]}")
    timed = (ours, lg.synchronize), (peer.graphed_step(), torch.cuda.synchronize)
    work = "A training step of 6 Parakeet layers with CTC and AdamW, 16×15 s"  # noqa: RUF001
    yield Row(work, "torch.compile in graphs", *in_turns(timed, batch=5, repeats=1), 1.4)
