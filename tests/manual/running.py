"""Running a page's blocks in order, in the current folder.

- A block whose first line is a comment with a file's name is saved as that file.
- Other `python` blocks are run, and share their names.
- Each line of an `sh` block is run, but for those that set up an environment. `.ci/installs` tries those.
- A `text` block is output, which the page's code must have printed by then. `…` stands for anything within a line.
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from typer.testing import CliRunner

from manual import usual
from patchwell_flows.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))]
SETTING_UP = ("pip", "make", "git", "cd", ".venv/bin/pip", r".venv\Scripts\pip")


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file_name(self):
        named = re.match(r"# ([\w./-]+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def commands(self):
        """The words of each line."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks_of(page):
    return [Block(*found) for found in re.findall(r"^```(\w*)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)]


def run_page(page, bucket="s3://lab"):
    """Write the page's inputs, run it and check its results. Returns the names that it defines."""
    name = "manual.pages." + re.sub(r"\W", "_", page.removeprefix("docs/").removesuffix(".md")).lower()
    own = import_module(name) if find_spec(name) else usual
    getattr(own, "write_inputs", usual.write_inputs)()
    names = {"__name__": "__manual__"}
    printed = io.StringIO()
    for block in blocks_of(page):
        block = Block(block.language, block.text.replace("s3://lab", str(bucket)))
        with contextlib.redirect_stdout(printed):
            _run_block(block, names, printed.getvalue(), page)
    if hasattr(own, "check"):
        own.check(names)
    return names


def _run_block(block, names, printed, page):
    if block.file_name:
        Path(block.file_name).parent.mkdir(parents=True, exist_ok=True)
        Path(block.file_name).write_text(block.text, "utf-8")
    elif block.language == "python":
        exec(compile(block.text, page, "exec"), names)
    elif block.language == "sh":
        for words in block.commands:
            _run_command(words)
    elif block.language == "text":
        pattern = ".*".join(map(re.escape, block.text.split("…")))
        assert re.search(pattern, printed), f"{page} shows\n{block.text}\nbut printed\n{printed}"
    else:
        assert not block.language, f"{page} has a {block.language} block that doesn't name its file"


def _run_command(words):
    program, *arguments = words
    if program in SETTING_UP or arguments[:2] == ["-m", "venv"]:
        return
    if program == "patchwell":
        result = CliRunner().invoke(app, arguments, env={"PREFECT_API_URL": ""}, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        print(result.output)
        return
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    finished = subprocess.run(words, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    print(finished.stdout)
