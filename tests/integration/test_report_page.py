"""The page that `patchwell report` writes, as headless Chromium shows it."""

import numpy as np
import pytest

import patchwell as pw
from support.inputs import noise, write_mrc
from support.processes import run_command
from support.troubled import HOSTILE, prepare_troubled


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    return prepare_troubled(tmp_path_factory.mktemp("troubled"))


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_in_chromium(troubled, tmp_path, browser, width):
    run = run_command("report", troubled._version.root, cwd=tmp_path)
    assert run.stdout.splitlines()[0] == f"Wrote {tmp_path}/troubled.html, with 10 findings"
    page, events = browser.new_page(offline=True, viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    for kind in ("console", "dialog", "pageerror"):
        page.on(kind, lambda event: events.append(event))
    page.goto(url := (tmp_path / "troubled.html").as_uri())
    assert events == [url]

    assert page.locator("h2").all_inner_texts() == [
        *(
            "Findings",
            "Dataset",
            "Items that stand out",
            "Items",
            "Slab averages",
            "Means around points",
            "Patches",
            "Histograms",
        ),
        *("Downcast error", "Classes by fold", "Skipped files"),
    ]
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    # The items, the patches, the slab averages, and a mean for each class.
    assert len(widths) == len(troubled) + 12 + 4 + len(troubled.classes[1:])
    assert min(widths) > 100
    assert page.locator("#histograms svg").count() == 3
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for section in ("findings", "items-that-stand-out", "classes-by-fold", "skipped-files"):
        assert HOSTILE in page.inner_text(f"#{section}")
    assert (page.locator("style").count(), page.locator("script, [onerror]").count()) == (1, 0)

    expected = np.zeros((len(troubled.classes), 3), int)
    for item in troubled:
        np.add.at(expected[:, item.fold], item.points.classes if item.points else [], 1)
    rows = [row.split("\t") for row in page.locator("#classes-by-fold table").first.locator("tr").all_inner_texts()]
    assert (
        rows[1:]
        == [
            [name, *map(str, [counts.sum(), *counts])] for name, counts in zip(troubled.classes, expected, strict=True)
        ][1:]
    )
    page.close()


def test_a_dataset_in_a_bucket(tmp_path, rng, bucket):
    pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), f"{bucket}/set.zarr")
    assert run_command("report", f"{bucket}/set.zarr", cwd=tmp_path).returncode == 0
    assert "a, 20×30×40" in (tmp_path / "set.html").read_text()
