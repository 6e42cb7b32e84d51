"""Whichever label file is damaged, and however, no item is published with labels other than its true ones."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from support.inputs import write_mrc, write_text
from support.systems import IS_WINDOWS, needs_links

SHAPE = (4, 6, 8)
CLASSES = ("ferritin", "ribosome")
# Where the list of an item and a class lies. What the path doesn't say is in a column.
POINT_LAYOUTS = [
    "{item}.csv",
    "{item}_picks.csv",
    "{item}/{name}.csv",
    "{name}/{item}.star",
    "{name}/{item}_coords.txt",
    "{name}/run_data.star",
    "{name}.csv",
    "{item}_{name}_v2.csv",
    "{item}/Picks/curation_0_{name}.json",
    "job{number}/particles.csv",
    "all.csv",
]
IMAGE_NAMES = [["{}"], ["{}_10.00Apx"], ["rec_{}"], ["{}_even", "{}_odd"]]
DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes().rstrip()[:-4]),
    "noise": lambda file: file.write_bytes(random.Random(0).randbytes(300)),
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}
if not IS_WINDOWS:  # Links need a privilege there.
    DAMAGES["lost link"] = lambda file: (file.unlink(), file.symlink_to("gone"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def true_points(number):
    return [(name, float(number + offset)) for offset, name in enumerate(CLASSES)]


def list_text(path, rows):
    if path.suffix == ".json":
        item, name, _ = rows[0]
        points = [{"location": {"x": x * 10, "y": 10, "z": 10}} for _, _, x in rows]
        return json.dumps({"pickable_object_name": name, "run_name": item, "unit": "angstrom", "points": points})
    if path.suffix == ".txt":
        return f"{rows[0][2]} 1 1\n"
    if path.suffix == ".csv":
        return "tomogram,class,x,y,z\n" + "".join(f"{item},{name},{x},1,1\n" for item, name, x in rows)
    header = "data_\nloop_\n_rlnTomoName\n_rlnCoordinateX\n_rlnCoordinateY\n_rlnCoordinateZ\n"
    return header + "".join(f"{item} {x} 1 1\n" for item, _, x in rows)


def write_project(layout, image_names, count):
    rows_by_file = {}
    for number in range(1, count + 1):
        item = f"TS_{number}"
        for pattern in image_names:
            image = Path(f"raw/{pattern.format(item)}.mrc")
            if not image.exists():
                write_mrc(image, np.zeros(SHAPE, np.int8))
        for name, x in true_points(number):
            file = Path("picks", layout.format(item=item, name=name, number=number))
            rows_by_file.setdefault(file, []).append((item, name, x))
    for file, rows in rows_by_file.items():
        write_text(file, list_text(file, rows))
    return list(rows_by_file)


def points_in(dataset):
    def of(points):
        return sorted(zip((dataset.classes[k] for k in points.classes), points.coords[:, 2].tolist(), strict=True))

    return {item.id: None if item.points is None else of(item.points) for item in dataset}


def after_skipping(**options):
    """Return the current version after a run, which may also refuse to publish."""
    try:
        dataset = pw.prepare("raw", "out", on_error="skip", **options)
    except pw.SourceError:
        return pw.open("out")
    assert dataset.skipped
    return dataset


@pytest.mark.parametrize("layout", POINT_LAYOUTS)
def test_a_damaged_list_of_points_never_changes_or_empties_an_item(layout):
    rng = random.Random(layout)
    image_names = rng.choice(IMAGE_NAMES)
    write_project(layout, image_names, count=2)
    stored = points_in(pw.prepare("raw", "out", points="picks"))
    files = write_project(layout, image_names, count=3)

    def truth(item):
        return true_points(int(item.partition("TS_")[2][0]))

    assert all(points == truth(item) for item, points in stored.items())
    for damage in rng.sample(list(DAMAGES.values()), 2):
        file = rng.choice(files)
        content = file.read_bytes()
        damage(file)
        published = points_in(after_skipping())
        assert {item: published[item] for item in stored} == stored
        assert all(points in (None, truth(item)) for item, points in published.items())
        stored = {item: points for item, points in published.items() if points is not None}
        file.unlink()
        file.write_bytes(content)


def test_a_bad_list_holds_back_only_the_items_that_it_may_be_for():
    write_project("{name}/{item}.star", ["{}"], count=2)
    for name in ("TS_2", "TS_9"):
        write_text(Path(f"picks/ribosome/{name}.star"), "data_\nloop_\n_rlnCoordinateX\n_rlnCoordinateY\n1")
    dataset = pw.prepare("raw", "out", points="picks", on_error="skip")
    assert points_in(dataset) == {"TS_1": true_points(1)}
    assert set(dataset.skipped) == {"TS_2", "points ribosome/TS_9.star"}


def test_lists_without_rows_are_not_passed_over():
    write_project("{name}/run_data.star", ["{}"], count=2)
    write_text(Path("picks/ribosome/run_data.star"), "data_\nloop_\n_rlnTomoName\n_rlnCoord")
    with pytest.raises(pw.SourceError, match="cut short"):
        pw.prepare("raw", "out", points="picks", on_error="skip")
    write_text(Path("points.csv"), "tomogram,class,x,y,z\n")
    with pytest.raises(pw.SourceError, match="it has no rows"):
        pw.prepare("raw", "out", points="points.csv")


def test_stored_points_stay_if_a_bad_list_held_more_than_its_name_says():
    write_project("{item}.csv", ["{}"], count=3)
    write_text(Path("picks/TS_1.csv"), "tomogram,class,x,y,z\nTS_1,virus,1,1,1\nTS_2,virus,2,1,1\n")
    write_text(Path("names.txt"), "background\nferritin\nribosome\n")
    stored = points_in(pw.prepare("raw", "out", points="picks", classes="names.txt"))
    DAMAGES["cut"](Path("picks/TS_1.csv"))
    assert points_in(pw.prepare("raw", "out", on_error="skip")) == stored


@pytest.mark.parametrize("layout", ["{item}.mrc", "seg/{item}.mrc"])
@needs_links
def test_a_damaged_mask_is_never_replaced_by_another_or_by_none(layout):
    def write_item(number):
        write_mrc(Path(f"raw/TS_{number}.mrc"), np.zeros(SHAPE, np.int8))
        return write_mrc(Path("masks", layout.format(item=f"TS_{number}")), np.full(SHAPE, number, np.int8))

    files = [write_item(1), write_item(2)]
    # A draft, which a looser rule would pair with the item.
    write_mrc(Path("masks/seg/TS_2_gt.mrc"), np.zeros(SHAPE, np.int8))
    pw.prepare("raw", "out", masks="masks")
    files.append(write_item(3))
    for file, damage in zip([files[2], *files], DAMAGES.values(), strict=True):
        content = file.read_bytes()
        damage(file)
        dataset = after_skipping()
        assert {"TS_1", "TS_2"} <= set(dataset.ids)
        assert all((item.read_mask() == int(item.id[-1])).all() for item in dataset)
        file.unlink()
        file.write_bytes(content)


def test_a_damaged_table_of_labels_publishes_nothing():
    write_project("all.csv", ["{}"], count=2)
    table = Path("labels.csv")
    write_text(table, 'id,label\nTS_1,"a"\nTS_2,"a and b"\n')
    version = pw.prepare("raw", "out", labels=table).version
    for damage in DAMAGES.values():
        damage(table)
        assert after_skipping().version == version
