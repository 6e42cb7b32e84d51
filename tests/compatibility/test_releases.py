"""Every release's datasets open whole, and its programs, seeds and preprocessing files give what they gave.

`cases.py` lists the cases, and `record.py` recorded their results. A failure here is a fault of the code under test,
and never a reason to record again.
"""

import copy
import functools
import json
import logging
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import patchwell as pw
from compatibility import cases, observing
from compatibility.releases import RELEASES, SOURCE_FOLDER, at_recorded_path, recorded_cases
from compatibility.results import assert_as_recorded
from patchwell.conversion.statistics.sharded import ShardedVoxels
from patchwell.conversion.statistics.whole import WholeVoxels
from patchwell.labels.matching import alignment
from patchwell_flows.cli import main


@pytest.fixture(scope="module")
def unpack(tmp_path_factory):
    """Gives the folder of a release's files, which the tests share and must not change."""
    return functools.cache(lambda release: release.unpack(tmp_path_factory.mktemp("release")))


@pytest.fixture
def files(unpack, release):
    return unpack(release)


@pytest.fixture
def unturned_2d_masks(monkeypatch):
    """The first release left a mirrored 2D mask as it was. That correction has a test of its own below."""
    to_partner = alignment.to_partner

    def of_volumes_only(image, partner, **options):
        return to_partner(image, partner, **options) if image.native.ndim == 3 else None

    monkeypatch.setattr(alignment, "to_partner", of_volumes_only)


def exit_code_of(*arguments):
    """Run the `patchwell` command in this process, and drop the log handler that it adds."""
    with (
        mock.patch("sys.argv", ["patchwell", *arguments]),
        mock.patch.object(logging.getLogger("patchwell"), "handlers", []),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code


def test_every_case_is_recorded():
    tables = {"datasets": cases.DATASETS, "streams": cases.STREAMS, "scans": cases.SCANNING, "queries": cases.QUERIES}
    for kind, table in tables.items():
        assert {name for release in RELEASES for name in release.results[kind]} == set(table)


@pytest.mark.parametrize(("release", "name"), recorded_cases("datasets"))
def test_a_stored_dataset_opens_whole(release, name, files):
    recorded = release.results["datasets"][name]
    path = files / "datasets" / name
    assert exit_code_of("verify", str(path)) == 0
    versions = [(pw.open(path), recorded)]
    if earlier := recorded.get("earlier"):
        versions.append((pw.open(path, earlier["storage"]["version"], io="read"), earlier))
    for dataset, expected in versions:
        assert_as_recorded(observing.observe_storage(dataset), expected["storage"])
        assert_as_recorded(observing.observe_contents(dataset, cases.DATASETS[name].options), expected["contents"])


needs_recorded_path = pytest.mark.skipif(
    os.name != "posix" or SOURCE_FOLDER.resolve() != SOURCE_FOLDER,
    reason="item keys cover the sources' real path, which this system can't give them",
)


@needs_recorded_path
def test_a_rerun_turns_a_mirrored_2d_mask_and_converts_no_image(unpack, tmp_path, caplog):
    files = unpack(RELEASES[0])
    output = shutil.copytree(files / "datasets" / "slices", tmp_path / "dataset")
    mirrored, sound = (item.read_mask() for item in pw.open(output))
    image_parts = [item.zarr_path for item in pw.open(output)]
    with at_recorded_path(files / "sources" / "slices") as sources:
        dataset = pw.prepare(sources / "raw", output)
    assert [item.read_mask().tolist() for item in dataset] == [mirrored[:, ::-1].tolist(), sound.tolist()]
    assert [item.zarr_path for item in dataset] == image_parts
    (note,) = (message for message in caplog.messages if "since an earlier release" in message)
    assert note.startswith(f"{dataset[0].id}: ")


@needs_recorded_path
@pytest.mark.usefixtures("unturned_2d_masks")
@pytest.mark.parametrize(("release", "name"), recorded_cases("datasets"))
def test_preparing_over_a_stored_dataset_converts_nothing(release, name, files, tmp_path):
    case = cases.DATASETS[name]
    output = shutil.copytree(files / "datasets" / name, tmp_path / "dataset")
    parts = set((output / "parts").iterdir())
    with at_recorded_path(files / "sources" / case.sources) as sources:
        with_inherited_options = pw.prepare(sources / "raw", output)
        with_given_options = case.run(sources, output, case.options)
    # Pruning may remove the parts of a version that has long been replaced.
    assert set((output / "parts").iterdir()) <= parts
    recorded = release.results["datasets"][name]["storage"]
    for dataset in (with_inherited_options, with_given_options):
        assert observing.observe_storage(dataset)["parts"] == recorded["parts"]
        # A version holds why files were skipped, and those messages may be reworded.
        if not recorded["skipped"]:
            assert dataset.version == recorded["version"]


@pytest.mark.usefixtures("unturned_2d_masks")
@pytest.mark.parametrize(("release", "name"), recorded_cases("datasets"))
def test_preparing_afresh_stores_the_same(release, name, files, tmp_path, monkeypatch):
    # The first release lost an exact 0 when it scaled. Keeping it moves an item's other values by under a step, so
    # that correction is tested with downcasting, and all else is compared here as strictly as ever.
    for voxels in (WholeVoxels, ShardedVoxels):
        monkeypatch.setattr(voxels, "have_zero", lambda measured: np.zeros_like(measured.are_whole()))
    case = cases.DATASETS[name]
    dataset = case.prepare(files / "sources" / case.sources, tmp_path / "dataset")
    recorded = copy.deepcopy(release.results["datasets"][name]["contents"])
    for item in recorded["items"]:
        if case.may_gain_affine and item["affine"] is None:
            del item["affine"]
    assert_as_recorded(observing.observe_contents(dataset, case.options), recorded)


# Dask loads its scheduler, so that query is among the integration tests.
@pytest.mark.parametrize(("release", "name"), recorded_cases("queries", without=["dask"]))
def test_a_query_gives_what_it_gave(release, name, files):
    dataset, query = cases.QUERIES[name]
    assert_as_recorded(query(pw.open(files / "datasets" / dataset)), release.results["queries"][name])


@pytest.mark.parametrize(("release", "name"), recorded_cases("streams"))
def test_a_seed_gives_the_samples_that_it_gave(release, name, files):
    assert_as_recorded(cases.STREAMS[name].observe(files / "datasets"), release.results["streams"][name])


@pytest.mark.parametrize(("release", "name"), recorded_cases("scans"))
def test_saved_preprocessing_scans_and_predicts_as_it_did(release, name, files):
    saved = files / "preprocessing" / f"{name}.json"
    assert_as_recorded(cases.SCANNING[name].observe(files, saved), release.results["scans"][name])


@pytest.mark.parametrize(("release", "name"), recorded_cases("scans"))
def test_preprocessing_is_saved_as_it_was(release, name, files, tmp_path):
    cases.SCANNING[name].stream.make(files / "datasets").preprocessing.save(tmp_path / "saved.json")
    recorded = json.loads((files / "preprocessing" / f"{name}.json").read_text())
    assert_as_recorded(json.loads((tmp_path / "saved.json").read_text()), recorded)
