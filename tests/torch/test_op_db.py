"""PyTorch's own OpInfo samples. `op_db.py` says how to run any of them, and prints the counts."""

import fnmatch
import tomllib
import zlib
from pathlib import Path

import pytest
import torch

from tests.torch import op_db

LISTED = tomllib.loads(Path(__file__).with_name("failures.toml").read_text())
# Another release has other ops and samples, and captures others of them.
IS_LISTED_RELEASE = torch.__version__.startswith(LISTED["torch"] + ".")
PARTS = 64


def listed_status(name, mode):
    for entry in LISTED["failures"]:
        is_named = any(fnmatch.fnmatchcase(name, pattern) for pattern in entry["ops"])
        if is_named and mode in entry.get("modes", op_db.MODES):
            return entry["status"]
    return "passed"


def assert_as_listed(mode, device, part):
    """On any release and device, nothing crashes or is wrong, with fallback on or off."""
    surprises = []
    for name, op in op_db.ops(mode).items():
        if zlib.crc32(name.encode()) % PARTS != part:
            continue
        outcome, allowed = op_db.check(name, op, mode, device), op_db.ACCEPTABLE
        if IS_LISTED_RELEASE and not device.startswith("cuda"):
            allowed = [listed_status(name, mode)]
        if outcome.status not in allowed:
            surprises.append(f"{name}: {outcome.status}: {outcome.detail}")
        elif outcome.status != "passed":
            outcome = op_db.check(name, op, mode, device, fallback=True)
            if outcome.status not in ("passed", "uncaptured"):
                surprises.append(f"{name}, with fallback: {outcome.status}: {outcome.detail}")
    assert not surprises, "\n".join(surprises)


@pytest.mark.skipif(not IS_LISTED_RELEASE, reason="the list is of another release of PyTorch")
def test_the_list_of_failures_is_short_and_has_nothing_stale():
    names = op_db.ops("values")
    assert sum(listed_status(name, "values") == "passed" for name in names) >= 590
    for entry in LISTED["failures"]:
        assert entry["status"] in op_db.ACCEPTABLE
        assert all(fnmatch.filter(names, pattern) for pattern in entry["ops"])


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.sampled(64)
def test_values_are_eagers(compiled_device, part):
    assert_as_listed("values", compiled_device, part)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.sampled(32)
def test_gradients_on_the_reference_are_eagers(part):
    assert_as_listed("gradients", "reference", part)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.sampled(64)
def test_values_of_dynamic_sizes_on_the_reference_are_eagers(part):
    assert_as_listed("dynamic", "reference", part)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("mode", ["gradients", "dynamic"])
@pytest.mark.slow
def test_compiled_gradients_and_dynamic_sizes_are_eagers(compiled_device, mode, part):
    assert_as_listed(mode, compiled_device, part)


@pytest.mark.parametrize(
    ("name", "target", "lowering"),
    [
        ("cos", "cos", lambda x: x),
        ("randn_like", "randn_like.default", lambda x: x * 0),
    ],
)
def test_the_sweep_notices_a_wrong_lowering(name, target, lowering, monkeypatch):
    from legato.torch.lowering.registry import LOWERINGS

    monkeypatch.setitem(LOWERINGS, target, lowering)
    assert op_db.check(name, op_db.ops("values")[name], "values", "reference").status == "wrong"
