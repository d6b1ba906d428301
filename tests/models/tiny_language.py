"""Small language models with random weights, made and saved by transformers."""

import copy
import json
import sys

import tokenizers
import torch
import transformers

# transformers would use these GPU kernels, if they were installed, even on the CPU.
sys.modules.setdefault("fla", None)

TEMPLATE = (
    "{% for m in messages %}\n"
    "{% if m.role == 'villain' %}{{ raise_exception('no villains') }}{% endif %}\n"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
END = 256
SIZES = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_5_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 37}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 96}
_MAMBA = {"num_hidden_layers": 2, "state_size": 16, "use_bias": True, "pad_token_id": None}
FAMILIES |= {
    "mistral": {"sliding_window": 37, "rope_parameters": YARN | {"rope_theta": 100.0}},
    "ministral": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": 5,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 33},
    "qwen2_moe": _SHARED | _WINDOW | {"num_hidden_layers": 2, "mlp_only_layers": [1]},
    "qwen3_moe": _EXPERTS
    | _WINDOW
    | {"num_hidden_layers": 2, "decoder_sparse_step": 2, "norm_topk_prob": True},
    "qwen3_5_moe_text": FAMILIES["qwen3_5_text"]
    | _SHARED
    | {"rope_parameters": YARN | {"rope_theta": 100.0, "partial_rotary_factor": 0.5}},
    "mamba": _MAMBA | {"intermediate_size": 128},
    "falcon_mamba": _MAMBA | {"intermediate_size": 96, "use_conv_bias": False, "use_bias": False},
    "mamba2": _MAMBA | {"num_heads": 8, "n_groups": 2, "chunk_size": 16},
}


def make_peer(family, **changes):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | FAMILIES[family] | changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    peer = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Norms, biases and gates start as constants, which would hide mistakes.
    for name, weight in peer.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-4, 0)
        elif weight.ndim == 1:
            weight.add_(torch.randn_like(weight) * 0.3)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    return _with_grouped_norms(peer)


def _with_grouped_norms(peer):
    """Mamba-2 is trained with a norm for each group. transformers 5.17 has one for them all."""
    for layer in peer.backbone.layers if peer.config.model_type == "mamba2" else ():
        if not hasattr(norm := layer.mixer.norm, "group_size"):
            norm.group_size = norm.weight.numel() // peer.config.n_groups
            norm.__class__ = transformers.models.zamba2.modeling_zamba2.Zamba2RMSNormGated
    return peer


def make_tokenizer():
    """One token for each byte, so that a character may take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=codec, eos_token="<end>", chat_template=TEMPLATE
    )


def make_sentencepiece_tokenizer():
    """Like Llama 2's: "▁" for a space, and a token for each byte of what has none of its own."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "é", "▁a", "ab"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {piece: n for n, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab, [("▁", "a"), ("a", "b")], add_bos_token=True)


def make_unigram_tokenizer():
    pieces = ["<unk>", "▁", "▁a", "▁.", "▁'", "▁n", *"abnstvre.,'"]
    codec = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 0))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    codec.decoder = tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=codec, unk_token="<unk>", clean_up_tokenization_spaces=True
    )


def peer_tokens(peer, prompt, count, **options):
    tokens = peer.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return tokens[0, len(prompt) :].tolist()


def load_peer(folder):
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return _with_grouped_norms(peer.requires_grad_(False))


def edit(path, without=(), **changes):
    """Change the keys of a JSON file, which need not exist."""
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in (values | changes).items() if k not in without}))


def peer_logits(peer, tokens):
    return peer(torch.tensor([tokens])).logits[0].numpy()
