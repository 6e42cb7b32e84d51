"""What a report finds, and how its page says it."""

import html
import re

import numpy as np
import pytest

import patchwell as pw
from patchwell.report.facts import notebook_summary
from patchwell.report.figures.charts import distribution_of
from patchwell.store.percentiles import quantiles_of
from patchwell.store.versions import Version
from patchwell.stream.drawing.report_pictures import write_report
from patchwell_flows.cli.simulation import simulate_tomograms
from support.datasets import shard_files
from support.inputs import noise, write_mrc, write_npy, write_picture
from support.troubled import HOSTILE, prepare_troubled


def findings_of(dataset, folder):
    """Each finding's cases, by its title."""
    _, findings = write_report(str(dataset._version.root), folder / "report.html")
    return {finding.title: finding.cases for finding in findings}


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    return prepare_troubled(tmp_path_factory.mktemp("troubled"))


def test_each_mistake_is_found_and_nothing_else(troubled, tmp_path):
    found = findings_of(troubled, tmp_path)
    assert {title: [case.partition(": ")[0] for case in cases] for title, cases in found.items()} == {
        "1 set of identical items on both sides of a split": ["sound_3 (fold 0), copy (fold 1)"],
        "2 items on another scale than the rest": ["shifted", "scaled"],
        "1 item with another voxel size than the rest": ["binned"],
        "1 item with points outside": ["strayed"],
        "1 item with all points in one corner": ["cornered"],
        "1 item with NaN or infinite values": ["holed"],
        "1 item with one constant value": [HOSTILE],
        "1 class of points missing from a fold": [f"rare {HOSTILE}"],
        "1 item without a pick list": ["unpicked"],
        "1 input skipped": [f"bad {HOSTILE}.mrc"],
    }
    cases = "\n".join(case for cases in found.values() for case in cases)
    for fact in ("1 of 26 lie outside", "holed: 5 values", "20 angstrom, where 10.0", "only in fold 0"):
        assert fact in cases


def test_names_stay_text_in_the_page_and_in_notebooks(troubled, tmp_path):
    findings_of(troubled, tmp_path)
    version = Version(troubled._version.root)
    pages = [
        (tmp_path / "report.html").read_text("utf-8"),
        troubled[HOSTILE].show()._repr_html_(),
        troubled._repr_html_(),
        notebook_summary(version, np.arange(version.size), HOSTILE, {}),
    ]
    for page in pages:
        assert HOSTILE not in page
        assert HOSTILE in html.unescape(page)


def test_a_notebook_gives_size_and_skipped_files_only_for_the_whole(troubled):
    version = Version(troubled._version.root)
    whole = notebook_summary(version, np.arange(version.size), "All", {})
    part = notebook_summary(version, np.arange(2), "Two", {"ids": "a\x1bb"})
    assert r">a\x1bb<" in part
    for name in (">size<", ">skipped<"):
        assert name in whole
        assert name not in part


def test_sound_data_has_no_findings(tmp_path):
    picks = simulate_tomograms(tmp_path / "raw", 5, (32, 64, 64))
    assert findings_of(pw.prepare(tmp_path / "raw", tmp_path / "out", points=picks), tmp_path) == {}
    assert "Nothing stands out" in (tmp_path / "report.html").read_text("utf-8")


def test_half_the_items_on_another_scale_are_found(tmp_path, rng):
    stack = noise(rng, (8, 16, 16)) * np.repeat([1, 255], 4)[:, None, None]
    dataset = pw.prepare(write_npy(tmp_path / "stack.npy", stack), tmp_path / "out", axes="nyx")
    assert list(findings_of(dataset, tmp_path)) == ["4 items on another scale than the rest"]


