"""The type of a sample's image. It is worked out in float32, and then rounded once if half precision is wanted."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.messages import shown
from patchwell.errors import OptionError
from patchwell.reader.kernels.slabs import round_into
from patchwell.stream.loading.buffer_pool import NO_POOL, BufferPool

FLOAT32: np.dtype[Any] = np.dtype(np.float32)


def checked_image_dtype(given: Any) -> np.dtype[Any]:
    """Take `image_dtype` as a name, or as a type of NumPy, JAX or torch. Raises `OptionError`."""
    name = None
    with suppress(RecursionError, TypeError, ValueError):
        name = str(given).removeprefix("torch.")
        if given is not None:
            name = np.dtype(given).name
    if name == "bfloat16":
        import ml_dtypes  # NumPy has no such type. This is the one that JAX, TensorFlow and Keras use.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if name not in ("float32", "float16"):
        raise OptionError(f"image_dtype={shown(given)}: expected 'float32', 'float16' or 'bfloat16'")
    return np.dtype(name)


def rounded(image: Any, dtype: np.dtype[Any], buffers: BufferPool = NO_POOL) -> Any:
    """Give an image a half type. A `transform` may have made it anything, which float32 leaves as it is."""
    if dtype == FLOAT32:
        return image
    if isinstance(image, list | tuple):
        return [rounded(part, dtype) for part in image]
    values: NDArray[Any] = np.asarray(image)
    if values.dtype != FLOAT32 or not values.flags.c_contiguous:
        return values.astype(dtype, order="C", copy=False)
    out = buffers.take("image", values.shape, dtype)
    round_into(values, out)
    return out
