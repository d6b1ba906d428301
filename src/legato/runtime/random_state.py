"""Programs that draw other random numbers at each call, though their graphs are pure."""

import secrets
from dataclasses import dataclass

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core import pytrees
from legato.runtime.traced import Traced


@dataclass(frozen=True)
class Stochastic(Traced):
    """A function whose last parameter, a seed and the number of the call, no caller gives."""

    #: With none, each call has a new one, so that forked processes do not repeat each other.
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        last = [*self.signature.parameters.parameters][-1:]
        is_last = last and self.structures[-1:] == ((last[0], pytrees.flatten(0)[1]),)
        if not (is_last and self.graph.inputs[-1].type is TensorType((2,), dtypes.uint64)):
            raise ArgumentError("the last parameter must be the random state, two uint64")

    @property
    def state_name(self) -> str:
        return self.structures[-1][0]

    def state(self, call: int) -> HostArray:
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return np.array([seed, call], np.uint64)
