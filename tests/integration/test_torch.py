import gc
import io
import itertools
import json
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms
from torch.utils.data import DataLoader

import patchwell as pw
from patchwell.torch import loader, predictor
from support.inputs import noise, write_mrc, write_npy
from support.processes import run_python

# The tests start two workers on any machine.
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two versions of a dataset in which the image is its own mask, plus a little noise."""
    folder, rng = tmp_path_factory.mktemp("torch"), np.random.default_rng(0)
    versions = []
    for name in "ab":
        mask = rng.integers(0, 3, (4, 5, 6), np.uint8).repeat(8, 0).repeat(8, 1).repeat(8, 2)
        write_mrc(folder / "raw" / f"{name}.mrc", mask + noise(rng, mask.shape) / 100)
        write_npy(folder / "masks" / f"{name}.npy", mask)
        versions.append(pw.prepare(folder / "raw", folder / "out", masks=folder / "masks", axes="zyx").version)
    return folder / "out", versions


@pytest.fixture
def dataset(job):
    return pw.open(job[0])


@pytest.fixture
def patches(dataset):
    return dataset.patches(8, sampler="balanced", augment=True, length=24)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def assert_same(batches, expected):
    batches, expected = list(batches), list(expected)
    assert len(batches) == len(expected) > 0
    for batch, arrays in zip(batches, expected, strict=True):
        assert batch.keys() == arrays.keys()
        for key, tensor in batch.items():
            np.testing.assert_array_equal(tensor.numpy(), arrays[key], strict=True, err_msg=key)


def places(batches):
    return [row for batch in batches for row in np.column_stack([batch["item"], batch["origin"]]).tolist()]


@pytest.mark.parametrize(("context", "workers"), [(None, 0), ("fork", 2), ("spawn", 1)])
def test_patches_go_into_a_dataloader_and_workers_see_new_epochs(patches, context, workers, caplog):
    expected = [list(patches.batches(4, epoch=epoch)) for epoch in range(3)]
    prefetching = patches.batches(2, epoch=0, threads=2)
    first = next(prefetching)
    more = {"multiprocessing_context": context, "persistent_workers": True, "timeout": 120} if workers else {}
    batches = DataLoader(patches, 4, num_workers=workers, **more)
    for epoch in (0, 2, 1):
        patches.set_epoch(epoch)
        assert_same(batches, expected[epoch])
    assert places([first, *prefetching]) == places(expected[0]) != places(expected[1])
    assert not caplog.records


def test_workers_that_are_forked_for_each_pass_see_new_epochs(patches):
    batches = DataLoader(patches, 4, num_workers=2, multiprocessing_context="fork", timeout=120)
    for epoch in range(2):
        patches.set_epoch(epoch)
        assert_same(batches, patches.batches(4, epoch=epoch))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_repeated_epoch_is_warned_of(patches, workers, persistent, tmp_path):
    # A file, since the warning may come from a worker.
    handler, logger = logging.FileHandler(tmp_path / "log"), logging.getLogger("patchwell")
    more = {"multiprocessing_context": "fork", "persistent_workers": persistent, "timeout": 120} if workers else {}
    batches = DataLoader(patches, 4, num_workers=workers, **more)
    logger.addHandler(handler)
    try:
        for epoch in range(2):
            patches.set_epoch(epoch)
            last = places(batches)
        assert (tmp_path / "log").read_text() == ""
        assert places(batches) == last
        assert "set_epoch" in (tmp_path / "log").read_text()
    finally:
        logger.removeHandler(handler)
        handler.close()


WAYS = {
    "default": {},
    "no threads": {"threads": 0},
    "fork": {"num_workers": 2, "multiprocessing_context": "fork"},
    "spawn": {"num_workers": 1, "multiprocessing_context": "spawn"},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_loader_gives_the_batches_of_one_epoch_after_another(dataset, way):
    patches = dataset.patches(16, sampler="grid", augment=True)
    batches = loader(patches, 5, epoch=3, start=2, rank=1, world_size=2, **WAYS[way])
    assert len(batches) == 4
    iter(batches)  # As Lightning does, to see whether it can.
    for epoch, start in ((3, 2), (4, 0)):
        assert_same(batches, patches.batches(5, epoch=epoch, start=start, rank=1, world_size=2))
    next(iter(batches))
    assert_same(batches, patches.batches(5, epoch=6, rank=1, world_size=2))
    batches.set_epoch(1)
    assert_same(batches, patches.batches(5, epoch=1, rank=1, world_size=2))


@pytest.mark.parametrize("way", ["default", "fork"])
def test_a_dropped_loader_leaves_no_thread_or_process(patches, way):
    gc.collect()
    before = {*threading.enumerate(), *multiprocessing.active_children()}
    batches = iter(loader(patches, 2, **WAYS[way]))
    next(batches)
    started = {*threading.enumerate(), *multiprocessing.active_children()} - before
    assert started
    del batches
    for one in started:
        one.join(60)
    assert not any(one.is_alive() for one in started)


def test_two_passes_cannot_share_workers(patches):
    batches = loader(patches, 4, **WAYS["fork"])
    older, newer = iter(batches), iter(batches)
    next(older)
    first = next(newer)
    with pytest.raises(pw.OptionError, match="two loaders"):
        next(older)
    assert_same([first, *newer], patches.batches(4, epoch=1))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="without an accelerator, torch says that it was asked")
@pytest.mark.parametrize("way", ["default", "fork"])
def test_pin_memory_reaches_torch(patches, way):
    with pytest.warns(UserWarning, match="pin_memory"):
        assert_same(loader(patches, 4, pin_memory=True, **WAYS[way]), patches.batches(4, epoch=0))


def checkpoint(batches):
    file = io.BytesIO()
    torch.save(batches.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("way", ["default", "fork"])
def test_a_state_resumes_with_any_ranks_and_batch_size(patches, way):
    interrupted = loader(patches, 3, epoch=5, rank=1, world_size=2, **WAYS[way])
    assert len(list(itertools.islice(interrupted, 2))) == 2
    state = checkpoint(interrupted)
    assert (state["epoch"], state["seen"]) == (5, 12)

    same = loader(patches, 3, rank=1, world_size=2, **WAYS[way])
    same.load_state_dict(state)
    same.set_epoch(5)
    assert checkpoint(same) == state
    assert_same(same, patches.batches(3, epoch=5, start=2, rank=1, world_size=2))
    assert_same(same, patches.batches(3, epoch=6, rank=1, world_size=2))

    others = [loader(patches, 1, rank=rank, world_size=4) for rank in range(4)]
    for other in others:
        other.load_state_dict(state)
    rest = places(batch for step in zip(*others, strict=True) for batch in step)
    assert rest == places(patches.batches(4, epoch=5))[12:]


def test_the_state_after_the_last_batch_is_the_next_epoch(patches):
    batches = loader(patches, 10, start=1)
    assert batches.state_dict()["seen"] == 10
    assert [(state["epoch"], state["seen"]) for state in (batches.state_dict() for _ in batches)] == [(0, 20), (1, 0)]


def test_a_state_of_other_patches_is_refused(job, dataset):
    state = loader(dataset.patches(8, length=24), 4).state_dict()
    for other, cause in [
        (dataset.patches(8, length=24, seed=1), "seed was 0, not 1"),
        (dataset.patches(8, length=25), "length was 24, not 25"),
        (dataset.select(["a"]).patches(8, length=24), "items was"),
    ]:
        with pytest.raises(pw.OptionError, match=cause):
            loader(other, 4).load_state_dict(state)
    older = loader(pw.open(job[0], version=job[1][0]).patches(8, length=24), 4)
    with pytest.raises(pw.DatasetError, match=f"version='{job[1][0]}'"):
        loader(dataset.patches(8, length=24), 4).load_state_dict(older.state_dict())
    with pytest.raises(pw.OptionError, match="lacks version"):
        older.load_state_dict({"epoch": 1})


def test_ranks_come_from_the_environment_without_a_group(patches, monkeypatch):
    batches = loader(patches, 4)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert_same(batches, patches.batches(4, epoch=0, rank=2, world_size=3))
    assert_same(loader(patches, 4, rank=0, world_size=1), patches.batches(4, epoch=0))
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(pw.OptionError, match="RANK=first"):
        len(batches)


RANK = """
import datetime, json, sys
from torch import distributed
import patchwell as pw
from patchwell.torch import loader

