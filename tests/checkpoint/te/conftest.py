import pytest

from tests.checkpoint.cases import forget_other_models


@pytest.fixture(autouse=True)
def plain_te(monkeypatch):
    monkeypatch.delenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", raising=False)
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_SINGLE_PARAM", "1")
    monkeypatch.setenv("NVTE_BIAS_GELU_NVFUSION", "0")  # which TE would compile for each test
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    yield
    forget_other_models()
