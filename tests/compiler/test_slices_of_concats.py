"""A slice that lies in one part of a concatenation reads that part."""

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, kernel_names, normal


@pytest.mark.parametrize("key", [np.s_[:3], np.s_[3:], np.s_[4:6], np.s_[2:4], np.s_[3::2]])
def test_slices_are_numpys(compiled_device, key):
    a, b = normal(4, 3), normal(4, 5)
    found = lg.jit(lambda a, b: lg.concat([a, b], axis=1)[1:, key])(a, b)
    assert_close(found, np.concatenate([a, b], 1)[1:, key], 0)


@pytest.mark.parametrize("time", [480_000, lg.Dim("time")])
def test_a_filter_stores_its_outputs_and_state_itself(time):
    specs = lg.Spec([5]), lg.Spec([5]), lg.Spec([64, time]), lg.Spec([64, 4])
    names = kernel_names(lambda b, a, x, zi: lg.signal.lfilter(b, a, x, zi=zi), *specs)
    assert names == ["iir_ends", "iir_outputs"]
