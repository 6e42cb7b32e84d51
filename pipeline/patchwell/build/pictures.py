"""One channel layout for a dataset's pictures."""

from patchwell.sources.channels import common_channels, picture_channels
from patchwell.sources.source import Source, with_picture_channels
from patchwell.wording import some


def unify_pictures(sources: dict[str, Source]) -> list[str]:
    """Changes `sources` where grey, colour and alpha are mixed, and returns notes."""
    pictures = [item for item, one in sources.items() if one.is_picture and one.axes[0] != "c"]
    counts = picture_channels(sources[item].array for item in pictures)
    common = common_channels(counts) if counts else 0
    repeated, without_alpha = [], []
    for item in pictures if len(counts) > 1 else ():
        channels = sources[item].native.channels
        repeated += [item] if channels < 3 <= common else []
        without_alpha += [item] if channels in (2, 4) else []
        if channels != common:
            sources[item] = with_picture_channels(sources[item], common)
    deep = [item for item in pictures if sources[item].array.dtype.itemsize > 1]
    notes = {
        f"{some(repeated)}: grey among colour pictures, so repeated as red, green and blue": repeated,
        f"{some(without_alpha)}: alpha was dropped, as other pictures have none": without_alpha,
        f"{some(deep)}: 16 bits among pictures of 8, and values are not rescaled": 0 < len(deep) < len(pictures),
    }
    return [note for note, cause in notes.items() if cause]
