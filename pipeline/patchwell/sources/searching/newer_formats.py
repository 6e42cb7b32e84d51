"""Keeping a folder's meaning when Patchwell, or a plugin, learns to read more of its files.

A template in .em beside tomograms in .mrc was once passed over. It must not become an item of a dataset that was made
then, or take the id of one.
"""

from collections.abc import Collection, Mapping, Sequence

from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import natural_order, some
from patchwell.formats.arrays.compressed import with_endings
from patchwell.formats.registry import format_suffix

# What every version has read, where no suffix stands for DICOM or zarr. It must never grow.
_FIRST_SUFFIXES = frozenset(
    (
        *with_endings(".mrc", ".mrcs", ".rec", ".map", ".st", ".ali", ".nii", ".npy"),
        *(".tif", ".tiff", ".ome.tif", ".ome.tiff", ".btf", ".tf8", ".zarr", ".ome.zarr"),
        *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"),
        *(".npz", ".h5", ".hdf5", ".hdf", ".he5", ".dcm", ".dicom", ".ima", ""),
    )
)


def is_newer(name: str) -> bool:
    """Tell whether a file has a suffix that some version of Patchwell passed over."""
    return format_suffix(name) not in _FIRST_SUFFIXES


def newer_twins(ids: Mapping[str, str], stored: Collection[str], diagnostics: Diagnostics) -> set[str]:
    """Return the files of newer formats that would take the id of another file, and note that they are left out.

    Args:
        ids: Each input's id, by its path below SOURCE.
        stored: The paths that the dataset was made from, which stay.
        diagnostics: Takes the note.
    """
    older_ids = {item for file, item in ids.items() if not is_newer(file)}
    twins = [file for file, item in ids.items() if item in older_ids and is_newer(file) and file not in stored]
    if twins:
        diagnostics.warn(f"a file of another format has their id, so these were left out: {some(twins)}")
    return set(twins)


def unasked_newer_files(
    files: Collection[str], stored: Collection[str], include: Sequence[str], diagnostics: Diagnostics
) -> set[str]:
    """Return the files that a dataset of the first release goes on passing over, and note that they are left out.

    Args:
        files: The inputs' paths below SOURCE.
        stored: The paths that the dataset was made from, which stay.
        include: The user's globs. `*` asks for every format, and one that ends in a suffix for that format.
        diagnostics: Takes the note.
    """
    if "*" in include or all(map(is_newer, files)):
        return set()
    asked_for = {format_suffix(glob) for glob in include}
    unasked = {file for file in files if is_newer(file) and format_suffix(file) not in asked_for and file not in stored}
    if unasked:
        names = some(sorted(unasked, key=natural_order))
        diagnostics.warn(
            f"the release that began this dataset didn't read their format, so these were not added: {names}; "
            "include='*' adds them"
        )
    return unasked