path, rendezvous, rank, *versions = sys.argv[1:]
rank, report = int(rank), {}

def run(name, batches):
    try:
        report[name] = [
            [item, *origin] for batch in batches for item, origin, valid in
            zip(batch["item"].tolist(), batch["origin"].tolist(), batch["valid"].tolist()) if valid
        ]
    except pw.PatchwellError as error:
        report[name] = f"{type(error).__name__}: {error}"

def grid(version=None, seed=0):
    return pw.open(path, version=version).patches(16, sampler="grid", seed=seed)

early = loader(grid(), 5)
distributed.init_process_group(
    "gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120)
)
report["steps"] = len(early)
run("first", early)
if rank == 0:
    run("alone", loader(grid(), 5, rank=0, world_size=1))
run("second", early)
run("version", loader(grid(versions[rank]), 5))
run("seed", loader(grid(seed=rank), 5))
run("batch size", loader(grid(), 5 + rank))
run("epoch", loader(grid(), 5, epoch=rank))
run("samples seen", loader(grid(), 5, start=rank))
distributed.destroy_process_group()
print(json.dumps(report))
"""


def test_two_ranks_share_out_the_samples_and_both_refuse_to_differ(job, dataset, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    commands = [[sys.executable, "-c", RANK, job[0], (tmp_path / "meet").as_uri(), rank, *job[1]] for rank in "01"]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for command in commands]
    try:
        ranks = [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    everything = places([dataset.patch_index(16)])
    assert sorted(ranks[0]["alone"]) == everything
    for name in ("first", "second"):
        assert sorted(ranks[0][name] + ranks[1][name]) == everything
    for report in ranks:
        assert report["steps"] == 4
        assert report["first"] != report["second"]
        assert re.match(f"DatasetError: .*{job[1][0]}.*rank 1 has {job[1][1]}", report["version"])
        for name in ("seed", "batch size", "epoch", "samples seen"):
            assert report[name].startswith(f"OptionError: the ranks differ in {name}")


def test_a_network_learns_the_masks(dataset):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = torch.nn.Conv3d(1, 3, 1)
    optimiser = torch.optim.Adam(network.parameters(), 0.3)
    batches = loader(dataset.patches(8, augment=True, length=64), 8)
    for _ in range(6):
        for batch in batches:
            loss = torch.nn.functional.cross_entropy(network(batch["image"]), batch["target"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    assert (network(batch["image"]).argmax(1) == batch["target"]).float().mean() > 0.99


@pytest.mark.parametrize("way", ["default", "fork"])
def test_a_view_that_torch_holds_is_never_overwritten(patches, way):
    held = [{key: tensor.detach()[1:] for key, tensor in batch.items()} for batch in loader(patches, 2, **WAYS[way])]
    copies = [{key: array[1:].copy() for key, array in batch.items()} for batch in patches.batches(2, epoch=0)]
    assert_same(held, copies)


def monai_transform():
    keys = ["image", "target"]
    return transforms.Compose(
        [
            transforms.EnsureChannelFirstd("target", channel_dim="no_channel"),
            transforms.RandRotated(keys, range_x=(0.3, 0.6), prob=1.0, mode="nearest"),
            transforms.SqueezeDimd("target"),
            transforms.CastToTyped("target", dtype="int64"),
        ]
    )


def torchio_transform():
    """The manual's own, made to move the image as it does the target."""
    manual = (Path(__file__).parents[2] / "docs/reference/augmentation.md").read_text("utf-8")
    names = {}
    exec(re.search(r"import torch\nimport torchio.*?(?=print)", manual, re.DOTALL)[0], names)
    names["warp"] = names["tio"].RandomAffine(degrees=30, image_interpolation="nearest", default_pad_value=0)
    return names["warped"]


