"""The manual as `make docs` builds it, served on loopback and read in headless Chromium."""

import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

import patchwell.readers
from manual.running import ROOT, text_of

DESKTOP = 1280
PHONE = 390
# They have pictures, long lines of code, long names and wide tables.
WIDE_PAGES = ("start/tutorial", "reference/api/preparing", "reference/targets", "reference/benchmarks")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    return folder


@pytest.fixture(scope="module")
def address(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def tab(browser, address):
    """A tab that must meet no error, and ask nothing of another host."""
    faults = []
    with browser.new_context() as context:
        context.on("request", lambda request: request.url.startswith((address, "data:")) or faults.append(request.url))
        context.on("response", lambda response: response.status < 400 or faults.append(response.url))
        context.on("weberror", lambda error: faults.append(error.error))
        yield context.new_page()
    assert faults == []


@pytest.fixture(scope="module")
def api_entries(site):
    """Each entry of the API's pages, by its dotted name."""
    pages = [BeautifulSoup(path.read_text("utf-8"), "html.parser") for path in site.glob("reference/api/*.html")]
    return {heading["id"]: heading.parent for page in pages for heading in page.select(".doc-heading")}


def test_the_api_describes_exactly_the_public_names(api_entries):
    public = set(re.findall(r"^patchwell\w*\.[\w.]+", text_of("tests/surface.txt"), re.MULTILINE))
    public.add("patchwell.Options")
    public.update(f"patchwell.readers.{name}" for name in patchwell.readers.__all__)
    members_of_readers = {name for name in api_entries if re.fullmatch(r"patchwell\.readers\.\w+\.\w+", name)}
    assert api_entries.keys() - public - members_of_readers == set()

    # An attribute may be a line in its class's entry.
    described = set(api_entries)
    for name, entry in api_entries.items():
        lines = entry.select(":scope > .doc-contents > ul > li > b")
        described.update(f"{name}.{line.get_text()}" for line in lines)
    # Options have their own page, errors inherit `passing`, and a class's text says what `len` and `in` do.
    elsewhere = {name for name in public if re.search(r"\.Options\.|(?<!Patchwell)Error\.passing|\.__", name)}
    assert public - described - elsewhere == set()


def test_docstrings_are_set_as_sections(api_entries):
    for name, entry in api_entries.items():
        # A section that isn't understood becomes a box of running text, and its example a quotation.
        assert entry.select("details, blockquote") == [], name
    arguments = [line.get_text() for line in api_entries["patchwell.Dataset.patches"].select("li > b")]
    assert {"size", "sampler", "target", "normalize", "views"} <= set(arguments)


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_search_leads_to_a_call(tab, address, width):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto(f"{address}start/tutorial.html")
    if width == PHONE:
        tab.locator(".md-header__button[for=__search]").click()
    tab.get_by_role("textbox", name="Search").press_sequentially("find_points")
    tab.locator(".md-search-result__link[href$='#patchwell.find_points']").click()
    expect(tab.locator("[id='patchwell.find_points']")).to_be_in_viewport()
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_pages_dont_scroll_sideways(tab, address, width):
    tab.set_viewport_size({"width": width, "height": 800})
    # Each page would otherwise index the whole manual for the search.
    tab.route("**/workers/search.*.js", lambda route: route.fulfill(content_type="text/javascript", body=""))
    for page in WIDE_PAGES:
        tab.goto(f"{address}{page}.html")
        assert tab.evaluate("document.documentElement.scrollWidth") <= width, page
