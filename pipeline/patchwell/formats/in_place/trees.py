"""The views that lie between an item and its leaves, which are the arrays in its files."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from patchwell.formats.arrays.regions import Region
from patchwell.formats.arrays.views import Chosen, Reoriented, Rescaled, Stacked
from patchwell.formats.header import BlockArray

# JSON values. The entry "form" says which others there are.
Description = dict[str, Any]


def describe_tree(array: BlockArray, describe_leaf: Callable[[BlockArray], Description]) -> Description:
    """Describe the views of an array. Any array that is no known view is a leaf."""
    if isinstance(array, Stacked):
        layers = [describe_tree(layer, describe_leaf) for layer in array.layers]
        return {"form": "stacked", "layers": layers, "files": list(array.files), "dtype": array.dtype.str}
    if isinstance(array, Rescaled):
        view = {
            "form": "rescaled",
            "slope": float(array.slope),
            "intercept": float(array.intercept),
            "dtype": array.dtype.str,
        }
    elif isinstance(array, Reoriented):
        view = {"form": "reoriented", "flipped": list(array.flipped), "order": list(array.order)}
    elif isinstance(array, Chosen):
        view = {"form": "chosen", "axis": array.axis, "positions": list(array.positions)}
    else:
        return describe_leaf(array)
    return view | {"inner": describe_tree(array.inner, describe_leaf)}


def restore_tree(description: Description, restore_leaf: Callable[[Description], BlockArray]) -> BlockArray:
    """Undo `describe_tree`. Raises `LookupError`, `TypeError` or `ValueError` for a description that makes no sense."""
    form = description["form"]
    if form == "stacked":
        layers = tuple(restore_tree(layer, restore_leaf) for layer in description["layers"])
        return Stacked(layers, tuple(description["files"]), real_type(description["dtype"]))
    if "inner" not in description:
        return restore_leaf(description)
    inner = restore_tree(description["inner"], restore_leaf)
    if form == "rescaled":
        slope = float(description["slope"])
        return Rescaled(inner, slope, float(description["intercept"]), real_type(description["dtype"]))
    if form == "reoriented":
        return Reoriented(inner, integers(description["flipped"]), integers(description["order"]))
    if form == "chosen":
        return Chosen(inner, int(description["axis"]), integers(description["positions"]))
    raise ValueError("it has a view of no known form")


def leaf_regions(array: BlockArray, region: Region) -> Iterator[tuple[BlockArray, Region]]:
    """Yield each leaf that reading a region reaches, with a region of it that covers what is read."""
    if isinstance(array, Stacked):
        for layer in array.layers[region[0]]:
            yield from leaf_regions(layer, region[1:])
    elif isinstance(array, Rescaled):
        yield from leaf_regions(array.inner, region)
    elif isinstance(array, Reoriented | Chosen):
        yield from leaf_regions(array.inner, array.inner_region(region))
    else:
        yield array, region


def whole_region(array: BlockArray) -> Region:
    """Return the region that covers an array."""
    return tuple(slice(0, length) for length in array.shape)


def real_type(name: object) -> np.dtype[Any]:
    """Return the type that a description names. Raises `TypeError` or `ValueError` unless it is of real numbers."""
    dtype = np.dtype(str(name))
    if dtype.kind not in "biuf":
        raise ValueError(f"its values are of type {dtype}")
    return dtype


def integers(values: Any) -> tuple[int, ...]:
    """Return a description's list of whole numbers."""
    return tuple(map(int, values))