@pytest.mark.parametrize("make", [monai_transform, torchio_transform])
def test_other_libraries_transforms_are_reproducible_and_move_image_and_target_alike(dataset, make):
    def grid(transform):
        return dataset.patches(16, sampler="grid", shuffle=False, length=4, normalize=None, transform=transform)

    patches = grid(make())
    torchs_state = torch.get_rng_state()
    batch, plain = next(patches.batches(4, epoch=0)), next(grid(None).batches(4))
    assert torch.equal(torchs_state, torch.get_rng_state())
    assert (type(batch["image"]), batch["image"].dtype, batch["target"].dtype) == (np.ndarray, np.float32, np.int64)
    np.testing.assert_array_equal(batch["image"][:, 0].round(), batch["target"])
    assert (batch["target"] != plain["target"]).any(axis=(1, 2, 3)).all()
    assert (batch["target"] != next(patches.batches(4, epoch=1))["target"]).any()

    backwards = grid(make())
    for sample in (3, 2, 1, 0):
        np.testing.assert_array_equal(backwards[sample]["image"], batch["image"][sample])
    assert_same(loader(grid(make()), 2, **WAYS["fork"]), patches.batches(2, epoch=0))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"epoch": -1}, "epoch=-1"),
        ({"start": -1}, "start=-1"),
        ({"threads": -1}, "threads=-1"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"threads": 2, "num_workers": 2}, "one or the other"),
        ({"multiprocessing_context": "spawn"}, "needs num_workers"),
        ({"patches": []}, "not a list"),
    ],
)
def test_bad_arguments_are_refused_at_once(patches, arguments, cause):
    with pytest.raises(pw.OptionError, match=cause):
        loader(**{"patches": patches, "batch_size": 4} | arguments)


