"""Run by each of two processes: collectives inside compiled graphs, against eager PyTorch."""

import copy
import warnings

import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from tests.torch.support import assert_agree


def compiled(function, **options):
    return torch.compile(function, backend="legato", fullgraph=True, **options)


def check_collectives(group):
    def function(x):
        gathered = collectives.all_gather_tensor(x.sin(), 1, group)
        total = collectives.all_reduce(x.T * 2, "sum", group)
        mixed = collectives.all_to_all_single(gathered.cos(), None, None, group)
        share = collectives.reduce_scatter_tensor(mixed + 1, "sum", 0, group)
        distributed.all_reduce(x, distributed.ReduceOp.MAX)
        return total + 1, share * 2, x + 1

    ours = compiled(function, dynamic=True)
    for rows in (4, 8):
        x = torch.randn(rows, 3)
        assert_agree(ours(x.clone()), function(x.clone()))


def check_tensor_parallelism(mesh):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), nn.Tanh())
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(copy.deepcopy(whole), mesh, plan)
    x, found = torch.randn(5, 4, requires_grad=True), []
    for side, weights in ((compiled(model), model.parameters()), (whole, whole.parameters())):
        y = side(x)
        found.append([y, *torch.autograd.grad(y.square().sum(), [x, *weights])])
    assert_agree([*found[0][:2], *(x.full_tensor() for x in found[0][2:])], found[1])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "legato runs these ops")
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    check_collectives(distributed.group.WORLD)
    check_tensor_parallelism(init_device_mesh("cpu", (2,)))
    distributed.destroy_process_group()
