"""The intensity steps of a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.compiled import LANES, inner, kernel, routine
from patchwell.core.space.geometry import Triple
from patchwell.stream.augmentation.kernels.filters import Values, blur, lower_resolution
from patchwell.stream.augmentation.kernels.functions import exp2, gaussian, log2

# What is done to one channel of one sample. The values of `unchanged` turn a step off.
CHANGES = np.dtype(
    [
        ("noise", "f4"),
        ("noise_keys", "u4", (2,)),
        ("blur", "f4", (3,)),
        ("gain", "f4"),
        ("shift", "f4"),
        ("contrast", "f4"),
        ("lowres", "f4", (3,)),
        ("inverted_gamma", "f4"),
        ("gamma", "f4"),
        # The first voxel of a box, and the one after its last.
        ("erase", "i4", (2, 3)),
    ]
)

_TINY = np.float32(1e-30)
# So many values stay in the processor's first cache.
_PIECE = 2048


def unchanged(samples: int, channels: int) -> NDArray[Any]:
    """`CHANGES` that leave a batch as it is."""
    changes = np.zeros((samples, channels), CHANGES)
    for step in ("gain", "contrast", "lowres", "inverted_gamma", "gamma"):
        changes[step] = 1
    return changes


def change_values(images: Values, size: Triple, changes: NDArray[Any], colours: Values, spare: Values) -> None:
    """Change images in place. Each step is a kernel of its own, so only those that are taken get compiled.

    Args:
        images: (samples, channels, voxels).
        size: The (z, y, x) size of a sample.
        changes: (samples, channels) of `CHANGES`.
        colours: For each sample, the 3×4 matrix from its (r, g, b, 1) to new colours. It is empty for none.
        spare: Room for one channel and one more plane.
    """
    channels = images.reshape(-1, images.shape[2])
    changes = changes.reshape(-1)
    if changes["noise"].any():
        _add_noise(channels, changes)
    if changes["blur"].any():
        _blur_channels(channels, size, changes, spare)
    if len(colours):
        _stretch_and_recolour(channels, changes, colours)
    elif changes["shift"].any() or (changes["gain"] != 1).any() or (changes["contrast"] != 1).any():
        _stretch_and_recolour(channels, changes, None)
    if (changes["lowres"] < 1).any():
        _lower_resolutions(channels, size, changes, spare)
    if (changes["inverted_gamma"] != 1).any() or (changes["gamma"] != 1).any():
        _apply_gammas(channels, changes)
    if changes["erase"].any():
        _erase(channels, size, changes)


@kernel
def _add_noise(channels: Values, changes: NDArray[Any]) -> None:
    for number in range(len(channels)):
        change = changes[number]
        if change.noise:
            _add_gaussians(channels[number], change.noise, change.noise_keys[0], change.noise_keys[1])


@kernel
def _blur_channels(channels: Values, size: Triple, changes: NDArray[Any], spare: Values) -> None:
    for number in range(len(channels)):
        sigmas = changes[number].blur
        if sigmas[0] or sigmas[1] or sigmas[2]:
            blur(channels[number], size, sigmas, spare)


@kernel
def _stretch_and_recolour(channels: Values, changes: NDArray[Any], colours: Values | None) -> None:
    """They go together so that a photo stays in the processor's cache between the two."""
    for number in range(len(channels)):
        change = changes[number]
        _stretch(channels[number], np.float64(change.gain), np.float64(change.shift), np.float64(change.contrast))
        if colours is None:
            continue
        if number % 3 == 2:
            _recolour(channels[number - 2], channels[number - 1], channels[number], colours[number // 3])


@kernel
def _lower_resolutions(channels: Values, size: Triple, changes: NDArray[Any], spare: Values) -> None:
    for number in range(len(channels)):
        fractions = changes[number].lowres
        if fractions[0] < 1 or fractions[1] < 1 or fractions[2] < 1:
            lower_resolution(channels[number], size, fractions, spare)


@kernel
def _apply_gammas(channels: Values, changes: NDArray[Any]) -> None:
    for number in range(len(channels)):
        change = changes[number]
        if change.inverted_gamma != 1:
            _gamma(channels[number], change.inverted_gamma, -1)
        if change.gamma != 1:
            _gamma(channels[number], change.gamma, 1)


@kernel
def _erase(channels: Values, size: Triple, changes: NDArray[Any]) -> None:
    for number in range(len(channels)):
        box = changes[number].erase
        for z in range(box[0, 0], box[1, 0]):
            for y in range(box[0, 1], box[1, 1]):
                for x in range(box[0, 2], box[1, 2]):
                    channels[number, np.uint64((z * size[1] + y) * size[2] + x)] = 0


@routine
def _add_gaussians(values: Values, std: np.float32, first_key: np.uint32, second_key: np.uint32) -> None:
    for index in range(len(values)):
        values[index] += std * gaussian(index, first_key, second_key)


@kernel
def _stretch(values: Values, gain: float, shift: float, contrast: float) -> None:
    """Gain, shift and contrast in one pass."""
    if contrast != 1:
        least, greatest = _ends(values)
        mean, _ = _mean_and_std(values)
        bias = mean * gain * (1 - contrast) + shift
        _rescale(values, gain * contrast, bias, least * gain + shift, greatest * gain + shift)
    elif gain != 1 or shift != 0:
        _rescale(values, gain, shift, -np.inf, np.inf)


@kernel
def _gamma(values: Values, exponent: np.float32, sign: int) -> None:
    """With a sign of -1, it is that of the negative image."""
    least, greatest = _ends(values)
    if greatest - least < _TINY:
        return
    mean, std = _mean_and_std(values)
    zero = np.float32(greatest if sign < 0 else least)
    factor = np.float32(sign / (greatest - least))
    # The processor can overlap the steps of two short loops, but not those of one long one.
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE]
        for index in range(len(piece)):
            fraction = (piece[index] - zero) * factor
            piece[index] = exponent * log2(fraction if fraction > _TINY else _TINY)
        for index in range(len(piece)):
            piece[index] = exp2(piece[index])
    new_mean, new_std = _mean_and_std(values)
    gain = sign * std / max(new_std, 1e-30)
    _rescale(values, gain, mean - new_mean * gain, -np.inf, np.inf)


@routine
def _rescale(values: Values, gain: float, bias: float, least: float, greatest: float) -> None:
    factor = np.float32(gain)
    term = np.float32(bias)
    low = np.float32(least)
    high = np.float32(greatest)
    for index in range(len(values)):
        value = values[index] * factor + term
        value = value if value > low else low
        values[index] = value if value < high else high


@routine
def _ends(values: Values) -> tuple[float, float]:
    """The least and the greatest value. They are compared as integers, since only those reductions vectorise."""
    least = greatest = _in_order(np.float32(values[0]).view(np.int32))
    for index in range(len(values)):
        ordered = _in_order(np.float32(values[index]).view(np.int32))
        least = min(least, ordered)
        greatest = max(greatest, ordered)
    return _as_float(least), _as_float(greatest)


@inner
def _in_order(bits: Any) -> Any:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inner
def _as_float(ordered: Any) -> Any:
    return np.float64(np.int32(_in_order(ordered)).view(np.float32))


@kernel
def _mean_and_std(values: Values) -> tuple[float, float]:
    # Sums are of distances from one of the values, which keeps the digits of data that lies far from zero.
    centre = values[len(values) // 2]
    sums = np.zeros(LANES, np.float32)
    squares = np.zeros(LANES, np.float32)
    # Four values go into a lane at once, which saves three in four stores.
    whole = len(values) - len(values) % (4 * LANES)
    for start in range(0, whole, 4 * LANES):
        for lane in range(LANES):
            lane_sum = np.float32(0)
            lane_squares = np.float32(0)
            for row in range(4):
                distance = values[np.uint64(start + row * LANES + lane)] - centre
                lane_sum += distance
                lane_squares += distance * distance
            sums[lane] += lane_sum
            squares[lane] += lane_squares

    total = 0.0
    total_squares = 0.0
    for lane in range(LANES):
        total += sums[lane]
        total_squares += squares[lane]
    for index in range(whole, len(values)):
        distance = values[index] - centre
        total += distance
        total_squares += distance * distance
    offset = total / len(values)
    return centre + offset, max(total_squares / len(values) - offset * offset, 0.0) ** 0.5


@routine
def _recolour(reds: Values, greens: Values, blues: Values, matrix: Values) -> None:
    to_red = (matrix[0, 0], matrix[0, 1], matrix[0, 2], matrix[0, 3])
    to_green = (matrix[1, 0], matrix[1, 1], matrix[1, 2], matrix[1, 3])
    to_blue = (matrix[2, 0], matrix[2, 1], matrix[2, 2], matrix[2, 3])
    for index in range(len(reds)):
        colour = (reds[index], greens[index], blues[index])
        reds[index] = _combine(to_red, colour)
        greens[index] = _combine(to_green, colour)
        blues[index] = _combine(to_blue, colour)


@inner
def _combine(weights: tuple[Any, ...], colour: tuple[Any, ...]) -> Any:
    return weights[0] * colour[0] + weights[1] * colour[1] + weights[2] * colour[2] + weights[3]
