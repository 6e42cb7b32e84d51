import os
import re
from unittest.mock import patch

import fsspec
import pytest

import patchwell as pw
from manual import ROOT, blocks_of, run_page
from patchwell.recipes import read_recipe
from patchwell.tools.simulate import simulate_tomograms

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# These need a server, and have tests of their own: below, and in test_flow.py.
SERVED = ("docs/remote.md", "docs/operating.md")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The command sets Prefect's defaults in its environment.
    with patch.dict(os.environ):
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if "python" in dict(blocks_of(page)) and page not in SERVED])
def test_the_snippets_run(page, capsys):
    names, printed = run_page(page), capsys.readouterr().out
    assert len(names) > 1
    assert all(text in printed for language, text in blocks_of(page) if language == "text")
    if page == "docs/format.md":
        assert (names["values"].astype("float32") == pw.open("data.zarr")[0].read(0, (8, 32, 32))).all()
        assert (names["image"].astype("float32") == pw.open("images.zarr")[2].read()).all()


def test_the_snippets_on_object_storage_run(bucket, tmp_path):
    simulate_tomograms(tmp_path / "raw", 1, (8, 16, 16)).unlink()
    fsspec.filesystem("s3").put("raw/", f"{bucket}/tomograms/", recursive=True)
    assert run_page("docs/remote.md", bucket)["dataset"].ids == ["simulated_1"]


def test_the_recipes_are_read(tmp_path):
    recipes = [text for page in PAGES for language, text in blocks_of(page) if language == "toml"]
    assert recipes
    for text in recipes:
        (tmp_path / "recipe.toml").write_text(text)
        assert read_recipe("recipe.toml").output.endswith(".zarr")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    assert page == "README.md" or f"]({page})" in (ROOT / "README.md").read_text()


def test_every_option_is_documented():
    table = (ROOT / "docs/preparing.md").read_text()
    assert [name for name in pw.Options.model_fields if f"`{name}`" not in table] == []
