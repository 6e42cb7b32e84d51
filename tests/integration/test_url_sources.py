"""Inputs at URLs give what the same files give on a disk."""

import itertools
import json
import pickle
import re
import threading
import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import h5py
import imodmodel
import numpy as np
import openpyxl
import pandas as pd
import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError

import patchwell as pw
from patchwell.config.options import Options
from patchwell.config.recipes import read_recipe
from patchwell.conversion.planning.plan import plan
from patchwell.core.space.geometry import Box
from patchwell.errors import UnsettledError
from patchwell.formats.tiff import pages
from patchwell.fs.paths import located
from patchwell.fs.url import remembering
from support.formats import FORMATS
from support.inputs import noise, upload, write_mrc, write_npy, write_ome_zarr, write_picture, write_text
from support.sources import allocating_less_than, listed, only, opened, random_boxes, whole

SECRET = "hunter2"


def contents(dataset):
    def of(item):
        mask = item.read_mask().tolist() if dataset._version.has("mask") else None
        points = item.points and (item.points.coords.tolist(), item.points.classes.tolist())
        return item.id, item.read().tolist(), item.spacing, item.label, mask, points

    return dataset.classes, list(map(of, dataset))


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


class Traffic(list):
    """Each request to S3 as (method, key, bytes received). `fault` may raise in a request's place."""

    fault = staticmethod(lambda method, request: None)

    @property
    def received(self):
        return sum(size for *_, size in self)


@pytest.fixture
def traffic(monkeypatch):
    seen, call = Traffic(), s3fs.S3FileSystem._call_s3

    async def counting(self, method, *more, **request):
        seen.fault(method, request)
        answer = await call(self, method, *more, **request)
        seen.append((method, request.get("Key"), answer["ContentLength"] if method == "get_object" else 0))
        return answer

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counting)
    return seen


def write_format(name, folder, rng, shape):
    save, dtype, axes = FORMATS[name]
    array = rng.integers(-10_000, 10_000, shape)
    save(folder / name, array > 0 if dtype == "bool" else array.astype(dtype))
    return axes


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_as_it_does_locally(name, raw, bucket, rng):
    axes = write_format(name, raw, rng, (5, 50, 70))
    local = only(raw, axes=axes)
    with remembering():
        remote = pickle.loads(pickle.dumps(only(located(upload(raw, f"{bucket}/raw")), axes=axes)))
    for field in ("id", "geometry", "dtype", "source_chunk", "size", "warnings", "traits"):
        assert getattr(remote, field) == getattr(local, field)
    for box in (local.geometry.whole, *random_boxes(rng, (5, 50, 70), 1)):
        np.testing.assert_array_equal(remote.read(box), local.read(box))
    assert not remote.has_changed()


@pytest.mark.parametrize(
    "name",
    ["plain.mrc", "plain.tif", "strips.tif", "stored.npz", "plain.h5", "plain.nii", "frames.dcm", "sharded.zarr"],
)
def test_a_header_and_a_small_box_fetch_little(name, raw, bucket, rng, traffic):
    axes = write_format(name, raw, rng, (8, 128, 1024) if name.endswith("zarr") else (8, 512, 512))
    url, box = located(f"{upload(raw, bucket)}/{name}"), Box((3, 40, 40), (1, 8, 8))
    with remembering():
        source = only(url, axes=axes)
    assert traffic.received < 300_000
    expected = only(raw, axes=axes).read(box)
    with allocating_less_than(4_000_000):
        np.testing.assert_array_equal(source.read(box), expected)
    assert traffic.received < source.size / 4


def test_one_listing_serves_a_folder_and_no_later_run(raw, bucket, tmp_path, rng, traffic):
    for number in range(30):
        write_mrc(raw / f"t{number}.mrc", noise(rng, (4, 8, 8)))
    url, out = upload(raw, f"{bucket}/raw"), tmp_path / "out.zarr"
    fsspec.filesystem("s3").pipe_file(f"{url}/", b"")  # As a console makes a folder.
    traffic.clear()
    source = plan(url, out, Options()).items.source("image", 0)
    assert sum(method == "get_object" for method, *_ in traffic) == 30
    assert len(traffic) < 30 + 10

    # Through another client, whose changes this one's cache doesn't learn of.
    fsspec.filesystem("s3").ls(url)
    other = s3fs.S3FileSystem(skip_instance_cache=True)
    other.pipe_file(f"{url}/t0.mrc", (raw / "t0.mrc").read_bytes())
    assert not source.has_changed()
    for name in ("t0", "new"):
        other.pipe_file(f"{url}/{name}.mrc", (raw / "t1.mrc").read_bytes())
    assert source.has_changed()
    again = plan(url, out, Options())
    assert again.items.ids[:2] == ["new", "t0"]
    assert again.items.source("image", 1).fingerprint != source.fingerprint


