"""Small transformers models with random weights, and comparisons of tensors."""

import torch
import transformers as hf
from torch.utils import _pytree as pytree

_ENCODER = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
_SMALL = {**_ENCODER, "num_hidden_layers": 2}


def _text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length - 3 :] = 0
    return {"input_ids": torch.randint(90, (batch, length)), "attention_mask": mask}


def _whisper_encoder():
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = hf.WhisperConfig(
        d_model=32, encoder_layers=2, encoder_ffn_dim=48, max_source_positions=20, **heads
    )
    return hf.models.whisper.modeling_whisper.WhisperEncoder(config)


#: For each model, what makes it and what makes its arguments from a batch and a size.
MODELS = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(vocab_size=90, **_SMALL)), _text),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=90, n_embd=32, n_layer=2, n_head=2)),
        _text,
    ),
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=90, num_key_value_heads=1, **_SMALL)),
        _text,
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
        ),
        lambda batch, size: {"pixel_values": torch.randn(batch, 3, 3 * size, 3 * size + 2)},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=24, patch_size=8, **_SMALL)),
        lambda batch, size: {"pixel_values": torch.randn(batch, 3, 24, 24)},
    ),
    "wav2vec2": (
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(conv_dim=[16] * 7, **_SMALL)),
        lambda batch, size: {"input_values": torch.randn(batch, 400 * size)},
    ),
    "whisper": (
        _whisper_encoder,
        lambda batch, size: {"input_features": torch.randn(batch, 80, 40)},
    ),
}


def build(name, place):
    """The model, with biases and norms that do something, and what makes its arguments."""
    torch.manual_seed(0)
    make, arguments = MODELS[name]
    model = make().eval()
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) * (0.1 if "bias" in key else 0.5))
    return model.to(place), lambda *sizes: pytree.tree_map(lambda x: x.to(place), arguments(*sizes))


def tensors(nest):
    return [x for x in pytree.tree_leaves(nest) if isinstance(x, torch.Tensor)]


def assert_agree(ours, theirs, tolerance=1e-4):
    """The same shapes, dtypes and devices, and a relative L2 error within `tolerance`."""
    pairs = list(zip(tensors(ours), tensors(theirs), strict=True))
    assert pairs
    for a, b in pairs:
        assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        a, b = (x.detach().to(torch.complex128) for x in (a, b))
        assert torch.linalg.vector_norm(a - b) <= tolerance * torch.linalg.vector_norm(b)


def compiled(function, **options):
    """As one graph, all of which legato must run."""
    strict = {"fullgraph": True, "options": {"fallback": False}}
    return torch.compile(function, backend="legato", **strict | options)
