"""The manual's links, nav, recipes, set-up lines, length and generated pages."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
import yaml

from manual.running import PAGES, ROOT, blocks_of, text_of
from patchwell.config.options import OPTION_FIELDS
from patchwell.config.recipes import read_recipe
from patchwell_flows.cli.commands import app

SITE_PAGES = [page for page in PAGES if page.startswith("docs/")]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def prose_of(page):
    return CODE_BLOCK.sub("", text_of(page))


def anchors_of(page):
    """As GitHub and the site make them."""
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def pages_in(nav):
    if isinstance(nav, str):
        return [f"docs/{nav}"]
    entries = nav.values() if isinstance(nav, dict) else nav
    return [page for entry in entries for page in pages_in(entry)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / (path or Path(page).name)).resolve()
        # The site has only what is in docs/.
        is_there = target.exists() and (page == "README.md" or target.is_relative_to((ROOT / "docs").resolve()))
        if not is_there or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_every_page_is_in_the_nav_once():
    # This loader takes MkDocs' tags as plain text.
    nav = yaml.load(text_of("mkdocs.yml"), yaml.BaseLoader)["nav"]
    assert sorted(pages_in(nav)) == sorted(SITE_PAGES)


def test_the_recipes_are_read(tmp_path):
    blocks = [block for page in PAGES for block in blocks_of(page) if block.language == "toml"]
    recipes = [block.text for block in blocks if not (block.file_name or "").endswith("pyproject.toml")]
    assert recipes
    for text in recipes:
        (tmp_path / "recipe.toml").write_text(text, "utf-8")
        read_recipe(tmp_path / "recipe.toml")


def test_the_extras_that_pages_name_exist_and_are_all_listed():
    extras = set(tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"])
    for page in PAGES:
        for names in re.findall(r"(?:['\" ]\.|patchwell)\[([\w,]+)\]", text_of(page)):
            assert set(names.split(",")) <= extras, page
    assert [extra for extra in extras - {"dev"} if f"`{extra}`" not in text_of("docs/start/installing.md")] == []


def test_the_make_targets_that_pages_name_exist():
    targets = set(re.findall(r"^([\w-]+):", text_of("Makefile"), re.MULTILINE))
    named = set()
    for page in PAGES:
        named.update(re.findall(r"`make ([a-z][\w-]*)", prose_of(page)))
        commands = [words for block in blocks_of(page) if block.language == "sh" for words in block.commands]
        named.update(words[1] for words in commands if words[0] == "make")
    assert named
    assert named - targets == set()


def test_the_guide_stays_short():
    guide = [page for page in SITE_PAGES if not page.startswith("docs/reference/")]
    assert sum(len(text_of(page).split()) for page in guide) < 12_000


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, f"{path.name} is out of date: run `python docs/generate.py`"


def test_the_generated_pages_have_every_option_and_subcommand():
    assert set(OPTION_FIELDS) <= set(anchors_of("docs/reference/options.md"))
    subcommands = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert anchors_of("docs/reference/command.md")[1:] == subcommands
