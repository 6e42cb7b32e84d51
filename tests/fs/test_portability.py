"""Nothing outside `fs/system` needs one system or one processor, and that package does without what only Linux has."""

import ast
import mmap
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from llvmlite import binding
from numba.extending import is_jitted

import patchwell as pw
from patchwell.fs import system
from patchwell.fs.system.limits import usable_cores
from patchwell.stream.batching import epoch
from support.inputs import noise, prepare_array
from support.systems import not_on_windows

ROOT = Path(__file__).parents[2]
SYSTEM = ROOT / "pipeline/patchwell/fs/system"

MODULES_OF_ONE_SYSTEM = {
    *("fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"),
    *("_winapi", "msvcrt", "nt", "winreg"),
}
# What may be used of the modules that differ between systems. Add a name only if Python has it on all three.
PORTABLE = {
    "os": {
        *("DirEntry", "PathLike", "stat_result", "SEEK_CUR", "SEEK_END", "SEEK_SET", "O_CREAT", "O_RDONLY", "O_RDWR"),
        *("environ", "getpid", "cpu_count", "strerror", "devnull", "path", "pardir", "sep", "fspath", "fsencode"),
        *("fsdecode", "open", "read", "write", "close", "fstat", "fsync", "stat", "link", "listdir", "scandir", "walk"),
        *("utime", "lseek", "lstat", "mkdir", "unlink", "replace", "O_EXCL", "O_WRONLY"),
    },
    "signal": {"SIGINT", "SIGTERM", "SIG_IGN", "getsignal", "signal"},
    "mmap": {"mmap", "ACCESS_READ", "PAGESIZE"},
}
# These are missing on some system, mean something else there, or tell systems apart.
NAMES_OF_ONE_SYSTEM = {"st_ctime", "st_ctime_ns", "st_blocks", "DupFd", "pass_fds", "preexec_fn", "num_fds", "platform"}
TEXTS_OF_ONE_SYSTEM = re.compile(r"/(proc|sys|dev|tmp)(/|$)|llvm\.(x86|aarch64)\.|(pread|pwrite|lseek|madvise)$")


def unportable(source):
    """Yield the line and the name of each thing in some code that not every system has."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                found = [alias.name for alias in aliases if alias.name in MODULES_OF_ONE_SYSTEM]
            case ast.ImportFrom(module=module) if module in MODULES_OF_ONE_SYSTEM:
                found = [module]
            case ast.ImportFrom(module=module, names=aliases) if module in PORTABLE:
                found = [alias.name for alias in aliases if alias.name not in PORTABLE[module]]
            case ast.Attribute(value=ast.Name(id=module), attr=name) if module in PORTABLE:
                found = [] if name in PORTABLE[module] else [name]
            case ast.Attribute(attr=name) | ast.keyword(arg=name) if name in NAMES_OF_ONE_SYSTEM:
                found = [name]
            case ast.Constant(value=str(text)) if TEXTS_OF_ONE_SYSTEM.match(text):
                found = [text]
            case _:
                found = []
        for name in found:
            yield node.lineno, name


def test_only_one_package_depends_on_the_system():
    modules = [path for top in ("pipeline", "flows") for path in (ROOT / top).rglob("*.py") if path.parent != SYSTEM]
    assert len(modules) > 100
    assert not [
        f"{path.relative_to(ROOT)}:{line}: {name}" for path in modules for line, name in unportable(path.read_bytes())
    ]


@pytest.mark.parametrize(
    "source",
    [
        "def late():\n    import fcntl",
        "from resource import getrusage",
        "from os import pread",
        "os.O_NONBLOCK",
        "signal.SIGHUP",
        "path.stat().st_ctime_ns",
        "run(command, pass_fds=[3])",
        "Path('/proc/self/maps')",
        "declare('llvm.x86.sse.sfence')",
        "ExternalFunction('pread', signature)",
    ],
)
def test_what_depends_on_the_system_is_found(source):
    assert len(list(unportable(source))) == 1


@not_on_windows("has calls of its own")
def test_the_job_is_done_with_only_the_calls_of_macos(tmp_path, rng, monkeypatch):
    import fcntl
    import resource

    linux_only = {
        os: ["posix_fadvise", "sched_getaffinity", "fdatasync"],
        resource: ["RUSAGE_THREAD"],
        mmap: ["MADV_HUGEPAGE"],
    }
    for module, names in linux_only.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    libc = system.posix._libc
    monkeypatch.setattr(system.posix, "_libc", SimpleNamespace(mmap=libc.mmap, munmap=libc.munmap))
    monkeypatch.setattr("patchwell.fs.local._WRITE_BEHIND_BYTES", 1)
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    epoch._file_of.cache_clear()

    volume = noise(rng, (16, 32, 32))
    prepare_array(tmp_path, volume)
    assert set(commands) == {51}
    assert usable_cores() == os.cpu_count()
    normalised = (volume - volume.mean()) / volume.std()
    for io in ("map", "read"):
        patches = pw.open(tmp_path / "out.zarr", io=io).patches(16)
        patches.set_epoch(3)
        (batch,) = patches.batches(4, threads=2)
        expected = [normalised[None, :, y : y + 16, x : x + 16] for _, y, x in batch["origin"]]
        np.testing.assert_allclose(batch["image"], expected, atol=0.01)


def compiled_kernels():
    """The LLVM code of each kernel that this process has run, from the packages that emit instructions themselves."""
    modules = [module for name, module in list(sys.modules.items()) if re.match(r"patchwell\..*kernels", name)]
    kernels = {value for module in modules for value in list(vars(module).values()) if is_jitted(value)}
    return {
        kernel.__name__: str(overload.library._get_module_for_linking())
        for kernel in kernels
        for overload in kernel.overloads.values()
    }


def test_kernels_compile_for_arm(tmp_path, rng):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("arm64-apple-darwin").create_target_machine(opt=0)
    prepare_array(tmp_path, noise(rng, (16, 32, 32))).patches(16, augment="nnunet")[0]
    kernels = compiled_kernels()
    assert "gather" in kernels
    for name, code in kernels.items():
        # LLVM has itself turned numba's portable counting of references into this, on its way to x86 code.
        code = code.replace("llvm.x86.atomic.sub.cc", "count_down")
        code = re.sub(r"(declare .*@count_down.*) immarg", r"\1", code)
        assert "llvm.x86" not in code, name
        assert " asm " not in code, name
        module = binding.parse_assembly(code)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        assert machine.emit_object(module), name
