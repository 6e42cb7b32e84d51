"""The cache of machine code, on a small package of kernels and on Patchwell's own."""

import importlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numba.extending import is_jitted

import patchwell
from patchwell.core import compile_notice, compiled
from patchwell.core.compiled import cache_files, stamp_of

MODULES = {
    "__init__": "",
    "limits": "OFFSET = 100\nUNUSED = 5\n",
    "tables": "import numpy as np\nTABLE = np.zeros(2000)\nTABLE[1000] = 0\n",
    "factors": "FACTOR = 2\n",
    "pairs": "from collections import namedtuple\nPair = namedtuple('Pair', 'low high')\n",
    "unrelated": "VALUE = 1\n",
    "vectors": """
from numba import types
from numba.extending import intrinsic

class Emitter:
    def emit(self, context, number):
        return context.get_constant(types.int64, number)

class Constant(Emitter):
    pass

def _constant(number):
    @intrinsic
    def constant(_):
        return types.int64(), lambda context, *_: Constant().emit(context, number)
    return constant

extra = _constant(1000)
""",
    "parts": """
from patchwell.core.compiled import inner
from toy.factors import FACTOR
from toy.vectors import extra

@inner
def scaled(value):
    return value * FACTOR + extra()
""",
    "loops": """
from patchwell.core.compiled import kernel
from toy import limits
from toy.parts import scaled
from toy.tables import TABLE

@kernel
def first(values):
    return scaled(values[0]) + limits.OFFSET + TABLE[1000]

@kernel
def low_of(pair):
    return pair.low
""",
}
VALUES = np.array([3])