def test_equal_statistics_alone_are_no_twins(tmp_path, rng, monkeypatch):
    image = rng.integers(256, size=(8, 8))
    stack = [image, image[::-1], image.T, image[:, ::-1], image.T]
    dataset = pw.prepare(write_npy(tmp_path / "s.npy", stack), tmp_path / "out", axes="nyx")
    ((title, (case,)),) = findings_of(dataset, tmp_path).items()
    assert (title[:5], sorted(re.findall(r"s/0+(\d)", case))) == ("1 set", ["2", "4"])
    monkeypatch.setattr("patchwell.report.duplicates._MOST_ITEMS", 2)
    assert "3 items with the same statistics as one in another fold" in findings_of(dataset, tmp_path)


@pytest.mark.parametrize("kind", ["masks", "paired", "classes", "numbers"])
def test_photos_with_each_kind_of_label(tmp_path, rng, kind):
    for number in range(6):
        write_picture(tmp_path / f"raw/p{number}.jpg", rng.integers(256, size=(30 + number, 40, 3), dtype=np.uint8))
        write_picture(tmp_path / f"other/p{number}.png", np.tri(30 + number, 40, dtype=np.uint8) * (1 + (number == 0)))
    labels = {"classes": "aabbbb", "numbers": rng.normal(size=6)}.get(kind)
    options = (
        {kind: tmp_path / "other"} if labels is None else {"labels": write_npy(tmp_path / "labels.npy", list(labels))}
    )
    found = findings_of(
        pw.prepare(tmp_path / "raw", tmp_path / "out", folds=2, compression="source", **options), tmp_path
    )
    assert list(found) == ["1 class of mask voxels missing from a fold"] * (kind == "masks")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<img") >= 12
    assert {"masks": "Mask voxels", "paired": "paired image below", "classes": "label b", "numbers": ">Labels<"}[
        kind
    ] in page


def test_the_size_does_not_follow_the_items(tmp_path, rng):
    sizes = []
    for count in (100, 3000):
        stack = noise(rng, (count, 8, 8))
        stack[::4] = 0
        labels = write_npy(tmp_path / "labels.npy", np.arange(count) % (count // 2))
        dataset = pw.prepare(write_npy(tmp_path / "s.npy", stack), tmp_path / str(count), axes="nyx", labels=labels)
        assert len(findings_of(dataset, tmp_path)[f"{count // 4} items with one constant value"]) == 8
        sizes.append((tmp_path / "report.html").stat().st_size)
    assert sizes[1] < 1.15 * sizes[0]


@pytest.mark.parametrize("whole", [False, True])
def test_a_histogram_is_numpys(tmp_path, rng, whole):
    values = rng.gamma(2, 40, (20, 60, 60)).astype(np.int16 if whole else np.float32)
    pw.prepare(write_mrc(tmp_path / "a.mrc", values), tmp_path / "out")
    (quantiles,) = quantiles_of(Version(tmp_path / "out").images)
    chart = distribution_of(quantiles, "", are_whole=whole)
    heights = 1 - np.array(re.findall(r"V([\d.]+)h", chart.outline), float) / 80
    low, high = (float(tick.label) for tick in chart.ticks)
    assert (low, high) == pytest.approx(np.percentile(values, [0.1, 99.9]), abs=6 if whole else 1)
    counts, _ = np.histogram(values, len(heights), (low - whole / 2, high + whole / 2))
    np.testing.assert_allclose(heights, counts / counts.max(), atol=0.04)


def test_a_damaged_shard_is_the_first_finding(tmp_path):
    simulate_tomograms(tmp_path / "raw", 2, (32, 64, 64))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out")
    (shard := shard_files(dataset[0])[0]).unlink()
    assert findings_of(dataset, tmp_path)["1 file that can't be read"][0].startswith(f"{shard}: it is missing")


@pytest.mark.parametrize(("file", "cause"), [("raw/a.mrc", "ends in .html"), ("out/a.html", "inside the dataset")])
def test_it_writes_over_no_data(tmp_path, rng, file, cause):
    pw.prepare(write_mrc(tmp_path / "raw/a.mrc", noise(rng)), tmp_path / "out")
    with pytest.raises(pw.OptionError, match=cause):
        write_report(tmp_path / "out", tmp_path / file)
