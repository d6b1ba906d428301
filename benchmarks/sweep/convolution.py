"""Convolutions. Both sides get the input in the drawn layout, and legato returns that layout.

PyTorch may return either, has its weights in the one that it computes in, and tries both.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.sweep.problem import Peer, Problem, by, normal, weight


@dataclass(frozen=True)
class Layer:
    channels: int
    out: int
    taps: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    def __str__(self):
        changed = (x for x in ("stride", "dilation", "groups") if getattr(self, x) > 1)
        details = "".join(f", {name} {getattr(self, name)}" for name in changed)
        return f"to {self.out}, {self.taps} taps{details}"

    @property
    def padding(self):
        reach = self.taps - self.stride + 1 if self.transposed else self.taps - 1
        return self.dilation * reach // 2

    def weight_shape(self, rank):
        first, second = (self.channels, self.out) if self.transposed else (self.out, self.channels)
        return first, second // self.groups, *[self.taps] * rank

    def apply(self, nn, operands, flat=False):
        """By `nn`, which is either side's. With `flat`, a sequence is an image of one row."""
        name = f"conv{'_transpose' * self.transposed}{operands[0].ndim - 2}d"
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        if flat:
            options = {key: (int(key != "padding"), value) for key, value in options.items()}
        return getattr(nn, name)(*operands, groups=self.groups, **options)


def _peer(layer, rank, channels_last, layout):
    """Through conv2d, as conv1d would make its input contiguous."""

    def image(x):
        return x.unsqueeze(2) if rank == 1 else x

    def function(x, w, *bias):
        x = image(x.movedim(-1, 1) if channels_last else x).contiguous(memory_format=layout)
        y = layer.apply(F, (x, image(w), *bias), flat=rank == 1)
        y = y.squeeze(2) if rank == 1 else y
        return y.movedim(1, -1) if channels_last else y

    def arrange(x, w, *bias):
        if layout == torch.channels_last:
            w = w.movedim(1, -1).contiguous().movedim(-1, 1)
        return x, w, *bias

    return Peer("NHWC" if layout == torch.channels_last else "NCHW", function, arrange)


