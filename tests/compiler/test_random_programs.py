import os

import pytest

from tests.compiler.random_programs import RandomProgram
from tests.support import assert_close

# Set LEGATO_TEST_PROGRAMS to search further than the suite does.
SEEDS = range(int(os.environ.get("LEGATO_TEST_PROGRAMS", "150")))


def assert_exact(program):
    compiled, reference = program.compile(), program.compile(device="reference")
    for sizes in program.bindings:
        inputs = program.inputs(sizes)
        assert_close(compiled(inputs), reference(inputs), tolerance=0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(5)
def test_a_random_program_gives_exactly_the_reference_result(seed, compiled_device):
    assert_exact(RandomProgram(seed))


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_the_variants_with_64_bit_indices_do_too(seed, gpu, monkeypatch):
    monkeypatch.setattr("legato.backends.cuda.codegen.kernel._NARROW_INDEX_LIMIT", -1)
    assert_exact(RandomProgram(seed))
