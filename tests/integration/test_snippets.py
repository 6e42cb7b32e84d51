"""The manual's code runs as it is printed."""

import os
from unittest.mock import patch

import pytest

from support.manual import PAGES, blocks_of, run_page

# These need a server, and their code is run from the pages under how-to/ and reference/.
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
