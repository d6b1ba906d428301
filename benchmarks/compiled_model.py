"""A new process that times one model under `torch.compile`, with one backend."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from benchmarks.models import LENGTH, bert_peer, randomized, resnet_peer
from benchmarks.timing import BATCH, DEVICE, noise, wall

SIDES = {"legato": {"backend": "legato"}, "peer": {"mode": "reduce-overhead"}}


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


def first_result(name, side):
    """The compiled model as a function, its result, and the seconds until that was on the host."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    model, x = {"bert": bert, "resnet": resnet, "whisper": whisper}[name]()
    torch.cuda.synchronize()
    start = time.perf_counter()
    compiled = torch.compile(model, **SIDES[side])
    result = compiled(x)
    result = (result if isinstance(result, torch.Tensor) else result[0]).cpu()
    return (lambda: compiled(x)), result, time.perf_counter() - start


def steady_times(call):
    return {
        "waiting": wall(call, torch.cuda.synchronize, repeats=500, warmups=50),
        "queued": wall(call, torch.cuda.synchronize, batch=BATCH),
    }


if __name__ == "__main__":
    call, result, seconds = first_result(*sys.argv[1:3])
    torch.save(result, Path(sys.argv[3], "result.pt"))
    Path(sys.argv[3], "times.json").write_text(json.dumps({"first": seconds, **steady_times(call)}))
