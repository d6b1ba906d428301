import os
import sys
import warnings
import zlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

import legato as lg

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

HAS_GPU = lg.devices()[0].startswith("cuda")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--host-control", action="store_true", help="see tests/host_control.py")


def pytest_configure(config):
    if config.getoption("--host-control"):
        from tests import host_control

        host_control.install()
    if os.environ.get("LEGATO_REQUIRE_GPU") and not HAS_GPU:
        raise pytest.UsageError("this run needs a GPU, and none is usable; see `legato doctor`")


def device_of(item):
    params = item.callspec.params
    return params.get("device", params.get("compiled_device", "cpu"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow all but one in n of the cases of a test marked `sampled(n)`, apart from those
    on the reference or a GPU.

    The test's name and LEGATO_TEST_SAMPLE say where its sample starts, so sweeps of the same ops
    take different ones, and so do different commits in CI.
    """
    seen, seed = Counter(), os.environ.get("LEGATO_TEST_SAMPLE", "")
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and device_of(item) == "cpu":
            name = item.originalname
            seen[name] += 1
            if (seen[name] + zlib.crc32(f"{name}{seed}".encode())) % sampled.args[0]:
                item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


def on_device(name):
    with lg.default_device(name) as full_name:
        yield full_name


@pytest.fixture(params=["reference", "cpu", CUDA])
def device(request):
    """Runs the test once with each device as the default."""
    yield from on_device(request.param)


@pytest.fixture(params=["cpu", CUDA])
def compiled_device(request):
    """Runs the test once with each device that compiles as the default."""
    yield from on_device(request.param)


@pytest.fixture(params=[CUDA])
def gpu(request):
    yield from on_device(request.param)


@pytest.fixture(params=["own", 86])
def any_gpu(request, gpu):
    """Runs the test with the GPU's own kernels, and with those that an sm_86 would be given."""
    from tests.backends.cuda.stand_ins import stand_in

    yield from on_device(gpu if request.param == "own" else stand_in(request.param))


@pytest.fixture
def cpu():
    yield from on_device("cpu")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `legato` in an empty folder. Gives its status, output and errors."""

    from legato.cli.main import main

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["legato", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
    return call
