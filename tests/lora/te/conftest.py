import pytest

import compat


@pytest.fixture(autouse=True)
def supported_recipe(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    needed = {"Float8BlockScaling": "fp8_block_scaling"}.get(parameters.get("recipe"))
    if needed and not (answer := compat.supports(needed)):
        pytest.skip(answer.reason)


@pytest.fixture(autouse=True)
def own_amax_buffers():
    """TE goes on updating the scales of every module that it has ever run."""
    yield
    compat.resolve("FP8GlobalStateManager").reset()


@pytest.fixture(autouse=True)
def without_fused_gelu(monkeypatch):
    """TE would compile it for each test, and turns it off under its checkpoint."""
    monkeypatch.setenv("NVTE_BIAS_GELU_NVFUSION", "0")