class Toy:
    """A package on disk. Each `load` imports it afresh, as a new process would."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name, source in MODULES.items():
            (folder / f"{name}.py").write_text(source)

    def forget(self):
        for name in list(sys.modules):
            if name.partition(".")[0] == "toy":
                del sys.modules[name]

    def load(self):
        self.forget()
        importlib.invalidate_caches()
        return importlib.import_module("toy.loops")

    def edit(self, module, old, new):
        path = self.folder / f"{module}.py"
        assert old in path.read_text("utf-8")
        path.write_text(path.read_text("utf-8").replace(old, new))

    def run(self, values=VALUES):
        """The result, and whether it came from the cache."""
        first = self.load().first
        return first(values), bool(first.stats.cache_hits)

    def cached_files(self):
        return list(self.folder.glob("__pycache__/*.nbc"))


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "home" / "cache")
    # Python's own cache would miss an edit that is made within a second and keeps the size.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    package = Toy(tmp_path / "toy")
    yield package
    package.forget()


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        ("loops", "+ limits", "- limits", 906),
        ("parts", "value * FACTOR", "value + FACTOR", 1105),
        ("factors", "2", "3", 1109),
        ("limits", "100", "200", 1206),
        ("tables", "] = 0", "] = 1", 1107),
        ("vectors", "1000", "2000", 2106),
        ("vectors", "int64, number", "int64, -number", -894),
    ],
)
def test_a_change_in_anything_that_a_kernel_uses_is_noticed(toy, module, old, new, expected):
    assert toy.run() == (1106, False)
    toy.edit(module, old, new)
    assert toy.run() == (expected, False)
    assert toy.run() == (expected, True)
    assert len(toy.cached_files()) == 1


def test_other_changes_compile_nothing(toy):
    toy.run()
    toy.edit("unrelated", "1", "2")
    toy.edit("limits", "UNUSED = 5", "UNUSED = 6")
    toy.edit("loops", "@kernel", "# A comment that moves the lines.\n@kernel")
    os.utime(toy.folder / "parts.py", (1, 1))
    assert toy.run() == (1106, True)


def test_a_renamed_module_is_still_followed(toy):
    toy.run()
    (toy.folder / "parts.py").rename(toy.folder / "pieces.py")
    toy.edit("loops", "toy.parts", "toy.pieces")
    assert toy.run()[0] == 1106
    toy.edit("pieces", "value * FACTOR", "value + FACTOR")
    assert toy.run() == (1105, False)


def test_an_edit_after_the_import_does_not_pass_old_code_for_new(toy):
    loops = toy.load()
    toy.edit("factors", "2", "3")
    assert loops.first(VALUES) == 1106
    assert toy.run() == (1109, False)


def test_the_order_of_an_arguments_fields_is_noticed(toy):
    def low():
        loops = toy.load()
        return loops.low_of(importlib.import_module("toy.pairs").Pair(low=1, high=2))

    assert low() == 1
    toy.edit("pairs", "low high", "high low")
    assert low() == 1


def test_two_signatures_saved_at_once_keep_their_own_code(toy, monkeypatch):
    """Both writers have looked at the folder before either writes, and their writes cross."""
    arrays = [np.array([3]), np.array([0.5])]
    saves = []
    for values in arrays:
        first = toy.load().first
        save = first._cache.save_overload
        first._cache.save_overload = lambda *arguments, save=save: saves.append((save, arguments))
        first(values)

    replace = os.replace
    both_ready = threading.Barrier(2, timeout=30)
    moves = []

    def crossing_replace(source, target):
        moves.append((source, target))
        if both_ready.wait() == 0:
            # The first writer's file is the last to land, except for machine code.
            moves.sort(key=lambda move: Path(move[0]).stat().st_mtime_ns, reverse=not str(target).endswith(".nbc"))
            while moves:
                replace(*moves.pop(0))
        both_ready.wait()

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as writers:
        patch.setattr("os.replace", crossing_replace)
        for future in [writers.submit(save, *arguments) for save, arguments in saves]:
            future.result()
    assert [toy.run(values) for values in arrays] == [(1106, True), (1101, True)]


@pytest.mark.parametrize("kept_bytes", [0, 500])
def test_a_file_that_was_cut_short_is_made_again(toy, kept_bytes):
    toy.run()
    os.truncate(toy.cached_files()[0], kept_bytes)
    assert toy.run() == (1106, False)
    assert toy.run() == (1106, True)


def test_a_read_only_install_caches_in_the_users_folder_or_not_at_all(toy, tmp_path):
    # A file in a folder's place stops root too, which permissions don't.
    blocked = toy.folder / "__pycache__"
    blocked.touch()
    assert [toy.run(), toy.run()] == [(1106, False), (1106, True)]
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").touch()
    assert toy.run() == (1106, False)


def test_a_cache_that_can_no_longer_be_written_fails_no_call(toy):
    loops = toy.load()
    (toy.folder / "__pycache__").touch()
    assert loops.first(VALUES) == 1106


@pytest.mark.parametrize("chosen", [False, True])
def test_a_cache_that_cannot_be_written_is_still_read(toy, tmp_path, monkeypatch, chosen):
    if chosen:
        monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "chosen"))
    toy.run()
    assert cache_files()[-1].is_relative_to(tmp_path / "chosen" if chosen else toy.folder)

    def refuse(*_, **__):
        raise PermissionError

    # Permissions wouldn't stop root. numba tries a folder with a temporary file.
    for writer in ("tempfile.TemporaryFile", "pathlib.Path.write_bytes"):
        monkeypatch.setattr(writer, refuse)
    assert toy.run() == (1106, True)
    assert toy.run(np.array([0.5])) == (1101, False)
    assert cache_files()[-1] is None


@pytest.mark.skipif(not compiled._IS_TESTED_RELEASE, reason="numba's own parts have no such guard")
def test_python_is_refused_a_part(toy):
    loops = toy.load()
    loops.first(VALUES)
    with pytest.raises(TypeError, match="scaled is a part of a kernel"):
        loops.scaled(3)


@pytest.fixture
def impatient(monkeypatch):
    """A process that has said nothing yet, and finds any compiling long."""
    monkeypatch.delenv(compile_notice.QUIET)
    monkeypatch.setattr(compile_notice._notice, "_is_settled", False)
    monkeypatch.setattr(compile_notice._notice, "_earlier_seconds", 0)
    monkeypatch.setattr(compile_notice, "_SECONDS_BEFORE_NOTICE", 0)


def test_long_compiling_is_announced_once_and_before_it_ends(toy, impatient, monkeypatch):
    said = []
    monkeypatch.setattr(compile_notice, "warn", lambda message: said.append((message, toy.cached_files())))
    toy.run()
    toy.run(np.array([0.5]))
    [(message, finished)] = said
    assert "`patchwell compile`" in message
    assert not finished


def test_short_compiling_and_loading_are_not_announced(toy, impatient, monkeypatch, caplog):
    with monkeypatch.context() as patient:
        patient.setattr(compile_notice, "_SECONDS_BEFORE_NOTICE", 1000)
        toy.run()
    assert toy.run() == (1106, True)
    assert not caplog.records


@pytest.mark.parametrize(("worker", "warnings"), [(0, 1), (1, 0), (None, 0)])
def test_of_child_processes_only_a_loaders_first_worker_speaks(toy, impatient, monkeypatch, caplog, worker, warnings):
    info = None if worker is None else SimpleNamespace(id=worker)
    monkeypatch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(get_worker_info=lambda: info))
    monkeypatch.setattr("multiprocessing.parent_process", object)
    toy.run()
    assert len(caplog.records) == warnings


def own_stamps():
    root = Path(patchwell.__file__).parent
    stamps = []
    for path in sorted(root.rglob("*.py")):
        if "\n@kernel\n" in path.read_text("utf-8"):
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            stamps += [f"{name}:{stamp_of(value)}" for name, value in vars(module).items() if is_jitted(value)]
    return stamps


def test_patchwells_kernels_have_the_same_stamps_in_another_process():
    """A stamp that held an address would have every process compile again."""
    script = f"import runpy; print(*runpy.run_path({__file__!r})['own_stamps']())"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert printed.split() == own_stamps() != []
