"""One raw file as an item."""

from numpy.typing import DTypeLike

from patchwell.inference.scanned_samples import Finish, cut_of
from patchwell.inference.source_reader import SourceReader
from patchwell.stream.bags import Bag
from patchwell.stream.items.base_item import BaseItem


class ScannedItem(BaseItem):
    """One volume or image that is read from its raw file on demand. Index or iterate a `Scan` to get one.

    Its shape, spacing and values are those after the training set's resampling and clipping.

    Example:
        >>> item = pw.scan("new/", like="model.json")[0]
        >>> scores = pw.predict(item, run_model)
    """

    def __init__(self, reader: SourceReader, position: int) -> None:
        super().__init__(reader)
        self._position = position

    def bag(self, *, channels_last: bool = False, image_dtype: DTypeLike = "float32") -> Bag:
        """Cut the item into patches, as the training bags were cut.

        The bag holds the whole normalised item in memory.

        Args:
            channels_last: Whether the patches have their channels last, and not first.
            image_dtype: As for `Dataset.patches`.

        Returns:
            A bag of the patches that have enough foreground. Its label is None.

        Raises:
            OptionError: The scan wasn't made `like` bags.
            SourceError: The file can't be read.

        Example:
            >>> bag = pw.scan("slides/", like=bags)[0].bag()
            >>> features = [encode(patches) for patches in bag.chunks(64)]
        """
        finish = Finish.checked(None, channels_last, image_dtype)
        return Bag(self._position, cut_of(self._reader, self._position, finish), valid=True)
