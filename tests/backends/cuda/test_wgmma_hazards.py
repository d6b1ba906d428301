"""No compiled kernel touches a wgmma's registers while it may be in flight. This needs no GPU."""

import pytest

import legato as lg
from legato import nn
from legato.backends.cuda.nvrtc import Nvrtc, all_sources
from tests.backends.cuda.sass import Instruction, disassembled, wgmma_hazards
from tests.quantized_weights import random_weight


def half(*shape):
    return lg.Spec(shape, lg.bfloat16)


def with_gradient(function):
    return lg.value_and_grad(lambda *xs: function(*xs).astype(lg.float32).sum())


def quantized(format, rows):
    return nn.QuantizedLinear(random_weight(format, 2048, 1024, lg.bfloat16)[0]), half(rows, 1024)


#: Each gives a function and its arguments.
PROGRAMS = {
    "gemm": lambda: (lambda x, w: nn.gelu(nn.linear(x, w)), half(4096, 512), half(4096, 512)),
    "small gemm": lambda: (nn.linear, half(100, 4096), half(4096, 4096)),
    "int4 gemm": lambda: quantized("int4/32", 2048),
    "small int8 gemm": lambda: quantized("int8/32", 32),
    "fp8 gemm": lambda: quantized("fp8/row", 2048),
    "attention": lambda: (
        with_gradient(lambda q: nn.attention(q, q, q, causal=True)),
        half(4, 16, 2048, 64),
    ),
    "experts": lambda: (
        with_gradient(lambda w, x, groups: nn.grouped_matmul(x, w, groups)),
        *(half(16, 512, 512), half(4096, 512), lg.Spec([4096], lg.int32)),
    ),
    "ssd": lambda: (
        with_gradient(lambda x, dt, a, b: nn.ssd(x, dt, a, b, b)[0]),
        *(half(4, 1024, 32, 64), lg.Spec([4, 1024, 32]), lg.Spec([32]), half(4, 1024, 1, 128)),
    ),
    "delta rule": lambda: (
        with_gradient(lambda q, g: nn.gated_delta_rule(q, q, q, g=g, beta=g)[0]),
        *(half(8, 512, 32, 128), lg.Spec([8, 512, 32])),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(3)
def test_the_assembler_has_kept_to_the_waits(name):
    function, *arguments = PROGRAMS[name]()
    (plan,) = lg.jit(function).compile(*arguments, target="sm_90")._target_plans
    kernels = list(map(disassembled, Nvrtc(90).cubins(all_sources(plan), {}).values()))
    assert any("GMMA" in x.op for code, _ in kernels for x in code)
    assert [hazard for kernel in kernels for hazard in wgmma_hazards(*kernel)] == []


@pytest.mark.parametrize(("pending", "found"), [("0x0", []), ("0x1", ["F2FP R2, R25, R24"])])
def test_a_read_before_its_wait_is_found(pending, found):
    lines = [
        ("HGMMA.64x16x16.F32", "R24, R4, gdesc[UR4], R24, gsb0"),
        ("WARPGROUP.DEPBAR.LE", f"gsb0, {pending}"),
        ("F2FP", "R2, R25, R24"),
    ]
    assert wgmma_hazards([Instruction(False, *line) for line in lines], {}) == found
