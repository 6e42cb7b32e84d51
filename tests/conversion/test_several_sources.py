import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from patchwell.config.options import Options
from patchwell.config.recipes import read_recipe
from patchwell.conversion.dry_run import preview
from patchwell.conversion.planning.plan import plan
from patchwell.conversion.run import Stages
from support.inputs import write_mrc, write_npy, write_picture, write_text

SHAPE = (6, 8, 10)
PICKED = [{"source": "a", "points": "a.csv"}, {"source": "b", "points": "b.csv"}]
PICKS = {"a/TS_1": [("ribosome", 1)], "a/TS_2": [("virus", 2)], "b/TS_1": [("ferritin", 3), ("ribosome", 4)]}


@pytest.fixture(autouse=True)
def two_sessions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, item in enumerate(PICKS):
        write_mrc(Path(f"{item}.mrc"), np.full(SHAPE, number, np.int8))
    write_text(Path("a.csv"), "tomogram,class,x,y,z\nTS_1,ribosome,1,1,1\nTS_2,virus,2,2,2\n")
    write_text(Path("b.csv"), "tomogram,class,x,y,z\nTS_1,ferritin,3,3,3\nTS_1,ribosome,4,4,4\n")


def picks(dataset):
    def of(points):
        return [(dataset.classes[k], x) for k, x in zip(points.classes, points.coords[:, 2], strict=True)]

    return {item.id: None if item.points is None else sorted(of(item.points)) for item in dataset}


def mask_of(*values):
    mask = np.zeros(SHAPE, np.int8)
    mask[0, 0, : len(values)] = values
    return mask


def mask_names(dataset, item):
    return [dataset.classes[class_id] for class_id in dataset[item].read_mask()[0, 0, :2]]


def test_ids_start_with_the_source_and_classes_join_by_name(caplog):
    dataset = pw.prepare(PICKED, "out", radius="virus=2vox,ferritin=1vox")
    assert picks(dataset) == PICKS
    assert dataset.classes == ["background", "ribosome", "virus", "ferritin"]
    assert [item.read().max() for item in dataset] == [0, 1, 2]
    assert "a: it lacks the classes ferritin" in caplog.text

    # Each source's options are inherited, and the order of the list gives no new ids.
    again = Stages().run(["a", "b"], "out", Options())
    assert (again.converted, again.published) == (0, False)
    turned = pw.prepare(["b", "a"], "out")
    assert (turned.classes, picks(turned)) == (dataset.classes, PICKS)


def test_a_source_that_leaves_the_list_stays_until_remove_missing():
    pw.prepare([PICKED[0], "b"], "out")
    expected = PICKS | {"b/TS_1": None}
    for _ in range(2):
        assert picks(pw.prepare(["b"], "out")) == expected
    write_text(Path("a.csv"), "tomogram,class,x,y,z\nTS_1,ribosome,5,1,1\nTS_2,virus,2,2,2\n")
    assert picks(pw.prepare(["a", "b"], "out"))["a/TS_1"] == [("ribosome", 5)]
    assert pw.prepare(["b"], "out", remove_missing=True).ids == ["b/TS_1"]


@pytest.mark.parametrize("damage", [lambda: shutil.rmtree("a"), lambda: write_text(Path("a.csv"), "x,y,z\n1,")])
def test_a_source_that_cant_be_read_is_one_bad_input(damage):
    pw.prepare(PICKED, "out")
    damage()
    write_mrc(Path("b/TS_2.mrc"), np.zeros(SHAPE, np.int8))
    with pytest.raises(pw.SourceError, match=r"[/\\]a(\.csv)?[:,]"):
        pw.prepare(PICKED, "out")
    dataset = pw.prepare(PICKED, "out", on_error="skip", remove_missing=True)
    assert picks(dataset) == PICKS | {"b/TS_2": None}
    assert dataset.skipped