@pytest.mark.parametrize(
    "glob", ["*.mrc", "day?/*.mrc", "**/b.mrc", "day[12]", "**", "day1/b.mrc", "*/z.zarr", "d*/**"]
)
def test_globs_find_the_same_files(glob, raw, bucket, rng):
    for name in ("a", "b", "day1/b", "day1/.hidden", "day2/deep/b", "day22/c"):
        write_mrc(raw / f"{name}.mrc", noise(rng, (2, 4, 4)))
    write_ome_zarr(raw / "day2/z.zarr", noise(rng, (2, 4, 4)))
    with remembering():
        remote = listed(located(f"{upload(raw, bucket)}/{glob}")).files
    assert [file.relative for file in remote] == [file.relative for file in listed(raw / glob).files]


def test_labels_of_every_kind(raw, bucket, tmp_path, rng):
    for name in "ab":
        write_mrc(raw / f"images/{name}.mrc", noise(rng, (6, 8, 8)))
        write_mrc(raw / f"clean/{name}.mrc", noise(rng, (6, 8, 8)))
        with h5py.File(raw / f"{name}.h5", "w") as file:
            file["raw"], file["label"] = noise(rng, (6, 8, 8)), rng.integers(0, 3, (6, 8, 8))
    write_text(raw / "picks/cell/a.csv", "x,y,z\n1,2,3\n")
    (raw / "picks/wall").mkdir()
    points = pd.DataFrame({"object_id": 0, "contour_id": 0, "x": [1.5], "y": 2.5, "z": 4.0})
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # imodmodel's use of pydantic.
        imodmodel.write(points, raw / "picks/wall/b.mod")
    write_text(raw / "names.txt", "background\ncell\nwall\n")
    book = openpyxl.Workbook()
    for row in (["id", "label"], ["a", "sick"], ["b", "well"]):
        book.active.append(row)
    book.save(raw / "labels.xlsx")
    paths = {"masks": "*.h5#label", "paired": "clean", "points": "picks", "labels": "labels.xlsx"}
    paths |= {"classes": "names.txt", "source": "images"}

    made = []
    for top, out in ((raw, tmp_path / "local"), (upload(raw, bucket), tmp_path / "remote")):
        entries = {name: f"{top}/{path}" for name, path in paths.items()} | {"output": str(out), "axes": "zyx"}
        write_text(tmp_path / "recipe.yaml", json.dumps(entries))
        recipe = read_recipe(tmp_path / "recipe.yaml")
        made.append(pw.prepare(recipe.source, recipe.output, **recipe.options.model_dump(exclude_unset=True)))
    assert contents(made[0]) == contents(made[1])
    assert len(made[1]["a"].points) == len(made[1]["b"].points) == 1
    assert pw.prepare(f"{bucket}/images", tmp_path / "remote").version == made[1].version


@pytest.mark.parametrize("source", ["", "/train/static/ExperimentRuns"])
def test_a_known_layout(source, raw, bucket, tmp_path, rng):
    picks = {"pickable_object_name": "ribosome", "points": [{"location": {"x": 20, "y": 30, "z": 10}}]}
    for run in ("TS_1", "TS_2"):
        write_ome_zarr(raw / f"train/static/ExperimentRuns/{run}/VoxelSpacing10.000/denoised.zarr", noise(rng))
        write_text(raw / f"train/overlay/ExperimentRuns/{run}/Picks/ribosome.json", json.dumps(picks))
    remote = pw.prepare(upload(raw, f"{bucket}/czii") + source, tmp_path / "remote")
    assert remote.classes[1:] == ["ribosome"]
    assert contents(remote) == contents(pw.prepare(raw, tmp_path / "local"))


def test_from_one_url_to_another(raw, bucket, tmp_path, rng):
    for name in "abc":
        write_picture(raw / f"{name}.png", rng.integers(0, 255, (200, 90, 3), np.uint8))
    write_npy(raw / "labels.npy", np.array([0, 1, 0]))
    url = upload(raw, f"{bucket}/raw")
    remote = pw.prepare(url, f"{url}/out.zarr", labels=f"{url}/labels.npy", compression="source")
    assert contents(remote) == contents(pw.prepare(raw, tmp_path / "local", labels=raw / "labels.npy"))
    assert pw.prepare(url, f"{url}/out.zarr").version == remote.version
    with pytest.raises(UnsettledError):
        pw.prepare(url, tmp_path / "young", settle="1h")


