"""transformers' models, unchanged, under `backend="legato"` and `mode="reduce-overhead"`.

All of the Python on both sides counts. Training is the forward and the backward under bfloat16
autocast, with dropout, and no optimizer. Layer drop and SpecAugment are off, since they make each
step's work differ, and the host draws them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers

from benchmarks.timing import DEVICE, Row, in_turns

PEER = "torch.compile, reduce-overhead"
SIDES = {"legato": {"backend": "legato"}, "peer": {"mode": "reduce-overhead"}}
RATE, FRAME_RATE = 16000, 100
#: legato's error against float32 may be this many times that of eager PyTorch in the same dtype.
SLACK = 2
#: The error that is allowed in any case, which is what counts for a model in float32.
TOLERANCE = 1e-4


def _audible(model):
    """New vocoders have weights so small that the input dies out, and any result would agree."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            fan_in = layer.in_channels * layer.kernel_size[0] / layer.stride[0]
            torch.nn.init.normal_(layer.weight, std=0.6 * fan_in**-0.5)
    return model


def parakeet(batch, seconds, layers=24):
    config = transformers.ParakeetEncoderConfig(num_hidden_layers=layers, layerdrop=0.0)
    features = torch.randn(batch, seconds * FRAME_RATE, config.num_mel_bins)
    return transformers.ParakeetEncoder(config), {"input_features": features}


def wav2vec2(batch, seconds, layers=12):
    config = transformers.Wav2Vec2Config(
        num_hidden_layers=layers, layerdrop=0.0, apply_spec_augment=False
    )
    return transformers.Wav2Vec2Model(config), {"input_values": torch.randn(batch, seconds * RATE)}


def hifigan(batch, frames):
    config = transformers.SpeechT5HifiGanConfig()
    spectrogram = torch.randn(batch, frames, config.model_in_dim)
    return _audible(transformers.SpeechT5HifiGan(config)), {"spectrogram": spectrogram}


def dac_decoder(batch, frames):
    config = transformers.DacConfig()
    latents = torch.randn(batch, config.hidden_size, frames)
    return _audible(transformers.DacModel(config).decoder), {"hidden_state": latents}


class LlamaStep(torch.nn.Module):
    """A token after a prompt, over a static cache. Each call is at the same position."""

    def __init__(self, config, length):
        super().__init__()
        self.model, self.length = transformers.LlamaForCausalLM(config), length
        self.register_buffer("prompt", torch.randint(config.vocab_size, (1, length // 2)))
        self.cache = None

    def prefill(self):
        self.cache = transformers.StaticCache(self.model.config, max_cache_len=self.length)
        self.model(self.prompt, past_key_values=self.cache, logits_to_keep=1)

    def forward(self, token):
        logits = self.model(token, past_key_values=self.cache).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return logits


def llama_step(layers=8, length=4096):
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=length,
    )
    return LlamaStep(config, length), {"token": torch.randint(config.vocab_size, (1, 1))}


@dataclass(frozen=True)
class Case:
    name: str
    #: Gives the model in float32, and its inputs by name.
    build: Callable
    #: Of the weights, or of autocast in training.
    dtype: torch.dtype
    target: float
    training: bool = False

    def make(self, device=DEVICE, **changes):
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = self.build(**changes)
        # wav2vec2 makes its first parameter on the CPU, whatever the default device.
        model = model.to(device).train(self.training)
        return cast(model, inputs, torch.float32 if self.training else self.dtype)


FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# ruff: noqa: RUF001
CASES = {
    "parakeet": Case("Parakeet 0.6B encoder, 16×30 s", partial(parakeet, 16, 30), BF16, 1.45),
    "wav2vec2": Case("wav2vec2-base, 8×10 s", partial(wav2vec2, 8, 10), FP16, 1),
    "wav2vec2-float32": Case("wav2vec2-base, 1×10 s", partial(wav2vec2, 1, 10), FP32, 1.1),
    "hifigan": Case("SpeechT5's HiFi-GAN, 4×500 frames", partial(hifigan, 4, 500), FP16, 1),
    "dac": Case("DAC's decoder, 4×250 frames", partial(dac_decoder, 4, 250), FP16, 1.3),
    "llama": Case("A Llama step, 8 layers of 2048, cache of 4096", llama_step, BF16, 1.3),
    "train-wav2vec2": Case("wav2vec2-base, 8×10 s", partial(wav2vec2, 8, 10), BF16, 1.3, True),
    "train-parakeet": Case(
        "6 Parakeet layers, 16×15 s", partial(parakeet, 16, 15, layers=6), BF16, 1.2, True
    ),
    "train-hifigan": Case("HiFi-GAN, 16×32 frames", partial(hifigan, 16, 32), BF16, 1, True),
}


@torch.no_grad()
def cast(model, inputs, dtype):
    model = model.to(dtype)
    if isinstance(model, LlamaStep):
        model.prefill()
    return model, {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def step_function(case, model, inputs, side=None, dtype=None):
    """A function of nothing that gives the output, and in training leaves the gradients.

    It is eager without a `side`. `dtype` is that of autocast, if not the case's.
    """
    forward = torch.compile(model, dynamic=False, **SIDES[side]) if side else model
    device, dtype = next(model.parameters()).device.type, dtype or case.dtype
    autocast = partial(torch.autocast, device, dtype, enabled=case.training and dtype != FP32)
    cotangent = []

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(case.training), autocast():
            output = forward(**inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        if case.training:
            if not cotangent:
                values = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
                cotangent.append(values.to(output))
            for parameter in parameters:
                parameter.grad = None
            output.backward(cotangent[0])
        return output.detach()

    parameters = list(model.parameters())
    return step


def _results(case, model, inputs, side=None, dtype=None):
    """The output and, as one vector, the gradients."""
    output = step_function(case, model, inputs, side, dtype)().float().clone()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return [output, torch.cat(gradients)] if case.training else [output]


def _without_dropout(model):
    """A copy. Attention holds its rate as a number."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        for name, value in vars(layer).items():
            if isinstance(value, float) and (name == "p" or "dropout" in name):
                setattr(layer, name, 0.0)
    return model


def require_agreement(case, model, inputs):
    """Stop unless legato is about as near to float32 as eager PyTorch is.

    The sides drop different elements, so training is checked without dropout.
    """
    model = _without_dropout(model) if case.training else model
    exact = _results(case, *cast(copy.deepcopy(model), inputs, FP32), dtype=FP32)
    eager, ours = (_results(case, model, inputs, side) for side in (None, "legato"))
    for part, wanted, *found in zip(("outputs", "gradients"), exact, ours, eager, strict=False):
        error, usual = ((x - wanted).norm() / wanted.norm() for x in found)
        if not error <= SLACK * usual + TOLERANCE:
            raise SystemExit(f"{case.name}: {part} are off by {error:.2g}, and eager's {usual:.2g}")


def rows(name):
    case = CASES[name]
    model, inputs = case.make()
    require_agreement(case, model, inputs)
    torch.cuda.empty_cache()
    steps = [step_function(case, model, inputs, side) for side in SIDES]
    times = in_turns([(step, torch.cuda.synchronize) for step in steps], batch=5, repeats=1)
    dtype = str(case.dtype).removeprefix("torch.")
    yield Row(f"{'Training ' * case.training}{case.name}, {dtype}", PEER, *times, case.target)
