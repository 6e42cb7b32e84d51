"""Serving a prepared test set as a model's training samples were served."""

from dataclasses import dataclass, replace
from typing import Any

from patchwell.core.messages import some
from patchwell.errors import OptionError
from patchwell.stream.augmentation.options import Augment
from patchwell.stream.augmentation.presets import PRESET_NAMES
from patchwell.stream.items.item_reader import PreparedReader
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.preprocessing import Preprocessing, normaliser_of, preprocessing_from
from patchwell.stream.selecting.selection import Selection


@dataclass(frozen=True)
class Likeness:
    """A caller's `like`, once it is known to suit some items."""

    preprocessing: Preprocessing
    normaliser: Normaliser

    @classmethod
    def checked(cls, like: Any, selection: Selection, *, has_transform: bool, **decided: object) -> "Likeness":
        """Raises `OptionError`. `decided` has the arguments whose place `like` takes, with None if they are unset."""
        for name, value in decided.items():
            if value is not None:
                raise OptionError(f"`like` takes the place of `{name}`; give only one of them")
        preprocessing = PreparedReader(selection, int(selection.rows[0])).preprocessing(preprocessing_from(like))
        if warning := check_for_classifier(preprocessing, has_transform):
            selection.warn(warning)

        version = selection.version
        for own, trained in [
            (version.label_classes, preprocessing.label_classes),
            (version.classes, preprocessing.classes),
        ]:
            if own and trained and own != trained[: len(own)]:
                selection.warn(
                    f"its classes are {some(own)}, and those of `like` are {some(trained)}, so their ids differ; "
                    "prepare it with the training set's `classes`"
                )
        normaliser = normaliser_of(preprocessing)
        normaliser.measure_large_items(version.images.take(selection.rows))
        return cls(preprocessing, normaliser)

    def at_training_scale(self, augment: Augment | str | bool) -> Augment | str | bool:
        """Add the crop that resizes whole items as in training, unless `augment` has a crop of its own."""
        crop = self.preprocessing.resized_crop
        if crop is None:
            return augment
        if not augment:
            return Augment(flips=False, turns=False, crop=crop)
        if augment is True:
            return Augment(crop=crop)
        steps = augment
        if isinstance(augment, str) and augment in PRESET_NAMES:
            steps = Augment.preset(augment, self.preprocessing.ndim)
        if isinstance(steps, Augment) and steps.crop is None:
            return replace(steps, crop=crop)
        return augment


def check_for_classifier(like: Preprocessing, has_transform: bool) -> str | None:
    """Raise `OptionError` if images or bags can't be made like these samples. Return any warning."""
    if like.context is not None:
        raise OptionError("`like` is of slices, which are neither whole items nor bags; use `predict`")
    if like.has_transform and not has_transform:
        return (
            "the training samples went through a `transform`, which isn't saved; "
            "if it does more than augment them, give it here too"
        )
    return None


def check_is_of_bags(like: Preprocessing, selection: Selection) -> None:
    """Raise `OptionError` unless these items can be cut into bags as the training items were."""
    if like.stride is None:
        raise OptionError("`like` must be bags, or their preprocessing")
    own, trained = (reading.get("foreground") or "bright" for reading in (selection.version.reading, like.reading))
    if own != trained:
        raise OptionError(
            f"{selection.version.root}: its foreground is {own}, and that of `like` is {trained}; "
            f"prepare it with foreground={trained!r}"
        )
