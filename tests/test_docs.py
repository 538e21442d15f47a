import re
from pathlib import Path

import pytest

from compat._utils.handle import Handle
from tools.support_tables import with_tables

pytest.importorskip("torch")
ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
ON_TE = [pytest.mark.gpu, pytest.mark.te]
SNIPPETS = [
    pytest.param(
        code, id=page.name, marks=ON_TE if re.search(r'(Layer\w*|Scaling)"\)\(', code) else []
    )
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]
FOLDERS = r"backends|benchmarks|ci|compat|docs|examples|tests|tools|\.ci|\.github"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
every_manual_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


@pytest.mark.parametrize("code", SNIPPETS)
def test_each_snippet_runs(code, tmp_path, monkeypatch, request):
    if "use_experts" in code:
        pytest.importorskip("transformers", minversion="5")
    monkeypatch.chdir(tmp_path)
    original_init = Handle.__init__

    def init_and_undo_later(handle, undo):
        original_init(handle, undo)
        request.addfinalizer(handle.undo)

    monkeypatch.setattr(Handle, "__init__", init_and_undo_later)
    exec(code, {})


@every_manual_page
def test_the_generated_tables_are_current(page):
    assert page.read_text() == with_tables(page.read_text()), "run: python -m tools.support_tables"


@every_manual_page
def test_the_readme_links_to_each_page(page):
    assert f"](docs/{page.name})" in (ROOT / "README.md").read_text()


@every_page
def test_links_between_pages_reach_their_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+\.(?:md|svg))?#?([\w-]*)\)", page.read_text()):
        text = (page.parent / (name or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]


@pytest.mark.skipif(not (ROOT / "compat").is_dir(), reason="needs the checkout")
@every_page
def test_each_path_in_the_repository_exists(page):
    """Links, `python -m` modules, and paths from the root. Capitals mark a placeholder."""
    # The generated tables cite files of other repositories.
    text = re.sub(r"<!-- generated.*?<!-- end -->", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\(([\w./-]+)[#)]", text)
    missing = [link for link in links if not (page.parent / link).exists()]
    for path in re.findall(rf"(?<![\w./-])(?:{FOLDERS})/[\w./-]*", text):
        if path.islower() and not (ROOT / path.rstrip(".")).exists():
            missing.append(path)
    for module in re.findall(r"python -m ([\w.]+)", text):
        path = ROOT / module.replace(".", "/")
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            missing.append(module)
    assert not missing
