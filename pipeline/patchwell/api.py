"""The calls that act on a whole dataset: prepare, open, verify and prune."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from patchwell.core.arguments import byte_count, one_of, only_for
from patchwell.core.messages import warn
from patchwell.core.units import parse_seconds
from patchwell.fs.mapping import usual_bound
from patchwell.fs.paths import StrPath, located
from patchwell.reader import verification
from patchwell.reader.cache import cache_for
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.store.pruning import Pruned, prune_dataset
from patchwell.store.root import sole_writer
from patchwell.store.versions import Version
from patchwell.stream.base_dataset import root_of
from patchwell.stream.dataset import Dataset
from patchwell.stream.selecting.selection import Selection


def prepare(
    source: StrPath | Sequence[StrPath | Mapping[str, Any]],
    output: StrPath,
    *,
    config: StrPath | None = None,
    **options: Any,
) -> Dataset:
    """Convert images and their labels into a dataset, and open it.

    A second call converts only what is new or changed. What deserves a look, such as items without picks, is logged
    as warnings.

    Args:
        source: A file, folder, glob or URL, or a list of them. In a list, ids start with the name of their source.
            An entry may be a mapping with the keys `source` and `name`, and with that source's own annotations and
            reading options.
        output: The dataset's folder or URL.
        config: A recipe file to take options from, and those of each source that it lists too.
        **options: The fields of `Options`. They beat the recipe's.

    Returns:
        The dataset, at the version that this call published or found up to date.

    Raises:
        OptionError: An option is unknown, malformed or at odds with the data.
        SourceError: An input is missing, damaged or ambiguous.
        DatasetError: The output can't be written, or another run is writing it.

    Example:
        >>> dataset = pw.prepare("tomograms/", "data.zarr", points="picks.csv", patch=64)
        >>> joint = pw.prepare(["krios/", {"source": "glacios/", "spacing": "8A"}], "joint.zarr")
    """
    # Imported here, so that streaming loads neither Dask nor the readers.
    from patchwell.config.options import parse_options
    from patchwell.config.recipes import read_recipe
    from patchwell.config.sources import with_recipe_sources
    from patchwell.conversion.run import Stages

    if config is not None:
        recipe = read_recipe(config)
        source = with_recipe_sources(source, recipe.source)
        options = recipe.options.model_dump(exclude_unset=True) | options
    outcome = Stages().run(source, output, parse_options(options))
    for note in outcome.notes:
        warn(note)
    return open(str(outcome.version.root), outcome.version.name)


def open(
    path: StrPath,
    version: str | None = None,
    *,
    io: Literal["map", "read"] = "map",
    max_mapped: int | str | None = None,
    cache: StrPath | None = None,
    cache_size: int | str | None = None,
    max_decoded: int | str | None = None,
) -> Dataset:
    """Open a prepared dataset.

    It stays at the version that was opened, even while a run publishes a newer one.

    Args:
        path: The dataset's folder or URL.
        version: The name of an earlier version, as `Dataset.version` gave it. The default is the current one.
        io: `"read"` maps no file into memory, which suits network file systems.
        max_mapped: The most that the process maps, such as `"512MiB"`. Further shards are read instead. The default
            is 2 GiB, or a quarter of the memory limit if that is less.
        cache: For a URL, the folder that keeps what was fetched.
        cache_size: The bound of that folder. 0 keeps nothing. The default is the folder's present bound, or 10GB.
        max_decoded: For a dataset prepared with `copy=False`, the most that each process keeps in memory of its
            sources' decoded chunks. The default is 512 MiB, or a sixteenth of the memory limit if that is less.

    Raises:
        DatasetError: There is no dataset or no such version, or it can't be read.
        OptionError: An argument is malformed.

    Example:
        >>> training = pw.open("data.zarr").split("train")
    """
    one_of("io", io, ["map", "read"])
    only_for("io='map'", io == "map", max_mapped=max_mapped)
    if io == "read":
        mapped_bytes = 0
    elif max_mapped is None:
        mapped_bytes = usual_bound()
    else:
        mapped_bytes = byte_count("max_mapped", max_mapped)
    cache_bytes = None if cache_size is None else byte_count("cache_size", cache_size)
    decoded_bytes = usual_bound() // 4 if max_decoded is None else byte_count("max_decoded", max_decoded)

    opened = Version(located(path).resolve(), version)
    reader = VoxelReader(mapped_bytes, cache_for(opened.root, cache, cache_bytes), decoded_bytes)
    return Dataset(Selection(opened, reader, np.arange(opened.size)))


def verify(dataset: StrPath | Dataset) -> verification.Verdict:
    """Check every stored byte against its checksum.

    Damaged parts are marked, so that the next `prepare` rebuilds their items. Damage is reported, not raised.

    Args:
        dataset: The dataset's folder or URL, or an opened dataset. All of it is checked, whatever was selected.

    Returns:
        What was checked and found. The current version is sound if `faults` is empty.

    Raises:
        DatasetError: There is no dataset, or it can't be reached.

    Example:
        >>> pw.verify("data.zarr").damaged_items
        []
    """
    return verification.verify(_place_of(dataset))


def prune(dataset: StrPath | Dataset, keep: str | None = None) -> Pruned:
    """Delete old versions, and the parts that only they use.

    Args:
        dataset: The dataset's folder or URL, or an opened dataset. If that was opened at an old version, it may go.
        keep: How long a version stays after it was replaced, such as `"7d"`. `"0"` leaves only the current version.
            The default is the `keep` that the dataset was prepared with.

    Returns:
        How many versions, parts and bytes were deleted.

    Raises:
        OptionError: `keep` is not a time.
        DatasetError: There is no dataset, or a run is writing it.

    Example:
        >>> freed = pw.prune("data.zarr", "7d").freed_bytes
    """
    from patchwell.config.options import parse_options

    current = Version(located(_place_of(dataset)).resolve())
    if keep is None:
        keep = current.options.get("keep")
    seconds = parse_seconds(parse_options({"keep": keep}).keep)
    with sole_writer(current.root, current.name):
        return prune_dataset(current, seconds, spare_unpublished=True)


def _place_of(dataset: StrPath | Dataset) -> str:
    from patchwell.config.sources import locate

    if isinstance(dataset, Dataset):
        return root_of(dataset)
    return str(locate(dataset, "`dataset`"))