def convolution(dtype, batch, extent, layer, channels_last=False, bias=False, backward=False):
    def ours(x, *weights):
        y = layer.apply(lg.nn, (lg.moveaxis(x, -1, 1) if channels_last else x, *weights))
        return lg.moveaxis(y, 1, -1) if channels_last else y

    rank, layouts = len(extent), [torch.contiguous_format, torch.channels_last]
    peers = [_peer(layer, rank, channels_last, x) for x in layouts[:: -1 if channels_last else 1]]
    # Eager PyTorch adds a bias and changes a layout with slow kernels.
    for peer in peers[0 if bias else 1 :]:
        peers.append(replace(peer, name=f"{peer.name}, compiled", is_compiled=True))
    shape = (batch, *extent, layer.channels) if channels_last else (batch, layer.channels, *extent)
    filters, steps = layer.weight_shape(rank), layer.stride**rank
    places = batch * math.prod(extent)
    work = f"{'transposed ' * layer.transposed}convolution {by(batch, layer.channels, *extent)}"
    return Problem(
        f"{work} {layer}" + ", bias" * bias + ", channels last" * channels_last,
        dtype,
        [
            normal(*shape),
            weight(*filters, scale=(math.prod(filters) / layer.out) ** -0.5),
            *[weight(layer.out, scale=0.1)] * bias,
        ],
        ours,
        peers,
        backward,
        flops=2 * math.prod(filters) * (places if layer.transposed else places // steps),
        elements=layer.out * (places * steps if layer.transposed else places // steps),
    )


def _drawn(pick, layer, *extent):
    options = pick.chance(0.4), pick.chance(0.5), pick.backward()
    return convolution(pick.dtype(), pick.batch(32), extent, layer, *options)


def _samples(pick, channels):
    """A vocoder's layers get longer as they get narrower."""
    return pick.size(32, 1000) * max(8192 // channels, 1)


def draw_dense(pick):
    """Front ends, text encoders and post-nets, or subsampling and speaker models in two axes."""
    if pick.chance(0.3):
        channels = pick.choice([32, 64, 128, 176, 256])
        layer = Layer(channels, channels, 3, pick.choice([1, 2]))
        return _drawn(pick, layer, pick.size(50, 1500), pick.choice([10, 20, 39, 40, 80]))
    layers = [(80, 384, 3), (128, 1280, 3), (768, 768, 3, 2), (512, 512, 3, 2), (512, 512, 2, 2)]
    layers += [(192, 768, 3), (192, 384, 5), (512, 512, 5), (256, 1024, 9), (80, 512, 7)]
    layers += [(1024, 1536, 7), (128, 256, 8, 4), (256, 512, 10, 5)]
    return _drawn(pick, Layer(*pick.choice(layers)), pick.size(100, 8000))


def draw_pointwise(pick):
    channels = pick.choice([144, 176, 192, 256, 512, 1024])
    return _drawn(pick, Layer(channels, channels * pick.choice([1, 2]), 1), pick.frames())


def draw_depthwise(pick):
    """Conformers, ConvNeXt vocoders, QuartzNet and Mamba, or FastConformer's subsampling."""
    if pick.chance(0.2):
        layer = Layer(256, 256, 3, 2, groups=256)
        return _drawn(pick, layer, pick.size(50, 1500), pick.choice([20, 32, 40, 64]))
    channels = pick.choice([144, 176, 256, 384, 512, 1024, 1536, 4096])
    taps = 4 if channels > 1024 else pick.choice([3, 7, 9, 15, 31, 33, 63])
    return _drawn(pick, Layer(channels, channels, taps, groups=channels), pick.frames())


def draw_grouped(pick):
    """wav2vec2's positions, or a multi-scale discriminator."""
    if pick.chance(0.5):
        channels, taps = pick.choice([768, 1024]), pick.choice([19, 31, 128])
        return _drawn(pick, Layer(channels, channels, taps, groups=16), pick.size(50, 1500))
    layers = [(128, 128, 2, 4), (128, 256, 2, 16), (256, 512, 4, 16), (1024, 1024, 1, 16)]
    channels, out, stride, groups = pick.choice([*layers, (64, 256, 4, 16)])
    return _drawn(pick, Layer(channels, out, 41, stride, groups=groups), pick.size(128, 8192))


def draw_dilated(pick):
    channels = pick.choice([32, 64, 96, 128, 192, 256, 384, 768])
    layer = Layer(channels, channels, pick.choice([3, 7, 11]), dilation=pick.choice([2, 3, 5, 9]))
    return _drawn(pick, layer, _samples(pick, channels))


def draw_transposed(pick):
    channels, stride = pick.choice([64, 128, 192, 256, 512, 768, 1536]), pick.choice([2, 4, 5, 8])
    layer = Layer(channels, channels // 2, 2 * stride, stride, transposed=True)
    return _drawn(pick, layer, max(_samples(pick, channels) // stride, 32))


def draw_few_channels(pick):
    """The layers next to a waveform or a spectrogram."""
    if pick.chance(0.25):
        layer = Layer(1, pick.choice([32, 176, 256]), 3, pick.choice([1, 2]))
        return _drawn(pick, layer, pick.frames(), pick.choice([80, 128]))
    layers = [(1, 512, 10, 5), (1, 64, 7), (2, 32, 7), (1, 128, 15), (1, 80, 251, 10)]
    layers += [(32, 1, 7), (96, 1, 7), (64, 2, 7), (24, 1, 7)]
    return _drawn(pick, Layer(*pick.choice(layers)), pick.size(8000, 480000))


KINDS = [
    draw_dense,
    draw_depthwise,
    draw_transposed,
    draw_few_channels,
    draw_pointwise,
    draw_dilated,
    draw_grouped,
]
