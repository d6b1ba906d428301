import pytest
import torch

from examples import distributed
from tests.support import ROOT, run_python
from tests.torch.support import assert_agree

STEPS = 3


def run_two(*script, **environment):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = run_python(*launcher, "--nproc-per-node", 2, *script, **environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_collectives_and_tensor_parallelism_agree_with_eager():
    run_two("-m", "tests.torch.two_ranks")


@pytest.mark.parametrize("flags", [[], ["--shard"]], ids=["ddp", "fsdp2"])
def test_two_processes_train_as_one_eager_process_does_on_both_their_batches(flags, tmp_path):
    script = [ROOT / "examples" / "distributed.py", "--steps", STEPS, "--save", tmp_path / "w.pt"]
    done = run_two(*script, *flags, TORCH_LOGS="aot_graphs")
    assert "aten.convolution_backward" in done.stderr, "the model was not compiled"

    torch.manual_seed(0)
    model = distributed.denoiser()
    start = [x.detach().clone() for x in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    generators = [torch.Generator().manual_seed(rank) for rank in range(2)]
    for _ in range(STEPS):
        batches = [distributed.clips(4, generator) for generator in generators]
        noisy, clean = map(torch.cat, zip(*batches, strict=True))
        optimizer.zero_grad()
        distributed.loss_of(model(noisy), clean).backward()
        optimizer.step()

    def changes(weights):
        return torch.cat([(a - b).flatten() for a, b in zip(weights, start, strict=True)])

    trained = torch.load(tmp_path / "w.pt").values()
    assert_agree(changes(trained), changes(model.parameters()), 1e-2)