def test_a_lone_source_joins_a_list_with_its_options_and_without_copies():
    pw.prepare("a", "out", points="a.csv")
    assert picks(pw.prepare(["a", "b"], "out")) == PICKS | {"b/TS_1": None}
    assert picks(pw.prepare("a", "out")) == {"TS_1": PICKS["a/TS_1"], "TS_2": PICKS["a/TS_2"], "b/TS_1": None}


@pytest.mark.parametrize(
    ("before", "after", "old", "new"),
    [
        (["day"], "day", "day/a/", "a/"),
        ("day", ["day"], "a/", "day/a/"),
        ("day", "day/a", "a/", ""),
        ("day/a", "day", "", "a/"),
        ([{"name": "s", "source": "day"}], [{"name": "s", "source": "day/a"}], "s/a/", "s/"),
    ],
)
def test_an_item_with_a_new_id_stays_under_its_old_one_while_its_picks_are_bad(before, after, old, new):
    shutil.copytree("a", "day/a")
    write_text(Path("picks/TS_1.csv"), "class,x,y,z\nribosome,1,1,1\n")
    write_text(Path("picks/TS_2.csv"), "class,x,y,z\nvirus,2,2,2\n")
    options = {"points": "picks", "on_error": "skip"}
    pw.prepare(before, "out", **options)

    Path("picks/TS_2.csv").write_bytes(b"\0\xff\x13")
    for _ in range(2):
        assert picks(pw.prepare(after, "out", **options)) == {
            f"{new}TS_1": [("ribosome", 1)],
            f"{old}TS_2": [("virus", 2)],
        }
    write_text(Path("picks/TS_2.csv"), "class,x,y,z\nvirus,3,3,3\n")
    assert picks(pw.prepare(after, "out", **options)) == {f"{new}TS_1": [("ribosome", 1)], f"{new}TS_2": [("virus", 3)]}


def test_an_item_with_a_new_id_is_not_skipped_if_its_mask_turns_out_bad():
    shutil.copytree("a", "day/a")
    for item in ("TS_1", "TS_2"):
        write_mrc(Path(f"masks/{item}.mrc"), mask_of(1))
    options = {"masks": "masks", "on_error": "skip"}
    stored = pw.prepare("day/a", "out", **options)
    write_mrc(Path("masks/TS_2.mrc"), np.random.default_rng(0).random(mask_of(1).shape, "f4"))
    with pytest.raises(pw.SourceError, match=r"(?s)TS_2\.mrc.*would drop the stored TS_2"):
        pw.prepare("day", "out", **options)
    assert pw.open("out").version == stored.version
    assert pw.prepare("day", "out", remove_missing=True, **options).ids == ["a/TS_1"]


def test_a_source_keeps_the_options_of_its_list_through_a_run_on_a_lone_source():
    for name in "ab":
        Path(f"{name}.csv").rename(f"{name}/picks.csv")
    pw.prepare(["a", "b"], "out", points="{source}/picks.csv")
    pw.prepare("a", "out")
    assert picks(pw.prepare(["a", "b"], "out")) == PICKS


def test_masks_join_by_the_names_that_each_source_gives_its_values():
    for item in PICKS:
        write_mrc(Path(f"masks/{item}.mrc"), mask_of(1, 2))
    write_mrc(Path("c/TS_1.mrc"), np.ones(SHAPE, np.int8))
    sources = [
        {"source": "a", "masks": "masks/a", "classes": "liver,spleen"},
        {"source": "b", "masks": "masks/b", "classes": "kidney,liver"},
        "c",
    ]
    for listed in (sources, sources[::-1], sources[1:], ["c"]):
        dataset = pw.prepare(listed, "out")
        assert dataset.classes == ["background", "liver", "spleen", "kidney"]
        assert mask_names(dataset, "a/TS_2") == ["liver", "spleen"]
        assert mask_names(dataset, "b/TS_1") == ["kidney", "liver"]
        with pytest.raises(pw.OptionError, match="mask"):
            dataset["c/TS_1"].read_mask()
    assert preview(plan(sources, "out", Options()), 9).to_convert == 0
    assert pw.verify(dataset).faults == []
    assert pw.prune(dataset, "0").versions > 0


