"""An IIR filter, against torchaudio's, which must be installed.

The peer filters in float32, and legato in float64. The peer takes so long that it is not captured
in a graph.
"""

import scipy.signal
import torch

import legato as lg
from benchmarks.timing import DEVICE, Row, Work, noise, require_agreement, wall

CLIPS, SAMPLES = 64, 30 * 16000


def rows():
    from torchaudio.functional import lfilter

    torch.manual_seed(0)
    b, a = (
        torch.tensor(y, dtype=torch.float32, device=DEVICE) for y in scipy.signal.butter(4, 0.2)
    )
    x = noise(CLIPS, SAMPLES)
    work = Work(f"lfilter, order 4, {CLIPS} rows of {SAMPLES}", lg.signal.lfilter, [b, a, x])

    def theirs():
        return lfilter(x, a, b, clamp=False)

    require_agreement(work.name, work.run(), theirs(), 1e-5)
    seconds = wall(theirs, torch.cuda.synchronize, repeats=7)
    yield Row(work.name, "torchaudio", work.seconds, seconds, 10)
