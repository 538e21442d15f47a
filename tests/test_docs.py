import re
from pathlib import Path

import pytest

from compat._utils.handle import Handle
from tools.support_tables import with_tables

pytest.importorskip("torch")
ROOT = Path(__file__).parents[1]
ON_TE = [pytest.mark.gpu, pytest.mark.te]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(
        code, id=page.name, marks=ON_TE if re.search(r'(Layer\w*|Scaling)"\)\(', code) else []
    )
    for page in PAGES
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_reach_their_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+\.(?:md|svg))?#?([\w-]*)\)", page.read_text()):
        text = (page.parent / (name or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]
