"""`patchwell compile`, which fills the cache of machine code.

It runs small jobs through the public calls, so it compiles the kernels and types that real jobs use, and no list of
them has to be kept up to date.
"""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numba.core.registry import cpu_target
from numpy.typing import NDArray
from PIL import Image

import patchwell as pw
from patchwell.core.compile_notice import QUIET
from patchwell.core.compiled import cache_files
from patchwell.core.messages import counted
from patchwell_flows.cli.simulation import simulate_tomograms

_PATCH = 16
_SHAPE = (32, 64, 64)
_SOURCE_TYPES = ("float32", "float64", "uint8", "int8", "uint16", "int16")

_AUGMENTS = [
    # Boxes are resized, rotated or deformed. Each has another kernel if it shrinks enough to need smoothing.
    *(
        pw.Augment(scale=scale, rotate=rotate, elastic=elastic)
        for scale in (1.2, 0.4)
        for rotate, elastic in ((None, None), (30, None), (30, 2))
    ),
    pw.Augment(flips=True, turns=True, noise=0.1, blur=1, contrast=0.8, lowres=0.5, gamma=0.8, erase=0.1),
]


def fill_cache(say: Callable[[str], None]) -> None:
    """Run each kind of job once, and tell of it through `say`.

    Raises:
        PatchwellError: The machine code couldn't be saved.
    """
    os.environ[QUIET] = "1"
    jobs = {"tomograms with points": _tomograms, "volumes, masks and stacks": _masked_volumes, "photos": _photos}
    for name, job in jobs.items():
        say(f"Compiling for {name}")
        with TemporaryDirectory(prefix="patchwell-compile-", ignore_cleanup_errors=True) as folder:
            job(Path(folder))
        if None in cache_files():
            raise pw.PatchwellError("the machine code can't be saved; set NUMBA_CACHE_DIR to a writable folder")

    folders = [file.parent for file in cache_files() if file]
    _, processor, _ = cpu_target.target_context.codegen().magic_tuple()
    say(f"{counted(len(folders), 'kernel')} for the processor {processor} are in {os.path.commonpath(folders)}")


def _tomograms(folder: Path) -> None:
    picks = simulate_tomograms(folder / "raw", 1, _SHAPE)
    options: dict[str, Any] = {"points": picks, "radius": "3vox", "patch": _PATCH}
    dataset = pw.prepare(folder / "raw", folder / "plain.zarr", **options)
    for target in ("sphere", "heatmap", "points"):
        _stream(dataset.patches(sampler="balanced", target=target))
    for target_dtype in ("uint8", "int16", "int32"):
        _stream(dataset.patches(sampler="balanced", target="sphere", target_dtype=target_dtype))
    for augment in _AUGMENTS:
        _stream(dataset.patches(sampler="balanced", target="sphere", augment=augment))
    # A large batch is written past the processor's cache.
    _stream(dataset.patches(_SHAPE, target="sphere", length=16), batch=16)
    _stream(dataset.patches(target="heatmap", augment=pw.Augment(mixup=0.4)))
    for image_dtype in ("float16", "bfloat16"):
        _stream(dataset.patches(image_dtype=image_dtype, augment=True))
        _stream(dataset.patches(image_dtype=image_dtype, augment=pw.Augment(rotate=30, noise=0.1)))
    _stream(pw.open(folder / "plain.zarr", max_mapped=0).patches())
    _stream(dataset.particles(_PATCH, target="sphere"))
    _stream(pw.prepare(folder / "raw", folder / "zstd.zarr", compression="zstd", **options).patches())

    for item in (dataset[0], *pw.scan(folder / "raw", like=dataset.patches())):
        scores = pw.predict(item, _two_classes, size=32)
    for method in ("peaks", "components"):
        pw.find_points(scores, item, threshold=3, method=method)


def _two_classes(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Stands in for a model."""
    return np.concatenate([windows, -windows], axis=1)


def _masked_volumes(folder: Path) -> None:
    for dtype in _SOURCE_TYPES:
        mask = np.zeros(_SHAPE, dtype)
        mask[4:12, 4:12] = 1
        mask[12:20, 4:12] = 2
        _save(folder / dtype / "images" / "volume.npy", _noise(dtype))
        _save(folder / dtype / "masks" / "volume.npy", mask)
        dataset = _prepare_masked(folder / dtype, "plain")
        _stream(dataset.patches(sampler="grid"))
        dataset[0].read()
        # Small images are converted by other kernels than volumes.
        stack = pw.prepare(folder / dtype / "images", folder / dtype / "stack.zarr", axes="nyx")
        _stream(stack.images())

    source = folder / "float32"
    dataset = _prepare_masked(source, "kept", dtype="keep", foreground="bright")
    for target_dtype in ("uint8", "int16", "int32"):
        _stream(dataset.patches(target_dtype=target_dtype))
    for augment in _AUGMENTS:
        _stream(dataset.patches(sampler="balanced", keys=["weight"], augment=augment))
    _stream(dataset.patches(target="regions", regions={"both": [1, 2]}))
    _stream(_prepare_masked(source, "halves", dtype="float16").patches())
    _stream(_prepare_masked(source, "in_place", copy=False).patches())
    # Patches of a source beyond `max_mapped` have a kernel of their own, if they span a megabyte of it.
    _save(folder / "wide" / "volume.npy", np.tile(_noise("float32"), 32))
    pw.prepare(folder / "wide", folder / "wide.zarr", copy=False, axes="zyx", patch=_PATCH)
    _stream(pw.open(folder / "wide.zarr", max_mapped=1).patches(_PATCH))
    _prepare_masked(source, "resampled", spacing="1mm", resample="2mm")
    instances = _prepare_masked(source, "instances", mask_type="instances")
    _stream(instances.patches(target=["instances", "boundary", "distance"]))


def _noise(dtype: str) -> NDArray[Any]:
    """Whole numbers span their type, or they would be stored in a smaller one."""
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.random(_SHAPE).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, _SHAPE).astype(dtype)


def _prepare_masked(folder: Path, name: str, **options: Any) -> pw.Dataset:
    options |= {"masks": folder / "masks", "axes": "zyx", "patch": _PATCH}
    return pw.prepare(folder / "images", folder / f"{name}.zarr", **options)


def _photos(folder: Path) -> None:
    random = np.random.default_rng(0)
    (folder / "raw").mkdir()
    for number in range(4):
        Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(folder / "raw" / f"{number}.jpg")
    for compression in ("none", "source"):
        dataset = pw.prepare(folder / "raw", folder / f"{compression}.zarr", compression=compression)
        _stream(dataset.images())
        _stream(dataset.images(_PATCH, augment="photo"))


def _save(path: Path, values: NDArray[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values)


def _stream(patches: pw.Patches, batch: int = 4) -> None:
    next(patches.batches(batch))
