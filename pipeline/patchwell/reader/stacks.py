"""A short cut for batches from stacks, which are local, uncompressed packs whose items all have one shape.

Such items are often so small that planning each one's request in Python takes half as long as reading it. But their
requests differ from that of their pack's first item in only three fields, which NumPy sets for a whole batch at once.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from patchwell.fs.open_files import is_short_of_files
from patchwell.fs.paths import is_local
from patchwell.reader.kernels.gather import READ_REQUEST
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.reader.read_requests import ItemBoxes, RequestTable, request_fields
from patchwell.store.parts.pack import Pack
from patchwell.store.parts.part import Part, ShardRegion
from patchwell.store.parts.shard_files import FileShard

# With fewer items, planning each is quicker.
_LEAST_ITEMS = 8

# For each part that has been looked at, what `_first_item` found.
_first_items = WeakKeyDictionary[Part, tuple[ShardRegion, int] | None]()


def table_for_stacks(
    runs: Sequence[ItemBoxes], output: OutputBuffer, open_shard: Callable[[Part, int], FileShard]
) -> RequestTable | None:
    """Return the requests for all of a batch, or None unless it lies in stacks that one compiled call can read."""
    if len(runs) < _LEAST_ITEMS or output.sizes or _first_item(runs[0][0]) is None:
        return None
    parts, rows, counts, coefficients = zip(*runs, strict=True)
    if len({(own.shape, own.dtype) for own in coefficients}) > 1 or coefficients[0].size != 3 * output.channels:
        return None
    dtype = parts[0].storage.dtype
    channels = coefficients[0].shape[1]

    # These have an entry for each stack.
    shards: dict[Part, FileShard] = {}
    first_fields = []
    entries_an_item = []
    for part in dict.fromkeys(parts):
        first_item = _first_item(part)
        is_alike = part.storage.dtype == dtype and part.storage.channels == channels
        if first_item is None or not is_alike or is_short_of_files(len(shards)):
            return None
        region, entries = first_item
        shards[part] = open_shard(part, region.shard)
        first_fields.append(request_fields(shards[part].access, part.storage, range(0), region, output.size))
        entries_an_item.append(entries)

    numbers = {part: number for number, part in enumerate(shards)}
    stacks = np.array([numbers[part] for part in parts])
    fields = np.array(first_fields, np.int64)[stacks]
    requests = fields.view(READ_REQUEST)[:, 0]
    boxes = np.array(counts)
    requests["boxes"] = boxes
    requests["first_box"] = boxes.cumsum() - boxes
    requests["first_entry"] += np.array(entries_an_item)[stacks] * rows
    return RequestTable(fields, coefficients, [shards[part] for part in parts], dtype)


def _first_item(part: Part) -> tuple[ShardRegion, int] | None:
    """Return the region of a stack's first item and how many entries each item has, or None if it is no stack."""
    if not isinstance(part, Pack):
        return None
    if part not in _first_items:
        found = None
        if _is_stack(part):
            (region,) = part.regions(0, np.zeros((1, 3), np.int64), part.extent(0))
            first, stop = part.span(0)
            found = (region, stop - first)
        _first_items[part] = found
    return _first_items[part]


def _is_stack(pack: Pack) -> bool:
    if pack.links or pack.storage.compression != "none" or not is_local(pack.folder):
        return False
    return bool((pack.shapes == pack.shapes[0]).all()) and not np.ptp(pack.nominal_bytes)
