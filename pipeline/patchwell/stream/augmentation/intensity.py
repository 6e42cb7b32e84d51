"""Drawing each sample's changes of intensity and colour."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Floats
from patchwell.core.space.geometry import Triple, triple
from patchwell.errors import OptionError
from patchwell.stream.augmentation.kernels.values import change_values, unchanged
from patchwell.stream.augmentation.options import Augment, Range, chance_of, range_of
from patchwell.stream.loading.buffer_pool import scratch
from patchwell.stream.loading.patch_request import PatchRequest
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.sampling.rng import RngStream, SampleRng
from patchwell.stream.selecting.selection import Selection

_FACTORS = ("gain", "contrast", "inverted_gamma", "gamma")
_COLOUR_STEPS = ("saturation", "hue")
_STEPS = ("noise", "blur", "shift", "lowres", "erase", *_FACTORS, *_COLOUR_STEPS)

# From (r, g, b) to luma and two axes of chroma, as in ITU-R BT.601.
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA, 0.492 * (np.eye(3)[2] - _LUMA), 0.877 * (np.eye(3)[0] - _LUMA)])
_TO_RGB = np.linalg.inv(_TO_YUV)


@dataclass(frozen=True, eq=False)
class Intensity:
    """Changes the values of normalised images."""

    augment: Augment
    # Those of the steps that are on.
    ranges: dict[str, Range]
    normaliser: Normaliser

    @classmethod
    def checked(cls, augment: Augment, selection: Selection, normaliser: Normaliser) -> "Intensity | None":
        """None if every step is off. Raises `OptionError`."""
        ranges = {step: ends for step in _STEPS if (ends := range_of(augment, step))}
        for step in _COLOUR_STEPS:
            if step in ranges and not cls.has_colour(selection, normaliser):
                raise OptionError(f"Augment({step}=...) is only for images with red, green and blue, and no `windows`")
        return cls(augment, ranges, normaliser) if ranges else None

    @staticmethod
    def has_colour(selection: Selection, normaliser: Normaliser) -> bool:
        """Whether samples have the three channels that saturation and hue work on."""
        return selection.version.channels == 3 and normaliser.windows == 1

    def apply(self, images: NDArray[np.float32], request: PatchRequest, rng: SampleRng) -> None:
        """Change a batch, which has its channels first, in place."""
        samples, channels = images.shape[:2]
        size = triple(request.size)
        changes = self._changes(rng, channels, size, request.selection.sample_ndim)
        colours = np.empty((0, 3, 4), np.float32)
        if self.ranges.keys() & _COLOUR_STEPS:
            colours = self._colours(rng, request)
        spare = scratch("spare", math.prod(size) + size[1] * size[2], np.float32)
        # As in nnU-Net, a background that normalising left at 0 stays there, since it does when predicting.
        foregrounds = {channel: images[:, channel] != 0 for channel in self.normaliser.nonzero_channels}
        change_values(images.reshape(samples, channels, -1), size, changes, colours, spare)
        for channel, is_foreground in foregrounds.items():
            images[:, channel] *= is_foreground

    def _changes(self, rng: SampleRng, channels: int, size: Triple, ndim: int) -> NDArray[Any]:
        changes = unchanged(len(rng.samples), channels if self.augment.per_channel else 1)
        for step, ends in self.ranges.items():
            if step in _COLOUR_STEPS:
                continue
            is_taken, uniform = self._draw(rng, step, changes.shape[1])
            if not is_taken.any():
                continue
            uniform = uniform[is_taken]
            if step in _FACTORS:
                changes[step][is_taken] = _factors(ends, uniform[:, 0])
            elif step == "blur":
                changes[step][is_taken] = _between(ends, uniform[:, :3])
            elif step == "lowres":
                changes[step][is_taken] = _between(ends, uniform[:, :1])
            elif step == "erase":
                changes[step][is_taken] = _boxes(ends, uniform, size, ndim)
            else:
                changes[step][is_taken] = _between(ends, uniform[:, 0])
            if step == "noise":
                changes["noise_keys"][is_taken] = uniform[:, 1:3] * 2**32

        if ndim == 2:  # Neighbouring slices are channels, which don't run into each other.
            changes["blur"][..., 0] = 0
            changes["lowres"][..., 0] = 1
        if changes.shape[1] < channels:
            changes = np.repeat(changes, channels, axis=1)
            # The channels share the noise's strength, but not its values.
            changes["noise_keys"] += np.arange(channels, dtype=np.uint32)[:, None] * np.uint32(0x9E3779B9)
        return changes

    def _draw(self, rng: SampleRng, step: str, channels: int) -> tuple[Booleans, Floats]:
        """For each sample and channel, whether it takes a step, and seven numbers from 0 to 1."""
        uniform = rng.uniform(RngStream[step.upper()], 8 * channels).reshape(-1, channels, 8)
        return uniform[..., 0] < chance_of(self.augment, step), uniform[..., 1:]

    def _colours(self, rng: SampleRng, request: PatchRequest) -> NDArray[np.float32]:
        """Each sample's matrix for saturation and hue. Grey is only grey in the source's units, so it works there."""
        amounts = {"saturation": np.ones(len(rng.samples)), "hue": np.zeros(len(rng.samples))}
        for step, amount in amounts.items():
            if step in self.ranges:
                is_taken, uniform = self._draw(rng, step, 1)
                amount[is_taken[:, 0]] = _between(self.ranges[step], uniform[is_taken, 0])
        chroma = amounts["saturation"] * np.exp(2j * np.pi * amounts["hue"])
        in_yuv = np.tile(np.eye(3), (len(chroma), 1, 1))
        in_yuv[:, 1, 1] = in_yuv[:, 2, 2] = chroma.real
        in_yuv[:, 2, 1] = chroma.imag
        in_yuv[:, 1, 2] = -chroma.imag
        in_rgb = _TO_RGB @ in_yuv @ _TO_YUV

        zeros, units = request.zeros_and_units(self.normaliser)
        linear = in_rgb * units[:, None, :] / units[:, :, None]
        offsets = (np.einsum("nij,nj->ni", in_rgb, zeros) - zeros) / units
        return np.concatenate([linear, offsets[:, :, None]], axis=2).astype(np.float32)


def _between(ends: Range, uniform: Floats) -> Floats:
    low, high = ends
    return low + (high - low) * uniform


def _factors(ends: Range, uniform: Floats) -> Floats:
    """A range that spans 1 gives a factor below 1 half of the time, as in nnU-Net."""
    low, high = ends
    if low < 1 < high:
        return np.asarray(np.interp(uniform, [0, 0.5, 1], [low, 1, high]))
    return _between(ends, uniform)


def _boxes(ends: Range, uniform: Floats, size: Triple, ndim: int) -> NDArray[np.int64]:
    """The corners of boxes that each cover a fraction of the patch, in a random shape and place."""
    fractions = _between(ends, uniform[:, :1])
    # The axes share the fraction out unevenly, and no side can be longer than the patch.
    exponents = (1 + uniform[:, 1:4]) * (np.arange(3) >= 3 - ndim)
    exponents /= exponents.sum(axis=1, keepdims=True)
    sides = np.rint(fractions**exponents * size).astype(np.int64)
    firsts = (uniform[:, 4:] * (np.array(size) - sides + 1)).astype(np.int64)
    return np.stack([firsts, firsts + sides], axis=1)
