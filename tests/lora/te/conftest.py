import pytest

from compat._selftest.cases.recipes import fresh_te


@pytest.fixture(autouse=True)
def own_te():
    with fresh_te():
        yield
