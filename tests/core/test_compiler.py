"""The faster way to compile changes no result, and harms neither users' own numba code nor other releases of numba."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from patchwell.core import compiled
from patchwell.core.compiled import cache_files, kernel, routine, stamp_of

with_own_compiler = pytest.mark.skipif(not hasattr(compiled, "compiler"), reason="this numba compiles in its own way")

# Both functions need the same ones of numba's own, which a process compiles once, for whoever asks first.
PROGRAM = """
import gc
import sys

import numba
import numpy as np

order, release = sys.argv[1:]
numba.__version__ = release or numba.__version__

from patchwell.core.compiled import inner, kernel

@inner
def clipped(value):
    return min(max(value, 1), 3)

@kernel
def ours(values):
    result = np.empty(len(values), np.int64)
    for index in range(len(values)):
        result[index] = clipped(values[index])
    return result

@numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
def theirs(values):
    result = np.empty(len(values), np.int64)
    for index in range(len(values)):
        result[index] = min(max(values[index], 1), 3)
    return result

for name in order.split():
    function = globals()[name]
    assert function(np.arange(5)).tolist() == [1, 1, 2, 3, 3]
    print("loaded" if function.stats.cache_hits else "compiled")
if order == "ours theirs":
    assert numba.cfunc("int64(int64)")(lambda value: max(value, 1)).ctypes(0) == 1
assert gc.isenabled()
assert not release or "patchwell.core.compiler" not in sys.modules
"""


@pytest.fixture
def run(tmp_path):
    """Call functions in a new process, and tell of each whether it was compiled or loaded."""
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run(order, release=""):
        command = [sys.executable, "-W", "error", program, order, release]
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    return run


@pytest.mark.parametrize(("first", "second"), [("ours", "theirs"), ("theirs", "ours")])
def test_a_users_own_functions_work_before_and_after_a_kernel(run, first, second):
    assert run(f"{first} {second}") == ["compiled", "compiled"]
    # Alone, its saved code can't lean on any that the first function left in the process.
    assert run(second) == ["loaded"]


def test_an_untested_release_of_numba_compiles_in_its_own_way(run):
    assert run("ours", release="9.0.0") == ["compiled"]
    assert run("ours", release="9.0.0") == ["loaded"]


def test_a_change_in_how_numba_saves_code_only_costs_the_cache(tmp_path, monkeypatch):
    def doubled(value):
        return 2 * value

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    kernel(doubled)(np.int64(1))
    assert cache_files()[-1].is_relative_to(tmp_path)
    for method in ("_rebuild", "_reduce"):
        monkeypatch.delattr(f"numba.core.compiler.CompileResult.{method}")
    monkeypatch.setattr("patchwell.core.compiled._cache_files", [])
    assert kernel(doubled)(np.int64(4)) == 8
    assert cache_files() == [None]


@with_own_compiler
def test_a_routine_is_called_however_small(tmp_path, monkeypatch):
    @routine
    def halved(value):
        return value // 2

    @kernel
    def caller(value):
        return halved(value) + 1

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert caller(np.int64(8)) == 5
    (code,) = caller.inspect_llvm().values()
    assert re.search(r"call .*halved", code)


@with_own_compiler
def test_a_change_in_the_compiler_outdates_saved_code(monkeypatch):
    @kernel
    def doubled(value):
        return 2 * value

    monkeypatch.setattr(compiled, "_compiler_stamp", compiled._compiler_stamp.__wrapped__)
    before = stamp_of(doubled)
    monkeypatch.delattr(compiled.compiler._Part, "add_overload")
    assert stamp_of(doubled) != before
