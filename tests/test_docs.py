"""The manual's code runs: each page's ``python`` blocks in order, in one namespace."""

import re
import textwrap
from importlib import import_module

import pytest

from tests.support.paths import ROOT

CODE_BLOCK_PATTERN = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text = page.read_text("utf-8")
    scope = {"__name__": "__main__"}
    for block in CODE_BLOCK_PATTERN.finditer(text):
        # Blank lines in front make a traceback show the page's own line numbers.
        code = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
        exec(compile(code, str(page), "exec"), scope)


@pytest.mark.parametrize("module", ["", ".baselines", ".datasets", ".evaluation", ".inspection"])
def test_every_public_name_is_in_the_reference(module):
    module = import_module(f"sklearn_caat{module}")
    documented_names = re.findall(
        r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE
    )
    names = {f"{module.__name__}.{name}" for name in module.__all__}
    assert module.__name__ in documented_names or names <= set(documented_names)


def test_readme_window_excludes_later_events_and_precedes_every_outcome():
    recipe = CODE_BLOCK_PATTERN.search((ROOT / "README.md").read_text("utf-8"))[1]
    scope = {}
    exec(recipe[: recipe.index("model = ")], scope)
    sample_ends = scope["X"].to_events().groupby("subject")["time"].max()
    record_ends = scope["records"].to_events().groupby("subject")["time"].max()
    assert (sample_ends < record_ends).all()
    assert sample_ends.max() < 24 * scope["icu"].outcomes["length_of_stay"].min()


def test_readme_links_to_every_page():
    linked_pages = re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text("utf-8"))
    assert set(linked_pages) == {page.name for page in PAGES[1:]}
