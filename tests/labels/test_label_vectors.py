"""Labels with several classes or numbers, and the further columns of their table."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest

import patchwell as pw
from patchwell.conversion.dry_run import preview
from patchwell.conversion.planning.plan import plan
from patchwell.core.diagnostics import Diagnostics
from patchwell.labels.classes import ChosenClasses
from patchwell.labels.folds import UNASSIGNED, assign_folds, vector_strata
from patchwell.labels.item_labels import read_labels
from patchwell.report.summary import summarise
from patchwell.store.tables.label_vectors import LabelVectors
from patchwell.store.versions import Version
from patchwell.stream.drawing.report_pictures import write_report
from patchwell_flows.display import dry_run_text, info_text
from support.inputs import write_npy, write_text

NAN = np.nan
IDS = ["a", "b", "c"]
PETS = (("cat", "dog"), [[1, 1], [0, 1], [0, 0]])


def read(tmp_path, content, *, name="t.csv", stacked=False, **options):
    """The vectors' names, each item's vector or None, and the notes."""
    path = write_text(tmp_path / name, content) if isinstance(content, str) else write_npy(tmp_path / "t.npy", content)
    options = pw.Options(**{"labels": path, "label_type": "multi", **options})
    diagnostics = Diagnostics()
    labels = read_labels(IDS, options, diagnostics, chosen=ChosenClasses(options.classes or ()), stacked=stacked)
    rows = np.array([labels.values.get(item, -1) for item in IDS], np.int64)
    return labels.vectors.names, labels.vectors.dense(rows), " ".join(diagnostics.warnings)


@pytest.mark.parametrize(
    ("content", "options", "expected", "note"),
    [
        ("id,cat,dog\na,1,1\nb,0,1.0\nc,0,0", {}, PETS, "cat, dog were read as classes"),
        (
            "id;age;Dog;Cat\na;3;1,0;TRUE\nb;4;yes;no\nc;5;0;0",
            {"label_column": ["cat", "dog"]},
            (("Cat", "Dog"), PETS[1]),
            "",
        ),
        ("id,cat,dog\na,1,1\nb,-1,1\nc,-1,-1", {}, PETS, "-1 was read as 0"),
        ("id,cat,dog\na,1,1\nb,,1\nc,,", {}, PETS, "a blank was read as 0"),
        ("id,cat,dog\na,-1,1\nb,0,\nc,NA,", {}, (PETS[0], [[NAN, 1], [0, NAN], [NAN, NAN]]), "cat, dog"),
        ("id,cat,dog\na,1,1\nb,0,1\nc,0,0", {"classes": "dog"}, (("dog",), [[1], [1], [0]]), "cat, dog"),
        ("id,sick\na,1\nb,0", {}, (("sick",), [[1], [0], [NAN]]), "sick"),
        ("id,labels\na,dog|cat\nb,dog\nc,", {}, PETS, "1 item with a blank label"),
        ("id,labels\na,dog; cat;\nb,dog\nc,[]", {}, PETS, ""),
        ('id,labels\na,"dog,cat"\nb,dog\nc,[]', {}, PETS, ""),
        ("id,labels\na,\"['dog', 'cat']\"\nb,['dog']\nc,[]", {}, PETS, ""),
        ("id,labels\na,dog cat\nb,dog\nc,[]", {}, PETS, "split at spaces"),
        ("id,labels\na,dog\nb,dog\na,cat\nc,[]", {}, PETS, ""),
        ('{"a": ["dog", "cat"], "b": "dog", "c": []}', {"name": "t.json"}, PETS, ""),
        ("labels\ndog|cat\ndog\n[]", {"stacked": True}, PETS, ""),
        ("cat,dog\n1,1\n0,1\n0,0", {"stacked": True, "label_column": "cat,dog"}, PETS, ""),
        (
            "id,labels\na,Mass|Pleural X\nb,No Finding\nc,NA",
            {},
            (("Mass", "No Finding", "Pleural X"), [[1, 0, 1], [0, 1, 0], [NAN] * 3]),
            "",
        ),
        (
            "id,labels\na,red fox\nb,owl",
            {"classes": "red fox,owl"},
            (("red fox", "owl"), [[1, 0], [0, 1], [NAN] * 2]),
            "",
        ),
        ("id,target\na,3 0\nb,1.0\nc,3", {}, (tuple("0123"), [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 1]]), ""),
        ("id,target\na,1 0\nb,1\nc,[]", {"classes": "cat,dog"}, PETS, ""),
        (np.array(PETS[1], bool), {"stacked": True, "classes": "cat,dog"}, PETS, ""),
        (
            "id;w;h\na;1,5;-2\nb;0;NA\nc;;",
            {"label_type": "number", "label_column": "h,w"},
            (("h", "w"), [[-2, 1.5], [NAN, 0], [NAN] * 2]),
            "",
        ),
        (
            np.array([[0.5, 2], [0, NAN], [1, 1]]),
            {"label_type": "number", "stacked": True},
            (("0", "1"), [[0.5, 2], [0, NAN], [1, 1]]),
            "",
        ),
    ],
)
def test_tables_and_arrays(tmp_path, content, options, expected, note):
    names, vectors, notes = read(tmp_path, content, **options)
    assert names == expected[0]
    np.testing.assert_array_equal(vectors, expected[1])
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("id,cat,dog\na,1,1\nb,0,2", {"label_column": "cat,dog"}, "line 3: '2' under 'dog' is neither 0 nor 1"),
        ("id,age,cat,dog\na,30,1,1", {}, "pass `label_column`"),
        ("id,labels\na,2 3\nb,1.2", {}, "line 3: '1.2' is unlike a class"),
        ("id,labels\na,cat\nb,#REF!", {}, "line 3: '#REF!' is unlike a class"),
        ('id,labels\na,"[0, 1, 0]"', {}, "line 2: .* give each 0 or 1 a column"),
        ("id,labels\na,\nb,NA", {}, "label column is blank"),
        ("id,w,h\na,1,2\nb,3,tall", {"label_type": "number", "label_column": "w,h"}, "line 3: 'tall' is not a number"),
        ("id,w,h\na,1,1e60", {"label_type": "number", "label_column": "w,h"}, "too large for float32"),
        ("id,w,h\na,0.5,2", {"label_type": None, "label_column": "w,h"}, "line 2: .*label_type=number for several"),
        ("id,label,age\na,x,1", {"columns": "ages"}, "columns='ages' is none of its columns; did you mean 'age'"),
        (np.array([[0, 1], [1, 1], [0.5, 0]]), {"stacked": True}, "row 2: 0.5 is neither 0 nor 1"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, content, options, cause):
    with pytest.raises(pw.SourceError, match=rf"t\.(csv|npy).*{cause}"):
        read(tmp_path, content, **options)


def folds_of(values, *, are_classes):
    rows, positions = np.nonzero(values)
    count = len(values)
    names = list(map(str, range(values.shape[1])))
    vectors = LabelVectors.of_entries(
        names,
        np.ones(count, bool),
        are_classes=are_classes,
        rows=rows,
        positions=positions,
        values=values[rows, positions],
    )
    unassigned = np.full(count, UNASSIGNED, np.int16)
    ids = list(map(str, range(count)))
    return assign_folds(ids, np.arange(count, dtype=np.uint64), vector_strata(vectors), unassigned, range(5), 0)


def test_every_fold_has_its_share_of_every_class(rng):
    has = rng.random((600, 12)) < np.geomspace(0.01, 0.6, 12)
    folds = folds_of(has.astype(np.float32), are_classes=True)
    counts = np.array([has[folds == fold].sum(axis=0) for fold in range(5)])
    assert (np.ptp(counts, axis=0) <= np.maximum(1, 0.02 * has.sum(axis=0) + 2)).all()
    assert np.ptp(counts[:, 0]) <= 1
    assert np.ptp(np.bincount(folds)) <= 3


def test_every_fold_has_the_range_of_every_target(rng):
    values = rng.random((500, 3)).astype(np.float32)
    folds = folds_of(values, are_classes=False)
    means = np.array([values[folds == fold].mean(axis=0) for fold in range(5)])
    # Dealt by chance, a fold's mean would have a deviation of 0.026.
    assert abs(means - values.mean(axis=0)).max() < 0.02


TABLE = """id,cat,dog,owl,Age,site
i0,1,1,0,30,007
i1,0,1,0,41.5,Oslo
i2,0,1,0,,Oslo
i3,0,0,0,52,
i4,0,1,,63,Rome
"""
LABELS = np.array([[1, 1, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 1, NAN], [NAN] * 3], np.float32)


def write_items(folder, count):
    for number in range(count):
        write_npy(folder / f"i{number}.npy", np.full((8, 8), number, np.uint8))
    return folder


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    table = write_text(folder / "t.csv", TABLE)
    pw.prepare(
        write_items(folder / "raw", 6), folder / "out", labels=table, label_type="multi", columns=["age", "site"]
    )
    return folder


def test_items_samples_and_bags_have_the_vector_and_the_columns(pets):
    dataset = pw.open(pets / "out")
    assert dataset.label_classes == ["cat", "dog", "owl"]
    assert dataset[5].label is None
    assert dataset[0].label.dtype == np.float32
    assert dataset[0].columns == {"age": 30, "site": "007"}
    np.testing.assert_equal(dataset[5].columns, {"age": NAN, "site": ""})
    np.testing.assert_array_equal([item.label for item in dataset][:5], LABELS[:5])
    np.testing.assert_array_equal(dataset.bags(4)[4].label, LABELS[4])

    images = dataset.images(keys=["age", "site"], shuffle=False)
    batch = next(images.batches(6))
    np.testing.assert_array_equal(batch["label"], LABELS, strict=True)
    np.testing.assert_array_equal(batch["age"], np.float32([30, 41.5, NAN, 52, 63, NAN]), strict=True)
    assert batch["site"].tolist() == ["007", "Oslo", "Oslo", "", "Rome", ""]
    assert type(images[1]["site"]) is str
    with pytest.raises(pw.OptionError, match=r"keys='sex': expected .*'age' or 'site'"):
        dataset.patches(4, keys=["sex"])


def test_balancing_draws_each_class_and_the_items_that_have_none(pets):
    dataset = pw.open(pets / "out")
    for weights, shares in [(None, [5, 1, 1, 4, 1, 0]), ({"none": 0, "cat": 0}, [3, 3, 3, 0, 3, 0])]:
        items = next(dataset.images(sampler="balanced", weights=weights).batches(3000))["item"]
        np.testing.assert_allclose(np.bincount(items, minlength=6) / 3000, np.divide(shares, 12), atol=0.03)


def test_mixup_mixes_the_vectors_as_it_does_the_images(pets):
    augment = pw.Augment(mixup=1.0, p={"mixup": 0.5})
    images = pw.open(pets / "out").select(["i0", "i4"]).images(augment=augment, normalize=None, shuffle=False)
    batches = [next(images.batches(2, epoch=epoch)) for epoch in range(20)]
    of_other = np.array([batch["image"][0].mean() / 4 for batch in batches])
    expected = np.column_stack([1 - of_other, np.ones(20), np.where(of_other > 0, NAN, 0)])
    np.testing.assert_allclose([batch["label"][0] for batch in batches], expected, atol=1e-6)
    assert 0 < np.count_nonzero(of_other) < 20


def test_a_mix_joins_vectors_by_name_and_views_share_columns(pets, tmp_path):
    table = write_text(tmp_path / "t.csv", "id,ant,dog\ni0,1,0")
    other = pw.prepare(write_items(tmp_path / "raw", 1), tmp_path / "out", labels=table, label_type="multi")
    first = pw.open(pets / "out").select(["i0"])
    batch = next(pw.mix([first.images(shuffle=False), other.images(shuffle=False)]).batches(2))
    np.testing.assert_array_equal(batch["label"], [[1, 1, 0, NAN], [NAN, 0, NAN, 1]])
    sample = first.images(views=2, augment=True, keys=["age"])[0]
    assert (sample["age"].tolist(), sample["label"].tolist()) == (30, [1, 1, 0])


def info_of(output):
    return info_text(json.loads(json.dumps(asdict(summarise(Version(output))), allow_nan=False)))


def test_info_the_dry_run_and_the_report_show_them(pets, tmp_path):
    info = info_of(pets / "out")
    assert "cat: 1, dog: 4, owl: 0 (several an item)" in info
    dry_run = dry_run_text(asdict(preview(plan(pets / "raw", pets / "out", pw.Options()), 9)))
    assert "5: cat, dog, owl (several an item)" in dry_run
    write_report(pets / "out", tmp_path / "r.html")
    for text in (info, dry_run, (tmp_path / "r.html").read_text("utf-8")):
        assert "age, site" in text
        assert "dog, owl?" in text


def format_of(output):
    return json.loads((output / "zarr.json").read_text("utf-8"))["attributes"]["patchwell"]["format"]


def test_a_rerun_keeps_what_it_can_not_read_again(pets, tmp_path):
    output = shutil.copytree(pets / "out", tmp_path / "out")
    before = pw.open(output)
    assert pw.prepare(pets / "raw", output).version == before.version

    table = write_text(tmp_path / "t.csv", "id,ant,owl,dog,cat,age,site\ni0,1,1,0,0,1,Bern")
    after = pw.prepare(write_items(tmp_path / "raw", 1), output, labels=table)
    assert after.label_classes == ["cat", "dog", "owl", "ant"]
    np.testing.assert_array_equal([after[0].label, after[1].label], [[0, 0, 1, 1], [0, 1, 0, NAN]])
    assert [after[0].columns, after[1].columns] == [{"age": 1, "site": "Bern"}, {"age": 41.5, "site": "Oslo"}]
    assert [item.fold for item in after] == [item.fold for item in before]

    fewer = pw.prepare(tmp_path / "raw", output, label_column="dog,cat", columns=None)
    assert (fewer.label_classes, fewer[1].label.tolist(), fewer[1].columns) == (["dog", "cat"], [1, 0], {})


def test_vectors_raise_the_format_for_good_and_columns_do_not(tmp_path):
    raw = write_items(tmp_path / "raw", 2)
    output = tmp_path / "out"
    table = write_text(tmp_path / "t.csv", "id,w,h\ni0,1,2\ni1,3,4.5")
    dataset = pw.prepare(raw, output, labels=table, columns="w,h")
    assert (format_of(output), dataset[1].label, dataset[1].columns) == (1, None, {"w": 3, "h": 4.5})
    dataset = pw.prepare(raw, output, label_column="h,w", label_type="number")
    assert (format_of(output), dataset[1].label.tolist(), dataset.label_classes) == (2, [4.5, 3], [])
    assert "h=4.5, w=3" in info_of(output)
    assert pw.prepare(raw, output, label_column="h")[1].label == 4.5
    assert format_of(output) == 2
    (output / "zarr.json").unlink()
    pw.verify(output)
    assert format_of(output) == 2
    with pytest.raises(pw.OptionError, match="give `labels` too"):
        pw.prepare(raw, output, labels=None)


def test_sources_are_joined_by_name(tmp_path):
    tables = {"x": "id,cat,dog,age\ni0,1,0,30", "y": "id,owl,cat,age\ni0,1,0,old", "z": "id,labels,age\ni0,dog,"}
    sources = [
        {"source": write_items(tmp_path / name, 1), "labels": write_text(tmp_path / f"{name}.csv", table)}
        for name, table in tables.items()
    ]
    dataset = pw.prepare(sources, tmp_path / "out", label_type="multi", columns="age")
    for name in tables:
        assert dataset.label_classes == ["cat", "dog", "owl"]
        np.testing.assert_array_equal([item.label for item in dataset], [[1, 0, NAN], [0, NAN, 1], [0, 1, 0]])
        assert [item.columns["age"] for item in dataset] == ["30", "old", ""]
        # A source whose table is lost stays as it was stored.
        (tmp_path / f"{name}.csv").unlink()
        if name != "z":
            dataset = pw.prepare(sources, tmp_path / "out", on_error="skip")
