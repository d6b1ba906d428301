import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.probe import DeviceInfo, Gpu
from legato.runtime import devices
from tests.support import run_python

WHERE = "import legato as lg; x = lg.ones(2) + 1; print(x.device, x.tolist(), (x * x).tolist())"


def test_the_environment_names_the_default_device():
    assert run_python("-c", WHERE, LEGATO_DEVICE="reference").stdout.startswith("reference ")


def test_without_a_c_compiler_the_cpu_says_so_once_and_works():
    done = run_python("-c", WHERE, LEGATO_DEVICE="cpu", CC="no-such-compiler")
    assert done.stdout == "cpu [2.0, 2.0] [4.0, 4.0]\n"
    assert done.stderr.count("no C compiler") == 1


def test_importing_loads_no_optional_package():
    script = (
        "import legato.models, sys; print({m.split('.')[0] for m in sys.modules} & set(sys.argv))"
    )
    heavy = ["cuda", "nvmath", "torch", "soundfile", "tokenizers", "huggingface_hub", "typer"]
    assert run_python("-c", script, *heavy).stdout == "set()\n"


@pytest.mark.parametrize(
    ("found", "cure"),
    [
        (DeviceInfo((Gpu(0, "Tesla P100", 60, 56),), 13000), "sm_75 is the least"),
        (
            DeviceInfo((Gpu(0, "H100", 90, 132),), 12040, "install driver 580 or later"),
            "install driver 580",
        ),
    ],
)
def test_a_gpu_that_cannot_be_used_gives_a_warning_with_the_cure(monkeypatch, found, cure):
    monkeypatch.setattr(devices, "device_info", lambda: found)
    with pytest.warns(RuntimeWarning, match=cure):
        assert devices._best_device.__wrapped__() == "cpu"


def test_ops_run_where_their_operands_are(compiled_device):
    x = lg.asarray([1.0, 2.0], device="reference")
    results = [x + 1, x + np.ones(2), lg.jit(lambda x: x)(x), lg.where(x > 1, 1, 0), lg.pad(x, 1)]
    assert {result.device for result in results} == {"reference"}
    assert x.to_device(compiled_device).device == lg.ones(1).device == compiled_device


def test_arrays_are_never_moved_unasked(cpu):
    x, y = lg.ones(2, device="reference"), lg.ones(2)
    for call in (lambda: x + y, lambda: lg.jit(lg.exp, device="cpu")(x)):
        with pytest.raises(ValueError, match="to_device"):
            call()


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:99", 0])
def test_an_unknown_device_is_an_error(name):
    with pytest.raises(lg.Error, match=r"unknown device|cannot use cuda:99"):
        lg.ones(1, device=name)


def test_a_second_gpu_has_arrays_and_programs_of_its_own(gpu, monkeypatch):
    """With one GPU in the machine, that one plays both parts."""
    if "cuda:1" not in lg.devices():
        from legato.backends.cuda.device import CudaDevice

        twin = CudaDevice(devices.device_info().gpus[0])
        twin.name = twin.context.name = "cuda:1"
        monkeypatch.setitem(devices._opened, "cuda:1", twin)
    w = lg.ones((300, 300), device="cuda:0")
    f = lg.jit(lambda x: (x @ w + 1) @ w)
    first = f(lg.ones((300, 300), device="cuda:0"))
    second = f(first.to_device("cuda:1") * 0 + 1)
    assert (first.device, second.device) == ("cuda:0", "cuda:1")
    assert first.min().item() == second.max().item() == 301 * 300
    with pytest.raises(ValueError, match="to_device"):
        first + second
