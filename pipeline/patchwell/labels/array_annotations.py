"""What differs between the annotations that are arrays on their item's grid: masks and paired images.

They are found, opened, paired and aligned by the same code, which looks up here whatever `Kind` itself doesn't say.
"""

from collections.abc import Callable
from dataclasses import dataclass

from patchwell.core.diagnostics import Diagnostics
from patchwell.core.kinds import Kind
from patchwell.labels.masks.pictures import as_masks
from patchwell.sources.pictures import unify_channels
from patchwell.sources.source import Source


@dataclass(frozen=True)
class ArrayReading:
    """How the files of one kind are recognised and read."""

    # Words that mark a file's name or folder as being of this kind.
    marker_words: frozenset[str]
    # Takes the opened sources by id, and returns them with their picture files set to decode as this kind needs.
    prepare_pictures: Callable[[dict[str, Source], Diagnostics], dict[str, Source]]
    # Whether each of its channels may be a file of its own, as an image's may.
    may_join_channel_files: bool
    # A phrase from each warning about a header that holds for an item, but not for a file of this kind.
    irrelevant_warnings: tuple[str, ...]


def _as_images(sources: dict[str, Source], diagnostics: Diagnostics) -> dict[str, Source]:
    unify_channels(sources, diagnostics)
    return sources


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Either kind takes its item's voxel size.
_OF_SPACING = "voxel size has no unit"

ARRAY_READINGS = {
    Kind.MASK: ArrayReading(
        marker_words=_words(
            "mask masks seg segs segmentation segmentations gt label labels labelmap labelids annotation annotations"
        ),
        prepare_pictures=as_masks,
        may_join_channel_files=False,
        irrelevant_warnings=(
            _OF_SPACING,
            "pass axes=",  # Its item's shape tells which axis has the classes.
            "the fill value",  # Chunks of background are usually left out.
            "into a palette",  # Its values are ids, however they are shown.
            "low values show white",
            "which side is left",  # `alignment` says so where it matters.
        ),
    ),
    Kind.PAIRED: ArrayReading(
        marker_words=_words("odd half2 clean target targets high hr denoised gt"),
        prepare_pictures=_as_images,
        may_join_channel_files=True,
        irrelevant_warnings=(_OF_SPACING,),
    ),
}

_IMAGE_WORDS = _words("image images img imgs volume vol raw input inputs noisy low lr even evn half1")
# All the words that say what a file is, and not which item it belongs to.
KIND_WORDS = _IMAGE_WORDS.union(*(reading.marker_words for reading in ARRAY_READINGS.values()))
MASK_WORDS = ARRAY_READINGS[Kind.MASK].marker_words