def test_labels_join_by_name_and_reading_options_are_each_sources_own():
    for name in ("cat/1", "dog/2"):
        write_picture(Path(f"pets/{name}.png"), np.zeros((8, 10), np.uint8))
    write_npy(Path("stack.npy"), np.ones((2, 8, 10), np.uint8))
    write_npy(Path("names.npy"), np.array(["dog", "ant"]))
    sources = [{"source": "pets", "labels": "folders"}, {"source": "stack.npy", "axes": "nyx", "labels": "names.npy"}]
    for listed in (sources, sources[1:]):
        dataset = pw.prepare(listed, "out")
        assert dataset.label_classes == ["cat", "dog", "ant"]
        assert [item.label for item in dataset] == [0, 1, 1, 2]


def test_files_for_all_sources_must_tell_their_items_apart():
    with pytest.raises(pw.OptionError, match="a/TS_1 and b/TS_1 have the same name"):
        pw.prepare(["a", "b"], "out", points="a.csv")
    for name in ("TS_1", "TS_2"):
        write_mrc(Path(f"masks/{name}.mrc"), mask_of(1))
    with pytest.raises(pw.SourceError, match=r"would be the mask of a/TS_1.* b/TS_1"):
        pw.prepare(["a", "b"], "out", masks="masks")
    assert picks(pw.prepare(["a", "b"], "own", points="{source}.csv")) == PICKS
    Path("b/TS_1.mrc").rename("b/TS_3.mrc")
    write_text(Path("all.csv"), "tomogram,class,x,y,z\nTS_1,r,1,1,1\nTS_3,r,3,3,3\n")
    dataset = pw.prepare(["a", "b"], "shared", points="all.csv")
    assert picks(dataset) == {"a/TS_1": [("r", 1)], "a/TS_2": None, "b/TS_3": [("r", 3)]}


def test_a_recipe_lists_sources_and_the_dry_run_shows_them(tmp_path):
    text = 'patch = 4\n[[sources]]\nname = "krios"\nsource = "a"\npoints = "a.csv"\n[[sources]]\nsource = "b"\n'
    write_text(Path("recipe.toml"), text + 'spacing = "5A"\n')
    recipe = read_recipe("recipe.toml")
    seen = json.loads(json.dumps(asdict(preview(plan(recipe.source, "out", recipe.options), 9))))
    assert [(item["id"], item["points"]) for item in seen["items"]] == [
        ("b/TS_1", None),
        ("krios/TS_1", 1),
        ("krios/TS_2", 1),
    ]
    assert seen["options"]["krios.points"] == str(tmp_path / "a.csv")
    assert seen["items"][0]["spacing"].startswith("5")
    assert not Path("out").exists()

    assert picks(pw.prepare(["a"], "out", config="recipe.toml"))["krios/TS_1"] == PICKS["a/TS_1"]
    with pytest.raises(pw.OptionError, match="must be a list too"):
        pw.prepare("a", "out", config="recipe.toml")


def test_a_source_named_like_its_files_is_not_taken_for_one_case():
    for number in range(4):
        write_mrc(Path(f"day{number % 2}/day{number % 2}_TS_{number}.mrc"), np.zeros(SHAPE, np.int8))
    assert preview(plan(["day0", "day1"], "out", Options()), 0).groups == 4


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([], "lists 0 sources"),
        (["a", "x/a"], "both called 'a'"),
        ([{"name": "x"}], "source 1: it needs the key `source`"),
        ([{"source": "a", "patch": 4}], "`patch` is for the whole dataset"),
        ([{"source": "a", "pionts": "a.csv"}], "points"),
        ([{"source": "a", "name": "../x"}], "can't start an id"),
        ([["a"]], "not list"),
        ([{"source": "a", "subset": "test"}], "source a: .*no known layout"),
        (np.zeros((2, 2)), "save an array"),
    ],
)
def test_a_bad_list_is_refused_by_its_cause(sources, cause):
    with pytest.raises(pw.OptionError, match=cause):
        pw.prepare(sources, "out")
