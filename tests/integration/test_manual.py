"""The manual's code runs as it is printed."""

import os
from unittest.mock import patch

import pytest

from manual.running import PAGES, blocks_of, run_page, text_of

# These need a Prefect server or an installed package, and have tests of their own.
TESTED_ELSEWHERE = ("docs/how-to/schedules.md", "docs/reference/deployments.md", "docs/how-to/reader-plugin.md")
WITH_CODE = [page for page in PAGES if any(block.language for block in blocks_of(page))]


@pytest.mark.parametrize("page", [page for page in WITH_CODE if page not in TESTED_ELSEWHERE])
def test_the_page_runs(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The server's variables must outlast this test, so they are set before the environment is saved.
    bucket = request.getfixturevalue("bucket") if "s3://lab" in text_of(page) else None
    # The command sets Prefect's defaults in its environment.
    with patch.dict(os.environ):
        run_page(page, bucket)
