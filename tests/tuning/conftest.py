import pytest

from compat._backends.kernels import tuned


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch, new_plans):
    """The tuning file's path, with nothing there yet."""
    path = tmp_path / "cache/tuning.json"
    path.parent.mkdir()
    monkeypatch.setenv(tuned.ENV_VAR, str(path))
    tuned.for_gpu.cache_clear()
    yield path
    tuned.for_gpu.cache_clear()
