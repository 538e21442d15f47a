import pytest

from compat._selftest.fixtures.recipes import fresh_te


@pytest.fixture(autouse=True)
def own_te():
    with fresh_te():
        yield
