"""Keeping a folder's meaning when Patchwell, or a plugin, learns to read more of its files.

A template in .em beside tomograms in .mrc was once passed over. It must not become an item of a dataset that was made
then, or take the id of one.
"""

from collections.abc import Collection, Mapping, Sequence

from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import some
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


def unwanted_newer_files(
    ids: Mapping[str, str], stored: Collection[str], include: Sequence[str], diagnostics: Diagnostics
) -> set[str]:
    """Return the files of newer formats that are to be left out, and say why.

    Args:
        ids: Each input's id, by its path below SOURCE.
        stored: The paths that the dataset was made from.
        include: The user's globs. One that ends in a suffix asks for such files.
        diagnostics: Takes the notes.
    """
    older_ids = {item for file, item in ids.items() if not is_newer(file)}
    asked_for = {format_suffix(glob) for glob in include}
    newer = [file for file in ids if is_newer(file) and format_suffix(file) not in asked_for and file not in stored]
    if not older_ids or not newer:
        return set()
    if stored and not any(map(is_newer, stored)):
        globs = [*(include or ["*"]), *sorted({f"*{format_suffix(file)}" for file in newer})]
        diagnostics.warn(
            f"the dataset has no item of their format, so these were not added: {some(newer)}; "
            f"include={globs} adds them"
        )
        return set(newer)
    twins = [file for file in newer if ids[file] in older_ids]
    if twins:
        diagnostics.warn(f"a file of another format has their id, so these were left out: {some(twins)}")
    return set(twins)
