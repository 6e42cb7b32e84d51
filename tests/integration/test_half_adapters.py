"""Batches in half precision reach each framework in its own type, with the same values."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import patchwell as pw
from patchwell.keras import py_dataset, tf_dataset
from patchwell.torch import largest_fit, loader
from support.inputs import noise, prepare_array
from support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning")
halves = pytest.mark.parametrize("name", ["float16", "bfloat16"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    prepare_array(folder, noise(np.random.default_rng(0)))
    return folder / "out.zarr"


def patches(root, **options):
    return pw.open(root).patches(8, length=4, augment=True, **options)


@halves
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*no accelerator is found:UserWarning")
def test_torch_gets_what_it_would_round_to(root, name, workers):
    dtype = getattr(torch, name)
    batches = loader(patches(root, image_dtype=dtype), 2, num_workers=workers, pin_memory=True)
    for half, whole in zip(batches, loader(patches(root), 2), strict=True):
        assert half["image"].dtype == dtype
        assert torch.equal(half["image"], whole["image"].to(dtype))
        assert torch.equal(half["origin"], whole["origin"])


def test_torch_gets_bags(root):
    half, whole = (next(iter(loader(pw.open(root).bags(8, image_dtype=name), 1))) for name in ("bfloat16", "float32"))
    assert torch.equal(half["image"], whole["image"].bfloat16())


@halves
@pytest.mark.parametrize("adapter", [py_dataset, tf_dataset])
def test_keras_and_jax_get_what_jax_would_round_to(root, name, adapter):
    (half,) = next(iter(adapter(patches(root, image_dtype=getattr(jnp, name)), 2)))
    (whole,) = next(iter(adapter(patches(root), 2)))
    assert half.dtype.name == name
    assert jnp.array_equal(jnp.asarray(np.asarray(half)), jnp.asarray(np.asarray(whole)).astype(name))


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_a_keras_model_takes_them_on_each_backend(root, backend):
    script = """
import sys, keras, numpy as np, patchwell as pw
from patchwell.keras import py_dataset
model = keras.Sequential([keras.Input((8, 8, 8, 1)), keras.layers.Identity()])
for name in ("float16", "bfloat16"):
    patches = pw.open(sys.argv[1]).patches(8, sampler="grid", shuffle=False, length=2, image_dtype=name)
    predicted = model.predict(py_dataset(patches, 2), verbose=0)
    print(np.array_equal(predicted[..., 0], next(patches.batches(2))["image"][:, 0].astype(np.float32)))
"""
    result = run_python("-c", script, root, env=os.environ | {"KERAS_BACKEND": backend})
    assert result.stdout.split() == ["True", "True"], result.stderr


def test_largest_fit_counts_the_smaller_batch():
    model = torch.nn.Conv2d(3, 1, 3, padding=1)
    step = {"size": 64, "batch_size": 4, "autocast": torch.bfloat16}
    whole = largest_fit(model, **step)
    half = largest_fit(model, **step, image_dtype="bfloat16")
    assert whole.batch - half.batch == 2 * 4 * 3 * 64 * 64
