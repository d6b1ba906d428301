"""One channel from the several of a live stream."""

import numpy as np

from legato.speech.frames import Floats

# A channel is in opposite phase if its correlation with the loudest is under this.
_OPPOSITE = -0.5
# The samples over which earlier ones fade to about a third.
_MEMORY = 500_000


class Mixer:
    """It takes their mean, but first turns over any that would cancel the loudest."""

    def __init__(self) -> None:
        self._products: Floats = np.zeros((0, 0))

    def __call__(self, channels: Floats) -> Floats:
        count, length = channels.shape
        if count == 1:
            return channels.reshape(-1)
        earlier = self._products * np.exp(-length / _MEMORY) if len(self._products) == count else 0
        self._products = products = earlier + np.vecdot(channels[:, None], channels).astype(float)
        loudest = products.diagonal().argmax()
        limit = _OPPOSITE * np.sqrt(products.diagonal() * products[loudest, loudest])
        signs = np.where(products[loudest] < limit, -1, 1).astype(np.float32)
        mean: Floats = (channels * (signs * signs[0])[:, None]).mean(0)
        return mean
