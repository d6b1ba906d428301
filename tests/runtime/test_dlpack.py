"""Sharing memory with NumPy and PyTorch."""

import gc
import weakref

import numpy as np
import pytest
import torch

import legato as lg
from legato.ir.dtypes import ALL
from tests.support import assert_close, normal, run_python

DOUBLE = lg.jit(lambda x: x * 2, donate_argnames="x")


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_dtype_crosses_both_ways_without_a_copy(compiled_device, dtype):
    x = lg.asarray(np.arange(6).reshape(2, 3).astype(dtype))
    tensor = torch.from_dlpack(x)
    assert (str(tensor.dtype), str(tensor.device)) == (f"torch.{dtype}", compiled_device)
    assert tensor.tolist() == x.tolist()
    back = lg.from_dlpack(tensor, copy=False)
    assert_close(back, x, 0)
    assert torch.from_dlpack(back).data_ptr() == tensor.data_ptr()


def test_strided_unaligned_and_empty_tensors_are_copied(compiled_device):
    whole = torch.tensor(normal(6, 10), device=compiled_device)
    for tensor in (
        whole.T,
        whole[1:, ::3],
        whole[1:],
        whole[:0],
        whole[2, 3],
        whole[:1].expand(4, 10),
    ):
        assert_close(lg.from_dlpack(tensor) * 1, tensor.cpu().numpy(), 0)
    assert_close(lg.from_dlpack(normal(6, 10)[::-1, ::-2]), normal(6, 10)[::-1, ::-2], 0)
    with pytest.raises(BufferError, match="not dense"):
        lg.from_dlpack(whole.T, copy=False)


def test_shared_memory_is_never_donated(compiled_device):
    tensor, x = torch.ones(4, device=compiled_device), lg.ones(4)
    lent = torch.from_dlpack(x)
    assert DOUBLE(lg.from_dlpack(tensor)).tolist() == DOUBLE(x).tolist() == [2] * 4
    assert tensor.tolist() == lent.tolist() == [1] * 4


def test_a_copy_is_apart_from_its_source(compiled_device):
    tensor = torch.ones(4, device=compiled_device, dtype=torch.bfloat16)
    assert lg.add(tensor, 1).tolist() == lg.jit(lambda x: x + 1)(tensor).tolist() == [2] * 4
    slowly_add(lg.ones(1), 1)
    copies = (
        lg.from_dlpack(tensor, copy=True),
        lg.asarray(tensor),
        lg.from_dlpack(tensor, device="reference"),
    )
    tensor += 1
    assert [x.tolist() for x in copies] == [[1] * 4] * 3
    assert np.from_dlpack(lg.ones(2), device="cpu", copy=True).tolist() == [1, 1]


def test_memory_lives_as_long_as_either_side_uses_it(cpu):
    host = np.ones(4, np.float32)
    x, alive = lg.from_dlpack(host), weakref.ref(host)
    tensor = torch.from_dlpack(x)
    del host, x
    gc.collect()
    assert alive() is not None
    assert tensor.tolist() == [1] * 4
    del tensor
    gc.collect()
    assert alive() is None


def test_a_process_that_holds_shared_memory_exits_cleanly(compiled_device):
    code = "import torch, legato as lg; x = lg.from_dlpack(torch.from_dlpack(lg.ones(2)))\n"
    code += "capsule = x.__dlpack__()"
    done = run_python("-c", code, LEGATO_DEVICE=compiled_device)
    assert (done.returncode, done.stderr) == (0, "")


def test_what_cannot_be_shared_is_a_clear_error(cpu):
    with pytest.raises(TypeError, match="with __dlpack__, not list"):
        lg.from_dlpack([1])
    for tensor in (torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.float8_e5m2fnuz)):
        with pytest.raises(lg.SharingError):
            lg.from_dlpack(tensor)
    with pytest.raises(lg.SharingError, match="resolve_neg"):
        lg.asarray(torch.tensor([1 + 2j]).conj().imag)
    with pytest.raises(ValueError, match="not a stream"):
        lg.ones(2).__dlpack__(stream=5)


def test_an_array_that_numpy_can_read_needs_no_capsule(cpu):
    class Packed:
        def __array__(self, dtype=None, copy=None):
            return np.array([True, False])

        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            raise TypeError("bits cannot be shared")

    assert lg.asarray(Packed()).tolist() == [True, False]


def test_a_bad_index_is_reported_before_its_result_is_lent(gpu):
    with pytest.raises(IndexError):
        torch.from_dlpack(lg.ones(3)[lg.asarray([5])])


SLOW = 200_000_000


@lg.jit
def slowly_add(x, amount):
    return x + lg.fori_loop(0, 20_000, lambda i, y: y + 1, 0.0) * amount / 20_000


def test_each_side_waits_for_what_the_other_has_queued(gpu):
    side, ones = torch.cuda.Stream(), lg.ones(1 << 20)
    for n in range(3):
        with torch.cuda.stream(side):
            tensor = torch.from_dlpack(slowly_add(ones, n)) * 1
            torch.cuda._sleep(SLOW)
            tensor += 1
            assert (lg.from_dlpack(tensor) + 0).min().item() == n + 2


def test_neither_side_reuses_memory_that_the_other_has_yet_to_read(gpu):
    side, ones = torch.cuda.Stream(), lg.ones(1 << 20)
    for _ in range(3):
        with torch.cuda.stream(side):
            lent = torch.from_dlpack(ones + 1)
            torch.cuda._sleep(SLOW)
            total = lent.sum()
            del lent
            overwriting = [ones + 5 for _ in range(4)]
            assert (total.item(), overwriting[0][0].item()) == (2 << 20, 6)

        result = slowly_add(lg.from_dlpack(torch.ones(1 << 20, device="cuda")), 1)
        others = [torch.full((1 << 20,), 7.0, device="cuda") for _ in range(4)]
        assert (result.max().item(), others[0][0].item()) == (2, 7)
    del result
    held = torch.cuda.memory_allocated()
    lg.from_dlpack(torch.ones(1 << 20, device="cuda")) + 1
    lg.synchronize()
    assert torch.cuda.memory_allocated() <= held


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("step", [1, 2])
def test_a_read_only_array_stays_so_and_a_copy_of_it_does_not(step, cpu):
    source = read_only(np.arange(8.0))[::step]
    x = lg.from_dlpack(source)
    for shared in (x, x.reshape(2, -1), lg.from_dlpack(x)):
        assert np.from_dlpack(shared).flags.writeable == np.from_dlpack(source).flags.writeable
    for copy in (np.from_dlpack(x, copy=True), np.from_dlpack(lg.from_dlpack(source, copy=True))):
        assert copy.flags.writeable and not np.shares_memory(copy, source)
    assert np.from_dlpack(lg.from_dlpack(np.arange(8.0))).flags.writeable
    assert DOUBLE(x).tolist() == (2 * source).tolist() == list(range(0, 16, 2 * step))


def test_a_taker_that_cannot_be_told_that_memory_is_read_only_gets_a_copy(cpu):
    source = read_only(np.ones(4))
    x = lg.from_dlpack(source)
    torch.from_dlpack(x.__dlpack__()).zero_()
    assert source.tolist() == [1] * 4
    for array in (source, x):
        with pytest.raises(BufferError, match=r"read-?only"):
            array.__dlpack__(copy=False)
