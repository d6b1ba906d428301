"""Data-parallel training of a small denoiser, compiled by legato, under legato's mel loss.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--shard]

Each process takes a GPU of its own, or the CPU if there are too few. PyTorch's
DistributedDataParallel averages the gradients. With --shard, FSDP2 does, and each process keeps
only its share of the weights and of the optimizer's state.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import legato.torch

RATE = 16000
SAMPLES = 2048


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.widen = nn.Conv1d(1, channels, 15, padding=7)
        self.narrow = nn.Conv1d(channels, 1, 15, padding=7)

    def forward(self, x):
        return x + self.narrow(nn.functional.gelu(self.widen(x)))


def denoiser():
    return nn.Sequential(Block(16), Block(16))


def clips(count, generator):
    """Tones in noise, and the tones alone."""
    pitches = 0.05 + 0.2 * torch.rand(count, 1, 1, generator=generator)
    clean = torch.sin(pitches * torch.arange(SAMPLES))
    return clean + 0.3 * torch.randn(clean.shape, generator=generator), clean


def loss_of(estimate, clean):
    spectral = legato.torch.mel_loss(estimate, clean, RATE, n_ffts=(64, 256), n_mels=(10, 40))
    return nn.functional.l1_loss(estimate, clean) + 0.1 * spectral


def sharded(module, device):
    """A block gathers its weights as it is about to run.

    FSDP2's hooks end a graph, and Dynamo starts none inside a class of `torch.nn`. So shard blocks
    of your own, and not their layers, which would then not be compiled.
    """
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    for block in module:
        fully_shard(block, mesh=mesh)
    return fully_shard(module, mesh=mesh)


def train(options, device):
    rank = distributed.get_rank()
    torch.manual_seed(0)
    module = denoiser().to(device)
    if options.shard:
        model = torch.compile(sharded(module, device), backend="legato")
    else:
        model = torch.compile(nn.parallel.DistributedDataParallel(module), backend="legato")
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    generator = torch.Generator().manual_seed(rank)
    for step in range(options.steps):
        noisy, clean = (x.to(device) for x in clips(4, generator))
        loss = loss_of(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % 10 == 0 or step == options.steps - 1):
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    weights = module.state_dict()
    if options.shard:
        weights = {name: x.full_tensor() for name, x in weights.items()}
    if rank == 0 and options.save:
        torch.save(weights, options.save)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--shard", action="store_true", help="use FSDP2")
    parser.add_argument("--save", metavar="FILE", help="where to write the trained weights")
    options = parser.parse_args()

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if has_gpus else "gloo")
    # The model must go first: freeing it as the group's last owner can deadlock on the GIL.
    train(options, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
