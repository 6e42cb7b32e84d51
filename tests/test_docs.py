"""The manual's links, recipes and table of options."""

import re

import pytest

from patchwell.config.options import OPTION_FIELDS
from patchwell.config.recipes import read_recipe
from support.manual import PAGES, ROOT, blocks_of


def test_the_recipes_are_read(tmp_path):
    recipes = [text for page in PAGES for language, text in blocks_of(page) if language == "toml"]
    assert recipes
    for text in recipes:
        (tmp_path / "recipe.toml").write_text(text)
        assert read_recipe(tmp_path / "recipe.toml").output.endswith(".zarr")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    assert page == "README.md" or f"]({page})" in (ROOT / "README.md").read_text("utf-8")


def test_every_option_is_documented():
    table = (ROOT / "docs/preparing.md").read_text("utf-8")
    assert [name for name in OPTION_FIELDS if f"`{name}`" not in table] == []