@pytest.mark.parametrize("below", ["/nothing", "/*.mrc", "-absent/raw"])
def test_an_absent_source_is_named(below, bucket, tmp_path):
    with pytest.raises(pw.SourceError, match=re.escape(f"{bucket}{below}: there is no such")) as caught:
        pw.prepare(bucket + below, tmp_path / "out")
    assert not caught.value.passing


@pytest.mark.parametrize("name", ["strips.tif", "stored.npz", "chunked.hdf5", "v3.zarr", "frames.dcm", "png-slices"])
def test_an_outage_at_any_request_is_passing_and_no_damage(name, raw, bucket, rng, traffic):
    axes = write_format(name, raw, rng, (5, 24, 90))
    url, left = located(upload(raw, bucket)), 0

    def fault(method, request):
        nonlocal left
        if (left := left - 1) == 0:
            raise EndpointConnectionError(endpoint_url=f"https://host/?token={SECRET}")

    def attempt():
        pages._decoder.cache_clear()  # So that every attempt makes the same requests.
        try:
            with remembering():
                result = opened(url, axes=axes)
            return result.diagnostics.errors or [whole(one) for one in result.sources.values()]
        except pw.SourceError as error:
            assert SECRET not in "".join(traceback.format_exception(error))  # noqa: PT017
            return [error]

    traffic.clear()
    assert attempt()[0].shape == (1, 5, 24, 90)
    traffic.fault = fault
    for number in range(1, len(traffic) + 1):
        left = number
        (failure,) = attempt()
        assert failure.passing
        assert "damaged" not in str(failure)


class Handler(SimpleHTTPRequestHandler):
    def do_HEAD(self):
        if status := self.server.fault(self.path):
            return self.send_error(status)
        return super().do_HEAD()

    def do_GET(self):
        if status := self.server.fault(self.path):
            return self.send_error(status)
        if not (self.server.ranges and (wanted := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))):
            return super().do_GET()
        start, end = map(int, wanted.groups())
        data = (self.server.folder / self.path[1:]).read_bytes()[start : end + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def web_server(folder, ranges, fault=lambda path: None):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.folder, server.ranges, server.fault = folder, ranges, fault
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_http_serves_single_files(raw, tmp_path, rng):
    file = write_mrc(raw / "day/a.mrc", noise(rng))
    with web_server(raw, ranges=True) as url:
        assert contents(pw.prepare(f"{url}/day/a.mrc", tmp_path / "web")) == contents(pw.prepare(file, tmp_path / "o"))
        for source, cause in (("day", "only single files"), ("day/*.mrc", "only single files"), ("b.mrc", "no such")):
            with pytest.raises(pw.SourceError, match=cause):
                pw.prepare(f"{url}/{source}", tmp_path / "none")
    with web_server(raw, ranges=False) as url, pytest.raises(pw.SourceError, match="doesn't serve ranges"):
        pw.prepare(f"{url}/day/a.mrc", tmp_path / "none")


def test_a_file_on_a_web_server_stays_in_place(raw, tmp_path, rng):
    values = noise(rng)
    write_mrc(raw / "a.mrc", values)
    with web_server(raw, ranges=True) as url:
        dataset = pw.prepare(f"{url}/a.mrc", tmp_path / "out", copy=False)
        np.testing.assert_array_equal(dataset[0].read()[0], values)
        assert not pw.verify(tmp_path / "out").faults
        write_mrc(raw / "a.mrc", values + 1)
        with pytest.raises(pw.DatasetError, match="has changed"):
            pw.open(tmp_path / "out")[0].read()
        (raw / "a.mrc").unlink()
        with pytest.raises(pw.DatasetError, match="is gone"):
            pw.open(tmp_path / "out")[0].read()


def test_a_dataset_streams_over_http_through_passing_faults(tmp_path, rng):
    expected = pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), tmp_path / "out.zarr")[0].read()
    answers = {}

    def fault(path):
        """Each file is served only at every third request."""
        return next(answers.setdefault(path, itertools.cycle([503, 429, None])))

    with web_server(tmp_path, ranges=True, fault=fault) as url:
        np.testing.assert_array_equal(pw.open(f"{url}/out.zarr", cache_size=0)[0].read(), expected)
    with web_server(tmp_path, ranges=True) as url, pytest.raises(pw.DatasetError, match="no such dataset"):
        pw.open(f"{url}/absent.zarr")
    for status in (403, 503):
        server = web_server(tmp_path, ranges=True, fault=lambda path, status=status: "/0/c." in path and status)
        with server as url, pytest.raises(pw.DatasetError, match=f"can't be read .*HTTP {status}"):
            pw.open(f"{url}/out.zarr", cache_size=0)[0].read()
