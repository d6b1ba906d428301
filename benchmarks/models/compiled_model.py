"""A new process that times one model under `torch.compile`, with one backend."""

import json
import sys

import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import legato as lg
from benchmarks.exclusive import clock
from benchmarks.models.networks import LENGTH, TOLERANCE, bert_peer, randomized, resnet_peer
from benchmarks.models.unchanged import SIDES
from benchmarks.timing import BATCH, DEVICE, in_turns, noise, require_agreement

ROUNDS = 15


def bert():
    model = bert_peer()
    return model, torch.randint(model.config.vocab_size, (1, LENGTH), device=DEVICE)


def resnet():
    images = noise(1, 3, 224, 224, dtype=torch.float16)
    return resnet_peer(), images.to(memory_format=torch.channels_last)


def whisper():
    sizes = {"encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    with torch.device(DEVICE):
        model = WhisperEncoder(transformers.WhisperConfig(d_model=768, **sizes))
    return randomized(model).half(), noise(1, 80, 3000, dtype=torch.float16)


def first_result(model, x, side):
    """The compiled model as a function, its result, and the seconds until that was on the host."""
    torch.cuda.synchronize()
    start = clock()
    compiled = torch.compile(model, **SIDES[side])
    result = compiled(x)
    result = (result if isinstance(result, torch.Tensor) else result[0]).cpu()
    return (lambda: compiled(x)), result, clock() - start


def measure(name, side):
    """The peer's process goes on to compile with legato too, and times both."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    model, x = {"bert": bert, "resnet": resnet, "whisper": whisper}[name]()
    call, result, seconds = first_result(model, x, side)
    if side == "legato":
        return {"first": seconds}
    ours, found, _ = first_result(model, x, "legato")
    require_agreement(name, lg.from_dlpack(found), result, TOLERANCE)
    sides = [(function, torch.cuda.synchronize) for function in (ours, call)]
    waiting = in_turns(sides, ROUNDS, repeats=30)
    queued = in_turns(sides, ROUNDS, batch=BATCH, repeats=3)
    return {"first": seconds, "waiting": waiting, "queued": queued}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
