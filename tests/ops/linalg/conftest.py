import pytest

import legato as lg


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield
