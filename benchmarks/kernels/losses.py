"""The CTC and transducer losses with their gradients, from logits, against PyTorch and torchaudio.

The peers read their lengths on the host, so they run eagerly. Of PyTorch's two CTC kernels, its
own and cuDNN's, the quicker counts.
"""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.timing import DEVICE, Row, Work, noise, require_agreement, wall

# ruff: noqa: RUF001
TARGET = 2
# The peers' lattices are float32, which leaves their gradients about three digits.
TOLERANCE = 1e-2


def _transcripts(batch, frames, labels, classes):
    targets = torch.randint(1, classes - 1, (batch, labels), dtype=torch.int32, device=DEVICE)
    return [targets, *(targets.new_full((batch,), x) for x in (frames, labels))]


def _with_gradient(loss, logits):
    x = logits.detach().requires_grad_()

    @torch.enable_grad()
    def call():
        value = loss(x)
        return value.detach(), *torch.autograd.grad(value, x)

    return call


def _seconds(work, peer):
    require_agreement(work.name, work.run(), peer(), TOLERANCE)
    return wall(peer, torch.cuda.synchronize, batch=5)


def ctc_rows(batch=32, frames=800, labels=200, classes=1024):
    logits, integers = noise(frames, batch, classes), _transcripts(batch, frames, labels, classes)
    ours = lg.value_and_grad(lambda x, *rest: lg.nn.ctc_loss(lg.nn.log_softmax(x), *rest))
    name = f"CTC, {batch}×{frames} frames, {classes} classes, {labels} labels"
    work, (targets, *lengths) = Work(name, ours, [logits, *integers]), integers
    on_host = [x.tolist() for x in lengths]
    # Joined int32 targets choose cuDNN.
    peers = (
        _with_gradient(lambda x, given=given: F.ctc_loss(x.log_softmax(-1), *given), logits)
        for given in (
            (targets.long(), *on_host),
            (targets.flatten().cpu(), *on_host),
            (targets.flatten(), *lengths),
        )
    )
    yield Row(name, "PyTorch", work.seconds, min(_seconds(work, x) for x in peers), TARGET)


def rnnt_rows(batch=16, frames=400, labels=100, classes=1024):
    from torchaudio.functional import rnnt_loss  # The other groups run without it.

    logits = noise(batch, frames, labels + 1, classes)
    integers = _transcripts(batch, frames, labels, classes)
    name = f"RNN-T, {batch}×{frames}×{labels}×{classes}"
    work = Work(name, lg.value_and_grad(lg.nn.rnnt_loss), [logits, *integers])
    peer = _with_gradient(lambda x: rnnt_loss(x, *integers), logits)
    yield Row(name, "torchaudio", work.seconds, _seconds(work, peer), TARGET)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    peer()
    theirs = torch.cuda.max_memory_allocated() - before
    ours = work.program.explain().arena_bytes + logits.nbytes
    yield Row("its memory beyond the logits", "the same", ours, theirs, 1, is_memory=True)
