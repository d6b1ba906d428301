"""The cost of a call: a one-kernel program and a wait, against the driver's bare graph launch."""

import numpy as np
import torch
from cuda.bindings import driver

import legato as lg
from benchmarks.timing import Row, graphed, require_agreement, wall

REPEATS = 3000


def rows():
    host = np.arange(128, dtype=np.float32)
    tensor = torch.from_numpy(host).cuda()
    graph, expected = graphed(lambda: tensor + 1)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    executable = driver.CUgraphExec(graph.raw_cuda_graph_exec())
    handle = driver.CUstream(stream.cuda_stream)
    bare = wall(
        lambda: driver.cuGraphLaunch(executable, handle),
        lambda: driver.cuStreamSynchronize(handle),
        repeats=REPEATS,
    )

    x, function = lg.asarray(host, device="cuda"), lg.jit(lambda x: x + 1)
    require_agreement("x + 1", function(x), expected, 0)
    ours = wall(lambda: function(x), lg.synchronize, repeats=REPEATS)
    yield Row("Call one kernel and wait", "bare graph launch", ours, bare, 1 / 3)
