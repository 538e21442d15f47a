"""transformers 4.57's own model files as custom code, against that release in another process.

FAMILIES names other cases, as in FAMILIES="falcon llama+yarn".
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.hf.remote_code import running
from tests.hf.remote_code.conftest import needs_5

PYTHON = os.environ.get("PYTHON_WITH_TRANSFORMERS_4")
pytestmark = [
    needs_5,
    pytest.mark.install,
    pytest.mark.skipif(PYTHON is None, reason="run by `nox -s remote_code`"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.usefixtures("aliases"),
]
# Between them: both kinds of mask code, windows, experts, latent attention, caches and outputs of
# a model's own, buffers that are not RoPE's, each kind of scaling, and tying by default.
CASES = (
    *("llama+llama3", "mistral", "qwen2+yarn", "qwen3+tied", "gemma3_text"),
    *("phi3+longrope", "olmo2+dynamic", "gpt_neox+linear", "mixtral", "deepseek_v3", "gpt2"),
    *("granitemoehybrid", "recurrent_gemma"),
)
CASES = os.environ.get("FAMILIES", "").split() or CASES
# With a static cache, transformers 5 picks another attention kernel for the prompt.
ROUNDS_DIFFERENTLY = ("static",)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    variables = os.environ | {"HF_MODULES_CACHE": str(folder / "modules")}
    command = (PYTHON, "-m", running.__name__, folder, *CASES)
    subprocess.run(command, env=variables, cwd=Path(__file__).parents[3], check=True)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_transformers_4_does(published, case, tmp_path):
    folder = published / case.replace("+", "_")
    expected = torch.load(folder / "results.pt")
    assert {"logits", "greedy", "gradients"} <= expected.keys()
    for check, result in expected.items():
        exactly = {} if check in ROUNDS_DIFFERENTLY else {"rtol": 0, "atol": 0}
        actual = running.observe(folder, check)
        torch.testing.assert_close({check: actual}, {check: result}, **exactly)

    running.load(folder).save_pretrained(tmp_path)
    reloaded = running.observe(tmp_path, "logits")
    torch.testing.assert_close(reloaded, expected["logits"], rtol=0, atol=0)
