"""`largest_fit` against the measured peak of real training steps on the CPU.

python benchmarks/fitting.py torch
KERAS_BACKEND=tensorflow python benchmarks/fitting.py keras    # or jax, or torch
"""

import argparse
import ctypes
import gc
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np

CLASSES = 3
# Axes, side, batch size, and the channels of the first level.
CASES = [(2, 128, 4, 16), (2, 256, 8, 16), (3, 32, 2, 16), (3, 64, 2, 16), (3, 48, 1, 16)]


def torch_unet(ndim, width, levels=3, norm=True):
    import torch
    from torch import nn

    conv, up, pool, batch_norm = (
        getattr(nn, f"{name}{ndim}d") for name in ("Conv", "ConvTranspose", "MaxPool", "BatchNorm")
    )

    def block(before, after):
        def layer(channels):
            return conv(channels, after, 3, padding=1), batch_norm(after) if norm else nn.Identity(), nn.ReLU(True)

        return nn.Sequential(*layer(before), *layer(after))

    class Level(nn.Module):
        def __init__(self, before, width, below):
            super().__init__()
            self.down, self.pool = block(before, width), pool(2)
            self.inner = Level(width, 2 * width, below - 1) if below > 1 else block(width, 2 * width)
            self.up, self.out = up(2 * width, width, 2, 2), block(2 * width, width)

        def forward(self, x):
            x = self.down(x)
            return self.out(torch.cat([x, self.up(self.inner(self.pool(x)))], 1))

    return nn.Sequential(Level(1, width, levels - 1), conv(width, CLASSES, 1))


def keras_unet(ndim, width, levels=3, norm=True):
    import keras
    from keras import layers

    conv, up, pool = (getattr(layers, name.format(ndim)) for name in ("Conv{}D", "Conv{}DTranspose", "MaxPooling{}D"))

    def block(x, width):
        for _ in range(2):
            x = conv(width, 3, padding="same")(x)
            x = layers.ReLU()(layers.BatchNormalization()(x) if norm else x)
        return x

    def level(x, width, below):
        x = block(x, width)
        if not below:
            return x
        return block(layers.Concatenate()([x, up(width, 2, 2)(level(pool(2)(x), 2 * width, below - 1))]), width)

    image = keras.Input((*[None] * ndim, 1))
    model = keras.Model(image, conv(CLASSES, 1)(level(image, width, levels - 1)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def torch_allocator_peak(run):
    """The most that torch's CPU allocator held of what `run` asked for, by the profiler's record of every call."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def torch_peak(make_model, size, batch_size, autocast=None):
    import torch

    def train():
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters())
        image, target = torch.randn(batch_size, 1, *size), torch.randint(CLASSES, (batch_size, *size))
        # The optimiser's state is there from the second step on.
        for _ in range(2):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = torch.nn.functional.cross_entropy(model(image), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return torch_allocator_peak(train)


def keras_peak(make_model, size, batch_size):
    import keras

    rng, backend = np.random.default_rng(0), keras.backend.backend()
    image, target = rng.random((batch_size, *size, 1), "float32"), rng.integers(CLASSES, size=(batch_size, *size))

    def train(model):
        for _ in range(2):
            model.train_on_batch(image, target)

    gc.collect()
    if backend == "torch":
        # Torch uses NumPy's arrays where they lie.
        return torch_allocator_peak(lambda: train(make_model())) + image.nbytes + target.nbytes
    if backend == "tensorflow":
        from tensorflow import config

        before = config.experimental.get_memory_info("CPU:0")["current"]
        config.experimental.reset_memory_stats("CPU:0")
        train(make_model())
        return config.experimental.get_memory_info("CPU:0")["peak"] - before
    # JAX keeps no statistics on the CPU, so this is the growth of resident memory in a step that is already compiled.
    model = make_model()
    train(model)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model.train_on_batch(image, target)
    state = sum(np.asarray(variable.value).nbytes for variable in [*model.variables, *model.optimizer.variables])
    return resident("VmHWM") - before + state + image.nbytes + target.nbytes


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def compare(framework, ndim, side, batch_size, width, *, levels=3, norm=True, mixed=False):
    """The estimate and the measured peak, in bytes."""
    size, more = (side,) * ndim, {}
    if framework == "torch":
        import torch

        from patchwell.torch import largest_fit

        unet, peak, more = torch_unet, torch_peak, {"autocast": torch.bfloat16 if mixed else None}
    else:
        import keras

        from patchwell.keras import largest_fit

        unet, peak = keras_unet, keras_peak
        keras.config.set_dtype_policy("mixed_bfloat16" if mixed else "float32")
    fit = largest_fit(unet(ndim, width, levels, norm), size=size, batch_size=batch_size, **more)
    return fit.total, peak(lambda: unet(ndim, width, levels, norm), size, batch_size, **more)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("framework", choices=["torch", "keras"])
    parser.add_argument("cases", nargs="*", type=json.loads, default=CASES, help="[axes,side,batch,width]")
    parser.add_argument("--levels", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="no batch normalisation")
    parser.add_argument("--mixed", action="store_true", help="bfloat16")
    options = parser.parse_args()
    # It is on by default only on some processors. Without it, convolutions unfold their input.
    # See docs/reference/largest-fit.md.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Without oneDNN, TensorFlow's default allocator keeps no statistics.
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    for case in options.cases:
        estimate, peak = compare(
            options.framework, *case, levels=options.levels, norm=not options.plain, mixed=options.mixed
        )
        print(f"{case}: estimated {estimate / 1e6:.1f} MB, measured {peak / 1e6:.1f} MB, {estimate / peak - 1:+.0%}")


if __name__ == "__main__":
    main()
