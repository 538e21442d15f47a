"""Whole models that a release pickled open, compute the same, and can still be changed."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.27")  # whose classes the pickles name
import compat  # noqa: E402
from compat._utils.moved import MOVED  # noqa: E402
from tests.release.record import step  # noqa: E402

PICKLES = sorted((Path(__file__).parents[1] / "data").glob("release-*/*.pt"))
every_pickle = pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)


@every_pickle
def test_a_training_step_is_as_it_was(path):
    kept = torch.load(path, weights_only=False)
    torch.testing.assert_close(step(kept["model"]), kept["step"])


@every_pickle
def test_it_saves_loads_and_merges(path, tmp_path):
    kept = torch.load(path, weights_only=False)
    model = kept["model"]
    model.load_state_dict(model.state_dict())
    compat.save_adapter(model, tmp_path / "adapter")
    torch.save(model, tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt", weights_only=False)
    torch.testing.assert_close(step(again), kept["step"])
    if path.stem == "moe-merged":
        compat.unmerge_lora(model)
        compat.set_adapter(model, "default")
        assert all(grad.any() for grad in step(model).values())
        return
    compat.merge_lora(again)
    merged = again.eval()(torch.arange(12).view(2, 6))
    output = getattr(merged, "logits", merged)
    torch.testing.assert_close(output, kept["step"]["output"], atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in PICKLES if "merged" in path.stem])
def test_it_opens_where_nothing_has_imported_compat(path):
    code = f"import torch; print(type(torch.load({str(path)!r}, weights_only=False)['model']))"
    assert "Qwen3MoeForCausalLM" in subprocess.check_output([sys.executable, "-c", code], text=True)


# Also those that no kept file has, because they take TE or an open context.
@pytest.mark.parametrize(
    "path",
    [
        *(
            f"{module}.{name.split(':')[0]}"
            for module, row in MOVED.items()
            for name in row[1].split()
        ),
        "_hf.casting._without_casts",
        "_hf.casting._following_output",
        "_backends.lora.tensor_parallel.Split",
    ],
)
def test_each_former_path_unpickles(path):
    module, _, name = path.rpartition(".")
    assert callable(pickle.loads(f"ccompat.{module}\n{name}\n.".encode()))
