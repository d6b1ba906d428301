"""The sweep's drawing and checking, and the processes that the benchmarks run in."""

import os
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import legato as lg
from benchmarks import device_time, processes
from benchmarks.exclusive import alone, clock
from benchmarks.sweep import attention, matmul, sorting
from benchmarks.sweep.command import summary
from benchmarks.sweep.draws import FAMILIES, draws
from benchmarks.sweep.problem import BF16, FP16, FP32
from benchmarks.sweep.sizes import Picker
from benchmarks.sweep.trial import Trial, check


@pytest.fixture
def on_the_host():
    with lg.default_device("reference"):
        yield


def names(drawn):
    return [x.problem.name for x in drawn]


def test_a_seed_fixes_its_draws_whatever_else_is_asked_for():
    whole = draws(1)
    assert names(whole) == names(draws(1)) == names(draws(1, 400))[:172]
    assert names(draws(1, families=["scan"])) == names(x for x in whole if x.family == "scan")
    assert len(set(names(whole)) & set(names(draws(2)))) < 5


def test_a_seed_draws_every_family_dtype_and_direction():
    whole = draws(1)
    counts = Counter(x.family for x in whole)
    assert len(whole) == 172
    assert all(counts[family] >= len(kinds) for family, (kinds, _) in FAMILIES.items())
    found = {(x.problem.dtype, x.problem.backward) for x in whole}
    assert found >= {(dtype, way) for dtype in (FP16, BF16, FP32) for way in (False, True)}


@pytest.mark.parametrize("family", FAMILIES)
def test_both_sides_give_the_reference_for_a_small_draw_of_each_kind(family, on_the_host):
    for kind in (x for x in FAMILIES[family][0] if x is not attention.draw_dropout):
        drawn = (kind(Picker(n)) for n in range(100))
        problem = min(drawn, key=lambda x: x.largest + x.flops / 100)
        trial = Trial(
            replace(problem, peers=[x for x in problem.peers if not x.is_compiled]), "cpu"
        )
        trial.check()
        calls = dict(trial.peers())
        assert calls
        for call in calls.values() if family != "sort" and not problem.reveal else ():
            check(call(), trial.expected(), problem.dtype)


def test_a_wrong_gradient_is_refused(on_the_host):
    right = matmul.linear(FP32, 5, 8, 3, backward=True)
    Trial(right, "cpu").check()
    wrong = replace(right, ours=lambda x, w: lg.nn.linear(x, lg.stop_gradient(w)))
    with pytest.raises(SystemExit, match="result 2 is off by 1 "):
        Trial(wrong, "cpu").check()


def test_wrong_positions_are_refused(on_the_host):
    def ours(x):
        values, positions = lg.top_k(x, 2)
        return values, lg.flip(positions, axis=1)

    with pytest.raises(SystemExit, match="6 wrong integers"):
        Trial(replace(sorting.top_k(FP32, 3, 9, 2), ours=ours), "cpu").check()


@pytest.mark.parametrize("value", [0, torch.nan])
def test_one_wrong_element_in_a_large_result_is_refused(value):
    wanted = torch.ones(100_000)
    found = wanted.bfloat16()
    check(found, wanted, BF16)
    found[-1] = value
    with pytest.raises(SystemExit, match="is off by"):
        check(found, wanted, BF16)


@pytest.mark.parametrize(
    ("scans", "sorts", "met"),
    [
        ((1, 4), (1, 1.1), True),
        ((0.6, 9), (2, 2), False),
        ((4, 4), (0.8, 1), False),
        ((1,), (1,), False),
    ],
)
def test_the_summary_holds_draws_families_and_the_whole_to_their_targets(scans, sorts, met):
    ratios = [("scan", x, "a") for x in scans] + [("sort", x, "b") for x in sorts]
    table, found = summary(ratios)
    assert found == met == ("MISSED" not in table)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
class TestProcesses:
    def test_a_job_that_fails_or_dies_loses_no_other(self):
        def wrong():
            yield "first"
            raise SystemExit("wrong")

        jobs = {"wrong": wrong, "dies": lambda: os._exit(3), "right": lambda: [1, 2]}
        found = processes.run([processes.Job(*x) for x in jobs.items()], 1, reuse=True)
        assert [(job.name, result) for job, result in found] == [
            ("wrong", "first"),
            ("wrong", processes.Failure("wrong")),
            ("dies", processes.Failure("its process ended with 3")),
            ("right", 1),
            ("right", 2),
        ]

    def test_while_a_job_is_alone_the_others_and_their_clock_stand_still(self, tmp_path):
        psutil = pytest.importorskip("psutil")

        def until(condition):
            deadline = time.monotonic() + 20
            while not condition() and time.monotonic() < deadline:
                time.sleep(0.01)
            return condition()

        def cold():
            began, start = time.monotonic(), clock()
            (tmp_path / "pid").symlink_to(str(os.getpid()))
            until((tmp_path / "timed").exists)
            counted = clock() - start
            yield time.monotonic() - began - counted >= 0.1

        def timed():
            until((tmp_path / "pid").is_symlink)
            other = psutil.Process(int(os.readlink(tmp_path / "pid")))
            with alone(), alone():
                stopped = until(lambda: other.status() == psutil.STATUS_STOPPED)
                time.sleep(0.1)
            (tmp_path / "timed").touch()
            yield stopped

        jobs = [processes.Job("cold", cold), processes.Job("timed", timed)]
        assert [result for _, result in processes.run(jobs, 2)] == [True, True]


@pytest.mark.gpu
def test_the_graph_that_is_timed_computes_the_programs_results():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    array = lg.asarray(x, device="cuda")
    program = lg.jit(lambda x: lg.sum(x @ x.T, axis=0)).compile(array)
    repeated = device_time.Repeated(program, [array], 3)
    repeated.queue()
    (storage,) = repeated.results
    np.testing.assert_array_equal(storage.read(program(array)._type), (x @ x.T).sum(0))
    assert repeated.calls == 3
