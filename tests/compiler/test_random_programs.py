import os

import pytest

from tests.compiler.random_programs import RandomProgram
from tests.support import assert_close

# Set LEGATO_TEST_PROGRAMS to search further than the suite does.
SEEDS = range(int(os.environ.get("LEGATO_TEST_PROGRAMS", "150")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_exactly_the_reference_result(seed, compiled_device):
    program = RandomProgram(seed)
    compiled, reference = program.compile(), program.compile(device="reference")
    for sizes in program.bindings:
        inputs = program.inputs(sizes)
        assert_close(compiled(inputs), reference(inputs), tolerance=0)
