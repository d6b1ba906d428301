"""Templates of any dtypes share one kernel, whose blocks take tile after tile."""

import re

import pytest

import legato as lg
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.codegen.kernel import SMEM_ALIGNMENT, prelude
from legato.backends.cuda.nvrtc import Nvrtc, headers
from legato.backends.cuda.target import Target
from legato.loops.printer import memory_type
from legato.runtime.devices import get_device
from tests.backends.cuda.test_other_gpus import plan_of
from tests.support import assert_close, kernel_names, normal

BLOCKS = 3


def masked_attention(dtype):
    qkv = [normal(1, 2, 150, 64, dtype=dtype, seed=seed) for seed in range(3)]
    return lambda q, k, v, mask: lg.nn.attention(q, k, v, mask=mask), [*qkv, normal(150, 150) > -1]


def norm_and_linear(rows, dtype):
    arrays = [normal(rows, 1024, dtype=dtype), (normal(100, 1024) / 32).astype(dtype)]
    return lambda x, w: lg.nn.linear(lg.nn.rms_norm(x, 1024), w), arrays


def decode_attention(dtype):
    shapes = [(2, 4, 1, 64), (2, 4, 300, 64), (2, 4, 300, 64)]
    return lg.nn.attention, [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def fft(dtype):
    """Fewer rows would be spread over smaller blocks."""
    return lg.fft.fft, [(normal(3001, 64) + 1j * normal(3001, 64, seed=1)).astype(dtype)]


#: The parts of each have blocks of the same size.
PARTS = pytest.mark.parametrize(
    "parts",
    [
        [masked_attention(lg.float16), masked_attention(lg.bfloat16)],
        [fft(lg.complex64), masked_attention(lg.bfloat16), fft(lg.complex128)],
        [
            norm_and_linear(4, lg.float16),
            decode_attention(lg.bfloat16),
            norm_and_linear(1, lg.float32),
        ],
    ],
    ids=["one template at two dtypes", "attention and FFTs", "a decode step"],
)


def composed(parts, target):
    """A custom op with a result for each part, whose kernel holds all their templates."""
    arrays = [x for _, arguments in parts for x in arguments]
    inputs = [f"const {memory_type(x.dtype)}* in{n}" for n, x in enumerate(arrays)]
    outputs, definitions, loops, variants, first = [], [], [], [], 0
    for n, (function, arguments) in enumerate(parts):
        plan = plan_of(function, *arguments, backend=CudaBackend(target))
        (step,) = plan.steps
        (variant,) = step.call.variants
        fields = [*(f"in{first + plan.inputs.index(x)}" for x in step.buffers[:-1]), f"out{n}"]
        call = variant.instance.call(f"Io{n}", fields, "tile", f"smem + {SMEM_ALIGNMENT}")
        loops.append(
            f"for (u32 tile = blockIdx.x; tile < {variant.blocks}; tile += gridDim.x) "
            f"{{ {call} __syncthreads(); }}"
        )
        definitions.append(variant.instance.definition(f"Io{n}"))
        outputs.append(f"{memory_type(arguments[0].dtype)}* out{n}")
        variants.append(variant)
        first += len(arguments)
    (threads,) = {variant.threads for variant in variants}
    shared_bytes = SMEM_ALIGNMENT + max(variant.shared_bytes for variant in variants)
    lines = [
        prelude(32),
        *definitions,
        f'extern "C" __global__ void __launch_bounds__({threads})',
        f"composed({', '.join(inputs + outputs)}) {{",
        f"__shared__ __align__({SMEM_ALIGNMENT}) char smem[{shared_bytes}];",
        *loops,
        "}",
    ]
    kernel = lg.extend.Kernel("\n".join(lines), "composed", BLOCKS, threads=threads)

    @lg.extend.custom_op(kernel=lambda *types: kernel)
    def op(*operands):
        rest = iter(operands)
        return tuple(function(*(next(rest) for _ in arguments)) for function, arguments in parts)

    return lambda *operands: op(*operands), arrays


@PARTS
@pytest.mark.parametrize("arch", [80, 90])
def test_templates_of_different_dtypes_compile_into_one_kernel(parts, arch):
    function, arrays = composed(parts, Target.of(arch))
    assert kernel_names(function, *arrays, target=f"sm_{arch}") == ["composed"]


@PARTS
def test_the_one_kernel_gives_each_templates_result(parts, gpu):
    if (arch := get_device(gpu).arch) < 80:
        pytest.skip("FlashAttention needs sm_80")
    function, arrays = composed(parts, Target.of(arch))
    program = lg.jit(function).compile(*arrays)
    assert [kernel.name for kernel in program.explain().kernels] == ["composed"]
    assert_close(program(*arrays), lg.jit(function, device="reference")(*arrays))


TEMPLATE_HEADERS = [name for name in headers() if "/" in name]


def test_every_header_can_be_in_one_translation_unit():
    includes = [f'#include "{name}"' for name in 2 * TEMPLATE_HEADERS]
    assert Nvrtc(90).compile("\n".join([prelude(32), *includes]))


@pytest.mark.parametrize("name", TEMPLATE_HEADERS)
def test_a_header_knows_nothing_of_the_launch_and_leaves_no_macro(name):
    text = headers()[name]
    assert not re.findall(r"blockIdx|gridDim|ctaid|__shared__|reductions\.cuh", text)
    assert re.findall(r"#define (\w+)", text) == re.findall(r"#undef (\w+)", text)


def test_no_if_constexpr_has_a_pragma_for_its_body():
    """If the condition is false, NVRTC 13.0 also drops a following loop that has a pragma."""
    bare = re.compile(r"if constexpr \(.*\)\n#pragma")
    assert [name for name, text in headers().items() if bare.search(text)] == []
