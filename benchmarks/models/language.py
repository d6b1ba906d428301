"""Language models: the time of a token on a GPU, and what quantisation does to perplexity."""

import functools
import math
import re
from pydoc_data.topics import topics

import numpy as np
import torch

import legato as lg
from benchmarks.kernels import bandwidth
from benchmarks.timing import Row, wall
from legato.models import LanguageModel
from legato.models.checkpoint import Checkpoint
from legato.models.language.config import Config
from legato.models.language.model import CausalLM
from legato.models.language.weights import filled
from legato.models.pretrained.generation_config import GenerationConfig
from legato.models.pretrained.stored import Stored
from legato.models.pretrained.tokenizer import Tokenizer
from legato.models.settings import Settings

QWEN = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "tie_word_embeddings": True,
}
PROMPT = list(range(128))
SHORT, LONG = 8, 120

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 10, 1000


@lg.jit(dynamic={"places": {0: "count"}})
def random_like(places, seed):
    return (lg.random.normal(lg.random.key(seed), places.shape) * 0.02).astype(lg.bfloat16)


def random_model(quantize=None, settings=QWEN):
    """A model of the shape that `settings` give, in bfloat16, with no stop token."""
    config = Config.from_settings(Settings(settings, lg.FileError))
    model = lg.nn.skip_init(CausalLM, config)

    def read(shape, seed):
        return random_like(lg.zeros(math.prod(shape), lg.bool), seed).reshape(shape)

    tensors = {
        name: Stored("", spec.shape, "BF16", functools.partial(read, spec.shape, seed))
        for seed, (name, spec) in enumerate(model.state_dict().items())
        if not (name == "lm_head.weight" and config.tie_word_embeddings)
    }
    model = filled(model, tensors, lg.bfloat16, quantize)
    return LanguageModel(model, Tokenizer(), GenerationConfig(), model.norm.weight.device)


def weight_bytes(model):
    """A tied matrix counts once."""
    arrays = {id(x): x for x in lg.tree.leaves(model._model)}
    return sum(x.size * x.dtype.itemsize for x in arrays.values())


def token_seconds(model):
    """The difference between two lengths leaves out the prompt and the launch."""
    short, long = (
        wall(lambda n=n: model.generate(PROMPT, n), repeats=7, warmups=2) for n in (SHORT, LONG)
    )
    return (long - short) / (LONG - SHORT)


def copy_rate():
    return 2 * bandwidth.NBYTES / bandwidth.copy_seconds(torch.zeros(bandwidth.NBYTES // 4).cuda())


def gpu_rows():
    rate = copy_rate()
    model, work = random_model(), "A token of Qwen3.5-0.8B's shape"
    seconds, nbytes = token_seconds(model), weight_bytes(model)
    peer = f"its {nbytes / 1e6:.0f} MB at the copy rate, {rate / 1e12:.2f} TB/s"
    yield Row(f"{work}, bfloat16", peer, seconds, nbytes / rate, 0.45)
    yield Row(
        f"{work}, int4", "legato in bfloat16", token_seconds(random_model("int4")), seconds, 1.3
    )


def english():
    """The paragraphs of prose in Python's language reference, as `help` has it, once each."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(x.split()) for x in blocks if re.fullmatch(r"[A-Z].{200,}\.", x, re.S))
    return "\n\n".join(dict.fromkeys(prose))


def perplexity(model, windows):
    losses = [
        lg.nn.cross_entropy(model.logits(window[:-1])[0], lg.asarray(window[1:])).item()
        for window in windows
    ]
    return math.exp(np.mean(losses))


def perplexity_rows():
    ids = Tokenizer.load(Checkpoint(SMOL)).encode(english())
    windows = np.reshape(ids[: WINDOWS * WINDOW], (WINDOWS, WINDOW))
    exact = perplexity(LanguageModel.load(SMOL, lg.float32), windows)
    for quantize, worst in (("int8", 1.02), ("fp8", 1.05), ("int4", 1.12)):
        ours = perplexity(LanguageModel.load(SMOL, lg.float32, quantize=quantize), windows)
        work = f"Perplexity of SmolLM2-135M-Instruct, {quantize}"
        yield Row(work, "legato in float32", ours, exact, 1 / worst, is_number=True)
