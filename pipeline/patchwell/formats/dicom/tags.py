"""Looking up the tags of one frame, and those that tell the acquisitions of a series apart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Vector = tuple[float, ...]

# The words of ImageType for magnitude, phase, real and imaginary images, and for those of a Dixon sequence.
_COMPONENTS = frozenset(
    ("M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY", "W", "F", "IP", "OP", "WATER", "FAT")
)
# The group, creator and element of the b-value that Siemens, Philips and GE write in place of the standard's.
_PRIVATE_B_VALUES = (
    (0x0019, "SIEMENS MR HEADER", 0x0C),
    (0x2001, "Philips Imaging DD 001", 0x03),
    (0x0043, "GEMS_PARM_01", 0x39),
)
# The elements of a private group that may name the creator of a block of tags.
_PRIVATE_BLOCKS = range(0x10, 0x100)
# GE adds a multiple of this to some b-values.
_GE_B_OFFSET = 10**9


class FrameTags:
    """Looks up the tags that describe one frame. An enhanced file keeps them in groups, for a frame or for all."""

    def __init__(self, tags: Any, frame_number: int) -> None:
        per_frame = tags.get("PerFrameFunctionalGroupsSequence")
        self.has_own_group = bool(per_frame)
        self._tags = tags
        self._groups = list(tags.get("SharedFunctionalGroupsSequence") or [])
        if per_frame:
            self._groups.insert(0, per_frame[frame_number])

    def _values(self, sequence: str, name: str) -> Iterator[Any]:
        holders = [group.get(sequence)[0] for group in self._groups if sequence and group.get(sequence)]
        for holder in (*holders, self._tags):
            value = holder.get(name)
            if value not in (None, ""):
                yield value

    def vector(self, sequence: str, name: str, length: int) -> Vector | None:
        """Return the tag `name`, which a group holds in `sequence`, if it is this many finite numbers."""
        numbers = _finite(next(self._values(sequence, name), ()))
        return numbers if len(numbers) == length else None

    def number(self, sequence: str, name: str) -> float | None:
        """As `vector`, for a tag of one number."""
        vector = self.vector(sequence, name, 1)
        return vector[0] if vector else None

    def hint(self, sequence: str, name: str) -> Vector:
        """Return the numbers of a tag that the image can do without. There are none if it is malformed."""
        try:
            return _finite(next(self._values(sequence, name), ()))
        except Exception:  # pydicom raises many types for a malformed value.
            return ()

    def text(self, sequence: str, name: str) -> str:
        """As `hint`, for a text."""
        try:
            return str(next(self._values(sequence, name), "")).strip()
        except Exception:
            return ""

    def image_type(self) -> tuple[str, ...]:
        """Return the words of the frame's own type, or else those of its file's."""
        frame_types = (
            value
            for modality in ("MR", "CT")
            for value in self._values(f"{modality}ImageFrameTypeSequence", "FrameType")
        )
        words = next(frame_types, None) or self._tags.get("ImageType") or ()
        return (words,) if isinstance(words, str) else tuple(map(str, words))

    def private_b_value(self) -> Vector:
        """Return the b-value that a vendor keeps in a tag of its own, if any."""
        for group, creator, element in _PRIVATE_B_VALUES:
            if numbers := self.private(group, creator, element):
                return (numbers[0] % _GE_B_OFFSET,)
        return ()

    def private(self, group: int, creator: str, element: int) -> Vector:
        """As `hint`, for a vendor's own tag."""
        # pydicom's own search for the creator's block sorts all of a file's tags, for every slice.
        present = self._tags.keys()
        blocks = (block for block in _PRIVATE_BLOCKS if group << 16 | block in present)
        try:
            for block in blocks:
                if self._tags[group, block].value == creator:
                    return _finite(self._tags[group, block << 8 | element].value)
        except Exception:  # It is absent, or an anonymiser has left bytes of no known type.
            return ()
        return ()


def _finite(value: Any) -> Vector:
    numbers = tuple(np.array(value, np.float64).ravel().tolist())
    return numbers if all(map(math.isfinite, numbers)) else ()


@dataclass(frozen=True, slots=True, order=True)
class Acquisition:
    """What tells apart the slices at one position. They sort by these fields, the surest first."""

    # The component, the echo's number and time, and the b-value. All the slices of a volume share them.
    contrast: tuple[tuple[str, ...], Vector, Vector, Vector]
    time_point: Vector
    # An enhanced frame's place along each of its file's dimensions, and a gated one's phase of the heartbeat.
    indices: tuple[Vector, ...]
    number: Vector
    # As DICOM writes them, dates and times sort as text.
    started: str
    # The trigger time, the inversion time and the direction of diffusion.
    timings: tuple[Vector, ...]


def acquisition_of(tags: FrameTags, image_type: tuple[str, ...]) -> Acquisition:
    """Read what a frame's tags say about its acquisition, in their classic or their enhanced form."""
    component = (*image_type[2:], tags.text("MRImageFrameTypeSequence", "ComplexImageComponent"))
    echo_time = tags.hint("MREchoSequence", "EffectiveEchoTime") or tags.hint("", "EchoTime")
    b_value = tags.hint("MRDiffusionSequence", "DiffusionBValue")
    if not b_value and tags.text("", "Modality") == "MR":
        b_value = tags.private_b_value()
    content = "FrameContentSequence"
    cardiac = "CardiacSynchronizationSequence"
    started = tags.text("", "AcquisitionDate") + tags.text("", "AcquisitionTime")
    return Acquisition(
        contrast=(
            tuple(word for word in component if word in _COMPONENTS),
            tags.hint("", "EchoNumbers"),
            _rounded(echo_time, 1),
            _rounded(b_value, -1),
        ),
        time_point=tags.hint(content, "TemporalPositionIndex") or tags.hint("", "TemporalPositionIdentifier"),
        indices=(
            tags.hint(content, "DimensionIndexValues"),
            tags.hint(cardiac, "NominalPercentageOfCardiacPhase"),
            tags.hint(cardiac, "NominalCardiacTriggerDelayTime"),
        ),
        number=tags.hint(content, "FrameAcquisitionNumber") or tags.hint("", "AcquisitionNumber"),
        started=tags.text(content, "FrameAcquisitionDateTime") or started or tags.text("", "AcquisitionDateTime"),
        timings=(
            tags.hint("", "TriggerTime"),
            tags.hint("", "InversionTime"),
            _rounded(tags.hint("", "DiffusionGradientOrientation"), 2),
        ),
    )


def _rounded(numbers: Vector, digits: int) -> Vector:
    return tuple(round(number, digits) for number in numbers)
