"""ResNet with bottlenecks, written plainly. Weights have the names that torchvision gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import legato as lg
from legato import nn


@dataclass(frozen=True)
class ResNet:
    weights: Mapping[str, lg.Array]
    #: The number of blocks in each stage.
    depths: Sequence[int]

    def __call__(self, images):
        """The logits for `images` [N, C, H, W]."""
        x = nn.relu(self.convolve("conv1", "bn1", images, stride=2))
        x = nn.max_pool2d(x, 3, stride=2, padding=1)
        for stage, depth in enumerate(self.depths, 1):
            for n in range(depth):
                x = self.block(f"layer{stage}.{n}", x, stride=2 if stage > 1 and n == 0 else 1)
        x = nn.adaptive_avg_pool2d(x, 1).reshape(x.shape[:2])
        return nn.linear(x, self.weights["fc.weight"], self.weights["fc.bias"])

    def block(self, name, x, stride):
        y = nn.relu(self.convolve(f"{name}.conv1", f"{name}.bn1", x))
        y = nn.relu(self.convolve(f"{name}.conv2", f"{name}.bn2", y, stride))
        y = self.convolve(f"{name}.conv3", f"{name}.bn3", y)
        if y.shape != x.shape:
            x = self.convolve(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        return nn.relu(x + y)

    def convolve(self, name, norm, x, stride=1):
        weight = self.weights[f"{name}.weight"]
        x = nn.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return nn.batch_norm(x, *(self.weights[f"{norm}.{part}"] for part in parts))
