"""The example that serves many streams from a pool of states."""

import runpy
from types import SimpleNamespace

import numpy as np

import legato as lg
from tests.support import ROOT, assert_close

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "streams.py")))


def test_each_stream_matches_its_run_alone_and_serving_compiles_nothing(compiled_device):
    rng = np.random.default_rng(0)
    weights, streams = example.initial_weights(rng), example.random_streams(rng)
    step = example.compile_step(weights)
    compiled = lg.compile_count()
    outputs, crowds = example.serve(step, streams, rng)
    assert lg.compile_count() == compiled
    assert max(crowds) == 200 < len(streams)

    alone = lg.jit(lambda x: example.layer(weights, x)[0], dynamic={"x": {1: "time"}})
    for stream, chunks in zip(streams, outputs, strict=True):
        whole = alone(stream.reshape(1, -1, example.WIDTH))
        assert_close(np.concatenate(chunks)[None], whole, 1e-4)
