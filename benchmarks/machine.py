"""What the benchmarks run on."""

import os
from dataclasses import dataclass

import torch

import legato as lg
from benchmarks import processes

#: The GPU memory to count on for each process, with its context and its libraries.
PROCESS_BYTES = 6 << 30


@dataclass(frozen=True)
class Machine:
    cores: int
    #: None unless both legato and PyTorch can use it.
    card: str | None = None
    free_bytes: int = 0

    @property
    def places(self):
        """How many jobs can run at once."""
        fitting = self.free_bytes // PROCESS_BYTES if self.card else self.cores
        return max(min(self.cores, fitting), 1)

    def __str__(self):
        versions = f"legato {lg.__version__}, PyTorch {torch.__version__}"
        return f"{self.card or 'No GPU'}; {self.cores} CPU cores; {versions}"


def _describe():
    cores = len(os.sched_getaffinity(0))
    if torch.cuda.is_available() and lg.devices()[0].startswith("cuda"):
        yield Machine(cores, torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0])
    else:
        yield Machine(cores)


def this_machine():
    """Asked in another process, so that this one can still fork."""
    ((_, found),) = processes.run([processes.Job("machine", _describe)], 1)
    if isinstance(found, processes.Failure):
        raise SystemExit(found.message)
    return found


def configure_pytorch():
    """Its fastest settings that keep float32's precision, as legato does."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
