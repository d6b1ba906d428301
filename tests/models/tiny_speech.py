"""Small Parakeets and wav2vec2s of transformers, with random weights, and what they give."""

import contextlib
import functools
import itertools
import json
import string

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LETTERS = string.ascii_lowercase
ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "subsampling_conv_channels": 16,
}
WAV2VEC2 = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "conv_dim": [16] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
PLAIN = {"attention_bias": False, "convolution_bias": False, "scale_input": False}
#: Each one's class and settings.
KINDS = {
    "parakeet_ctc": ("ParakeetForCTC", {}),
    "parakeet_rnnt": ("ParakeetForRNNT", {"conv_kernel_size": 5}),
    "parakeet_tdt": ("ParakeetForTDT", PLAIN | {"num_mel_bins": 128}),
    "wav2vec2": ("Wav2Vec2ForCTC", {}),
    "wav2vec2_large": ("Wav2Vec2ForCTC", LARGE | {"num_conv_pos_embeddings": 15}),
    "hubert": ("HubertForCTC", {"feat_proj_layer_norm": False, "conv_pos_batch_norm": True}),
    "wavlm": ("WavLMForCTC", {"num_buckets": 32, "max_bucket_distance": 60}),
    "wavlm_large": ("WavLMForCTC", LARGE),
}


def save_parakeet_processor(folder, pieces, mels):
    """The token after `pieces` is the blank."""
    vocab = {x: n for n, x in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [], unk_token=pieces[0]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=backend, unk_token=pieces[0], pad_token="<pad>"
    )
    tokenizer.save_pretrained(folder)
    extractor = {"feature_extractor_type": "ParakeetFeatureExtractor", "feature_size": mels}
    (folder / "preprocessor_config.json").write_text(json.dumps(extractor))


def _parakeet(name, settings, folder):
    pieces = ["<unk>", "▁", ".", *LETTERS, *(f"▁{x}" for x in LETTERS), "▁th", "ing", "er"]
    save_parakeet_processor(folder, pieces, settings.get("num_mel_bins", 80))
    blank, model_class = len(pieces), getattr(transformers, name)
    head = {"blank_token_id": blank, "decoder_hidden_size": 32, "max_symbols_per_step": 3}
    head = {} if name == "ParakeetForCTC" else head
    config = model_class.config_class(
        encoder_config=ENCODER | settings, vocab_size=blank + 1, pad_token_id=blank, **head
    )
    return model_class(config)


def _wav2vec2(name, settings, folder):
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *LETTERS.upper()]
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(pieces)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**WAV2VEC2 | settings))


class Peer:
    """It is saved in `folder`. Every weight matters, and a good share of its labels are blanks."""

    def __init__(self, kind, folder):
        name, settings = KINDS[kind]
        torch.manual_seed(0)
        make = _parakeet if kind.startswith("parakeet") else _wav2vec2
        self.kind, self.folder, self.model = kind, folder, make(name, settings, folder).eval()
        self.blank, self.is_transducer = (
            self.model.config.pad_token_id,
            hasattr(self.model, "joint"),
        )
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        for name, x in self.model.state_dict().items():
            if x.ndim > 1:
                x.normal_(0, x[0].numel() ** -0.5)
            elif x.ndim:
                x.uniform_(*(-0.1, 0.1) if name.endswith(("bias", "mean")) else (0.7, 1.3))
        self._balance_head()
        self.model.save_pretrained(folder)

    @torch.no_grad()
    def _balance_head(self):
        """A random encoder's output is mostly constant, and would always give one label."""
        model, states = self.model, torch.from_numpy(self.encoded(sound(3)))
        names = "encoder_projector", "ctc_head", "lm_head"
        first = next(getattr(model, x) for x in names if hasattr(model, x))
        first.weight *= 2 / states.std(0).mean()
        first.bias.copy_(-first.weight.flatten(1) @ states.mean(0))
        head, inputs = first, states
        if self.is_transducer:
            model.decoder.embedding.weight *= 20
            model.decoder.decoder_projector.weight *= 8
            predicted = model.decoder(torch.randint(self.blank, (1, len(states))))[0]
            head, inputs = model.joint.head, torch.relu(first(states) + predicted)
            head.bias.copy_(-head.weight @ inputs.mean(0))
        logits = (inputs @ head.weight.flatten(1).T + head.bias)[:, : model.config.vocab_size]
        head.bias[self.blank] += (logits.max(1).values - logits[:, self.blank]).median()
        while self.is_transducer and len(self.tokens(sound(3))) > len(states):
            head.bias[self.blank] += 0.25

    def _limit_symbols(self):
        """As NeMo does. transformers' TDT may stay at one frame for ever."""
        config, stayed = self.model.config, 0

        def hook(module, inputs, logits):
            nonlocal stayed
            tokens, durations = logits[0, 0, 0].split(config.vocab_size)
            stayed = stayed + 1 if tokens.argmax() != self.blank and not durations.argmax() else 0
            if stayed == config.max_symbols_per_step:
                durations[1], stayed = durations[0] + 1, 0

        return self.model.joint.register_forward_hook(hook)

    def _inputs(self, samples):
        return self.extractor(samples, sampling_rate=16000, return_tensors="pt")

    @torch.no_grad()
    def encoded(self, samples):
        inputs = self._inputs(samples)
        if not self.kind.startswith("parakeet"):
            return self.model.base_model(**inputs).last_hidden_state[0].numpy()
        found = self.model.encoder(**inputs)
        return found.last_hidden_state[0, : found.attention_mask.sum()].numpy()

    @torch.no_grad()
    def timed_tokens(self, samples):
        """Each with the encoder's frame at which it starts."""
        model, inputs = self.model, self._inputs(samples)
        if self.is_transducer:
            durations = range(model.config.vocab_size, model.joint.head.out_features)
            options = {
                "decoder_start_token_id": self.blank,
                "suppress_tokens": [*durations] or None,
            }
            with self._limit_symbols() if durations else contextlib.nullcontext():
                found = model.generate(**inputs, **options, max_new_tokens=10_000)
            starts = found.durations.cumsum(1) - found.durations
            pairs = zip(found.sequences[0].tolist(), starts[0].tolist(), strict=True)
        else:
            labels = model(**inputs).logits[0, : len(self.encoded(samples))].argmax(-1).tolist()
            runs = itertools.groupby(enumerate(labels), lambda pair: pair[1])
            pairs = ((label, next(run)[0]) for label, run in runs)
        return [(token, start) for token, start in pairs if token != self.blank]

    def tokens(self, samples):
        return [token for token, _ in self.timed_tokens(samples)]

    def text(self, samples):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        kept = [x for x in self.tokens(samples) if x not in tokenizer.all_special_ids or x == 4]
        return " ".join(tokenizer.decode(kept, group_tokens=False).split())


@functools.cache
def sound(seconds, seed=0):
    """Tones and noise that change ten times a second."""
    random, count = np.random.default_rng(seed), round(seconds * 16000)
    steps = (np.repeat(random.random(count // 1600 + 1), 1600)[:count] for _ in range(3))
    pitch, level, hiss = steps
    tone = np.sin(np.cumsum(0.03 * 40**pitch)) * level
    return (
        (tone + hiss**4 * random.standard_normal(count) + 0.01 * random.random(count)) / 4
    ).astype("f")
