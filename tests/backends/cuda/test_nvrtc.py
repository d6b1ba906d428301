"""Kernels compile for real GPU models, with no GPU."""

import pytest

import legato as lg
from legato.backends.cuda import nvrtc
from legato.ops.core.definition import REGISTRY
from tests.compiler.random_programs import RandomProgram
from tests.ops.test_samples import all_samples, inputs_of


@pytest.mark.parametrize("op", REGISTRY.values(), ids=REGISTRY)
def test_the_samples_of_every_op_compile(op):
    report = lg.jit(all_samples(op)).compile(inputs_of(op), target="sm_90").explain()
    assert report.target == "sm_90"
    assert report.kernels


@pytest.mark.parametrize("seed", range(12))
def test_every_variant_of_a_random_program_compiles(seed):
    assert RandomProgram(seed).compile(target="sm_75").explain().target == "sm_75"


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown target 'sm_12'.*sm_75.*sm_90"):
        lg.jit(lg.exp).compile(lg.Spec([4]), target="sm_12")


def test_a_changed_header_changes_what_a_cubin_is_known_by(monkeypatch):
    compiler = nvrtc.Nvrtc(90)
    before = compiler.identity, compiler.fingerprint("source")
    changed = nvrtc.headers() | {"common/mma.cuh": "// changed"}
    monkeypatch.setattr(nvrtc, "headers", lambda: changed)
    monkeypatch.setattr(nvrtc, "_headers_digest", nvrtc._headers_digest.__wrapped__)
    assert compiler.identity != before[0]
    assert compiler.fingerprint("source") != before[1]
