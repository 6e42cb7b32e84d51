import re
from pathlib import Path

import pytest

import patchwell as pw
from patchwell.tools.simulate import simulate_tomograms

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("preparing", "streaming", "training", "frameworks", "predicting", "format")),
]


@pytest.mark.parametrize("page", PAGES)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_tomograms(tmp_path / "tomograms", 2, (64, 80, 80)).rename("picks.csv")
    dataset = pw.prepare("tomograms", "data.zarr", points="picks.csv")
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    names = {}
    exec("\n".join(snippets), names)
    if page == "docs/format.md":
        assert (names["values"].astype("float32") == dataset[0].read(0, (8, 32, 32))).all()


def test_every_option_is_documented():
    table = (ROOT / "docs/preparing.md").read_text()
    assert [name for name in pw.Options.model_fields if f"`{name}`" not in table] == []
