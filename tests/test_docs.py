import re
from pathlib import Path

import pytest

from compat._handle import Handle
from tools.support_tables import with_tables

pytest.importorskip("torch")
ROOT = Path(__file__).parents[1]
ON_TE = [pytest.mark.gpu, pytest.mark.te]
SNIPPETS = [
    pytest.param(
        code, id=page.name, marks=ON_TE if re.search(r'(Layer\w*|Scaling)"\)\(', code) else []
    )
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_each_snippet_runs(code, tmp_path, monkeypatch, request):
    if "use_experts" in code:
        pytest.importorskip("transformers", minversion="5")
    monkeypatch.chdir(tmp_path)
    made = Handle.__init__

    def undone_afterwards(handle, undo):
        made(handle, undo)
        request.addfinalizer(handle.undo)

    monkeypatch.setattr(Handle, "__init__", undone_afterwards)
    exec(code, {})


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    assert page.read_text() == with_tables(page.read_text()), "run: python -m tools.support_tables"
