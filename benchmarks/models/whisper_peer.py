"""Whisper in PyTorch, written for speed: merged projections, a fixed cache, no trip to the host."""

import torch
import torch.nn.functional as F

import legato as lg

CACHE_LENGTH = 128


def log_mel_function(device):
    window = torch.hann_window(400, device=device)
    filters = torch.from_numpy(lg.signal.mel_filters(16000, 400, 80)).to(device)

    def log_mel(audio):
        spectra = torch.view_as_real(
            torch.stft(audio, 400, 160, window=window, return_complex=True)
        )
        levels = (filters @ spectra[..., :-1, :].square().sum(-1)).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax() - 8) + 4) / 4

    return log_mel


class Decoder:
    """Greedy decoding with the weights of a transformers model. All state is changed in place."""

    def __init__(self, model):
        self.decoder = model.model.decoder
        self.heads = model.config.decoder_attention_heads
        like = {"device": model.device, "dtype": model.dtype}
        depth = model.config.d_model // self.heads
        self.merged, self.caches, self.heard = [], [], []
        for layer in self.decoder.layers:
            q, k, v = layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj
            weight = torch.cat([q.weight, k.weight, v.weight])
            self.merged.append((weight, torch.cat([q.bias, torch.zeros_like(q.bias), v.bias])))
            self.caches.append(
                [torch.zeros(1, self.heads, CACHE_LENGTH, depth, **like) for _ in "kv"]
            )
            self.heard.append([torch.zeros(1, self.heads, 1500, depth, **like) for _ in "kv"])
        self.token, self.position = (
            torch.zeros(1, dtype=torch.long, device=model.device) for _ in "tp"
        )

    def split(self, x):
        return x.view(1, -1, self.heads, x.shape[-1] // self.heads).transpose(1, 2)

    def listen(self, encoded):
        for layer, (keys, values) in zip(self.decoder.layers, self.heard, strict=True):
            keys.copy_(self.split(layer.encoder_attn.k_proj(encoded)))
            values.copy_(self.split(layer.encoder_attn.v_proj(encoded)))

    def step(self):
        decoder, position = self.decoder, self.position
        x = decoder.embed_tokens(self.token) + decoder.embed_positions.weight[position]
        seen = (torch.arange(CACHE_LENGTH, device=x.device) <= position)[None]
        for layer, merged, (keys, values), heard in zip(
            decoder.layers, self.merged, self.caches, self.heard, strict=True
        ):
            q, k, v = map(self.split, F.linear(layer.self_attn_layer_norm(x), *merged).chunk(3, -1))
            keys[:, :, position], values[:, :, position] = k, v
            mixed = F.scaled_dot_product_attention(q, keys, values, seen)
            x = x + layer.self_attn.out_proj(mixed.reshape(1, -1))
            q = self.split(layer.encoder_attn.q_proj(layer.encoder_attn_layer_norm(x)))
            x = x + layer.encoder_attn.out_proj(
                F.scaled_dot_product_attention(q, *heard).reshape(1, -1)
            )
            x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
        self.token.copy_(F.linear(decoder.layer_norm(x), decoder.embed_tokens.weight).argmax(-1))
        self.position.add_(1)

    def generate(self, step, prompt, count):
        """`count` tokens after `prompt`, where `step` is some form of `self.step`."""
        self.position.zero_()
        for token in prompt[:-1]:
            self.token.fill_(token)
            step()
        self.token.fill_(prompt[-1])
        return [(step(), self.token.item())[1] for _ in range(count)]
