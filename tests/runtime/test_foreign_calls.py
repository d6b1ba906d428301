"""`extend.Foreign` and `extend.borrow`, with PyTorch as the other library."""

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import legato as lg
from legato import extend


def call(foreign, *tensors, make=torch.empty):
    results = []

    def allocate(specs):
        for spec in specs:
            dtype = getattr(torch, spec.dtype.name)
            results.append(make(spec.shape, dtype=dtype, device=tensors[0].device))
        return list(map(to_dlpack, results))

    foreign([to_dlpack(x) for x in tensors], allocate)
    return [x.tolist() for x in results]


@pytest.fixture
def place(device):
    return "cpu" if device == "reference" else device


def test_results_are_written_to_the_callers_memory_and_weights_are_read_where_they_lie(
    device, place
):
    weight = torch.full([1], 2.0, device=place)
    gain = extend.borrow(to_dlpack(weight), device=device)
    function = lg.jit(lambda x: (x * gain, x, x[x > 0], lg.zeros(0)))
    foreign = extend.Foreign(function.compile(lg.Spec(["n"])))
    assert call(foreign, torch.tensor([1.0, -2], device=place)) == [[2, -4], [1, -2], [1], []]
    weight.fill_(3)
    assert call(foreign, torch.ones(1, device=place)) == [[3], [1], [1], []]
    assert call(foreign, torch.ones(0, device=place)) == [[]] * 4


def test_memory_that_does_not_fit_is_refused_before_anything_runs(place):
    foreign = extend.Foreign(lg.jit(lambda x: x + 1).compile(lg.Spec([2, 2])))
    x = torch.zeros(2, 2, device=place)
    mistakes = [
        (lg.SharingError, lambda: call(foreign, x.T)),
        (lg.ShapeError, lambda: call(foreign, x[:1])),
        (lg.DTypeError, lambda: call(foreign, x.double())),
        (lg.ArgumentError, lambda: call(foreign, x, x)),
        (lg.ArgumentError, lambda: call(foreign, x, make=lambda _, **k: torch.empty(3, **k))),
        (lg.SharingError, lambda: foreign([x], list)),
    ]
    for error, mistake in mistakes:
        with pytest.raises(error):
            mistake()
    assert call(foreign, x) == [[[1, 1], [1, 1]]]


def test_a_bound_call_takes_addresses(place):
    foreign = extend.Foreign(lg.jit(lambda x: x[1:] * 2).compile(lg.Spec(["n"])))
    x, results = torch.arange(3.0, device=place), []

    def allocate(specs):
        results.extend(torch.empty(spec.shape, device=place) for spec in specs)
        return [result.data_ptr() for result in results]

    foreign.bind([lg.Spec([3])])([x.data_ptr()], allocate)
    assert [result.tolist() for result in results] == [[2, 4]]
    with pytest.raises(lg.SharingError, match="aligned"):
        foreign.bind([lg.Spec([2])])([x.data_ptr() + 1], allocate)
    with pytest.raises(lg.DTypeError):
        foreign.bind([lg.Spec([3], lg.int32)])


def test_a_misaligned_array_is_refused(cpu):
    misaligned = np.frombuffer(bytearray(9), np.float32, offset=1)
    with pytest.raises(lg.SharingError, match="aligned"):
        extend.borrow(misaligned.__dlpack__(max_version=(1, 0)))


def test_a_result_in_a_donated_argument_is_not_allocated(compiled_device):
    function = lg.jit(lambda x, y: (x * 2, y.at[1].set(x[0])), donate_argnames="y")
    foreign = extend.Foreign(function.compile(lg.Spec([1]), lg.Spec([3])))
    x, y = (torch.full([n], float(n), device=compiled_device) for n in (1, 3))
    assert (foreign.in_place, call(foreign, x, y), y.tolist()) == ({1: 1}, [[2]], [3, 1, 3])


def test_complex_numbers_are_joined_exactly(device):
    z = np.asarray(extend.as_complex(lg.asarray([1.0, -1.0]), lg.asarray([lg.inf, -0.0])))
    assert z.real.tolist() == [1, -1] and np.angle(z).tolist() == pytest.approx([np.pi / 2, -np.pi])