def test_no_framework_is_loaded_unasked_and_a_missing_one_names_its_extra():
    script = """
import importlib, sys
import patchwell
patchwell.open, patchwell.Patches
print([name for name in ("torch", "keras", "tensorflow", "jax") if name in sys.modules])
for name in ("torch", "keras"):
    sys.modules[name] = None
    try:
        importlib.import_module(f"patchwell.{name}")
    except ImportError as error:
        print(f"pip install 'patchwell[{name}]'" in str(error))
"""
    assert run_python("-c", script).stdout.splitlines() == ["[]", "True", "True"]


def test_a_predictor_evaluates_a_module_and_leaves_its_modes(tmp_path, rng):
    class Supervised(torch.nn.Sequential):
        def forward(self, windows):
            scores = super().forward(windows)
            return [scores, scores[:, :, ::2, ::2]]

    model = Supervised(torch.nn.Conv2d(1, 3, 1), torch.nn.Dropout(), torch.nn.BatchNorm2d(3).eval())
    np.save(tmp_path / "a.npy", rng.standard_normal((20, 24), np.float32))
    item = pw.prepare(tmp_path / "a.npy", tmp_path / "out")[0]
    scores = pw.predict(item, predictor(model, activation="softmax"), size=8)
    assert [part.training for part in model] == [True, True, False]

    whole = torch.from_numpy(pw.predict(item, lambda batch: batch)[None])
    logits = model.eval()(whole)[0][0].detach()
    np.testing.assert_allclose(scores, logits.softmax(0), atol=1e-5)
    rounded = pw.predict(item, predictor(model, activation="sigmoid", autocast=torch.bfloat16), size=8)
    assert 1e-5 < abs(rounded - logits.sigmoid().numpy()).max() < 0.02
    np.testing.assert_allclose(pw.predict(item, predictor(model.double()), size=8), logits, atol=1e-5)
    with pytest.raises(pw.OptionError, match="expected 'softmax'"):
        predictor(model, activation="relu")
