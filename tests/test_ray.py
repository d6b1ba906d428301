import numpy as np
import pytest

import legato as lg
from legato.ray import Predictor
from tests.support import environment_with


@pytest.fixture
def saved(tmp_path, cpu):
    def function(x, pair):
        return {"total": x.sum(1) * pair[0], "first": x[:, :2] + pair[1][:, None]}

    rows = lg.Spec(["rows"])
    lg.jit(function).compile(lg.Spec(["rows", 3]), (rows, rows)).save(tmp_path / "f.legato")
    return tmp_path / "f.legato"


def test_a_predictor_maps_the_batches_of_a_dataset(saved, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # It keeps Ray on loopback.
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", environment_with()["PYTHONPATH"])
    ray.init("local", num_cpus=2, include_dashboard=False)
    try:
        one = np.float32(1)
        rows = [{"id": n, "x": np.full(3, n * one), "pair.0": one, "pair.1": one} for n in range(7)]
        options = {"fn_constructor_args": [saved], "fn_constructor_kwargs": {"device": "cpu"}}
        pool = ray.data.ActorPoolStrategy(size=1)
        found = ray.data.from_items(rows).map_batches(
            Predictor, batch_size=3, compute=pool, **options
        )
        found = {row["id"]: (row["total"], row["first"].tolist()) for row in found.take_all()}
    finally:
        ray.shutdown()
    assert found == {n: (3 * n, [n + 1] * 2) for n in range(7)}


def test_lists_are_stacked_and_a_missing_or_ragged_column_is_named(saved):
    predictor, ones = Predictor(saved), np.ones(2, np.float32)
    lists = np.empty(2, object)
    lists[:] = [np.ones(3, np.float32), np.zeros(3, np.float32)]
    batch = {"x": lists, "pair.0": ones, "pair.1": ones}
    assert predictor(batch)["total"].tolist() == [3, 0]
    lists[1] = ones
    with pytest.raises(lg.ShapeError, match="'x' differ in shape"):
        predictor(batch)
    with pytest.raises(lg.ArgumentError, match="no column"):
        predictor({"y": ones})
