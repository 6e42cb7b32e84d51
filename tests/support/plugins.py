"""Installing plugins for the length of a test."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from manual.running import blocks_of
from patchwell.formats import registry


def install_the_manuals_plugin(folder):
    """With pip and without a network. Returns the folder to put on the path."""
    (folder / "project").mkdir()
    for block in blocks_of("docs/how-to/reader-plugin.md"):
        if block.file_name:
            (folder / "project" / block.file_name).write_text(block.text, "utf-8")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", folder / "project"], check=True)
    return folder / "site"


@contextmanager
def on_path(site):
    """Have this process find the plugins in a folder, as a new one would."""

    def forget():
        registry._plugins.cache_clear()
        registry._by_suffix.cache_clear()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(site)
            forget()
            yield
    finally:
        forget()
        for file in site.glob("*.py"):
            sys.modules.pop(file.stem, None)


def write_spider(path, array):
    """Pillow writes the sections as one tall image, whose header is then told their number."""
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(array.reshape(-1, array.shape[-1]).astype("f4")).save(path, "SPIDER")
    words = np.fromfile(path, "f4")
    if array.ndim == 3:
        words[[0, 1, 4, 37]] = *array.shape[:2], 3, 2.5
    words.tofile(path)
    return path
