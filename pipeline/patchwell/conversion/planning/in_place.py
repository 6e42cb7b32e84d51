"""Refusing the sources that `copy=False` can't read where they lie."""

from collections.abc import Mapping

import numpy as np

from patchwell.config.options import Options
from patchwell.conversion.planning.items import Items, is_linked
from patchwell.core.arrays import Booleans
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.errors import SourceError
from patchwell.formats.header import UnreadableError
from patchwell.formats.in_place.describing import describe_leaf, in_known_views
from patchwell.formats.in_place.trees import describe_tree
from patchwell.formats.registry import naming
from patchwell.sources.source import Source


def reject_unlinkable(
    items: Items, pending: Mapping[str, Booleans], options: Options, diagnostics: Diagnostics
) -> None:
    """Reject the pending items whose voxels would have to be copied, each with the reason."""
    for kind in map(Kind, pending):
        if not is_linked(kind, options):
            continue
        # The rows of a stack follow one another, and their array is looked at once.
        last_array = None
        refusal = None
        for position in np.flatnonzero(pending[kind]).tolist():
            source = items.source(kind, position)
            if source.array is not last_array:
                last_array = source.array
                refusal = _refusal(source)
            if refusal:
                diagnostics.reject(InputError.of(items.ids[position], refusal))


def _refusal(source: Source) -> SourceError | None:
    try:
        with naming(source.file.path):
            try:
                if source.is_picture:
                    raise UnreadableError("a picture is decoded whole, however little is wanted")
                describe_tree(in_known_views(source.array), describe_leaf)
                if source.resampler:
                    raise UnreadableError("its voxels have to be put on another grid")
            except UnreadableError as error:
                raise UnreadableError(f"copy=False can't read it in place, since {error}; use copy=True") from None
    except SourceError as error:
        return error
    return None
