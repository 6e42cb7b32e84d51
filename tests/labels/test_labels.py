"""A label for each item, from a table, an array or the folders."""

import numpy as np
import openpyxl
import pytest

import patchwell as pw
from patchwell.core.diagnostics import Diagnostics
from patchwell.labels.classes import ChosenClasses
from patchwell.labels.item_labels import read_labels
from support.inputs import write_npy, write_picture

IDS = ["007", "a b", "c"]
ROWS = [f"stack/{row:06}" for row in range(4)]
PLAIN = "image_id,label\n007.png,café\na b.png,dog\nc.png,café\n"
SAVED = {
    "plain": PLAIN,
    "no suffix": PLAIN.replace(".png", ""),
    "zeros lost": PLAIN.replace(".png", "").replace("007", "7"),
    "paths": PLAIN.replace("007", "C:\\data\\007").replace("c.png", "./data/C.PNG"),
    "semicolons, bom and crlf": PLAIN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "windows": PLAIN.encode("cp1252"),
    "one accent apart": PLAIN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1),
    "no-break space": PLAIN.replace("a b", "a\N{NO-BREAK SPACE}b"),
    "title and blanks": "Image labels\nName,Kim\n\n" + PLAIN.replace("\n", ",\n\n"),
    "no header": PLAIN.partition("\n")[2],
    "own names": "Image labels\n" + PLAIN.replace("image_id,label", "Photo,Animal"),
    "more columns": ",Class,note,File Name\n0,café,,007.png\n1,dog,x,a b.png\n2,café,,c.png",
    "a row for each finding": PLAIN + "c.png,café\nabsent.png,cat\n",
}


def read(tmp_path, content, ids=IDS, **options):
    """Each item's class name, or its number."""
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    options = pw.Options(labels=tmp_path / "labels.csv", **options)
    labels = read_labels(ids, options, Diagnostics(), chosen=ChosenClasses(options.classes or ()), stacked=ids is ROWS)
    values = map(labels.values.get, ids)
    return [labels.classes[int(value)] if labels.classes and value is not None else value for value in values]


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, SAVED[name]) == ["café", "dog", "café"]


def test_a_comma_before_a_decimal_point_groups_thousands(tmp_path):
    assert read(tmp_path, 'id,target\n007,"1,030.5"\na b,0.25\nc,-3\n') == [1030.5, 0.25, -3]


@pytest.mark.parametrize(
    ("content", "ids", "options", "expected"),
    [
        ("id;age\n007;1,5\na b;1.234,25\nc;-2", IDS, {}, [1.5, 1234.25, -2]),
        ("id,label\n007,2.0\na b,none\nc,0.0", IDS, {}, ["2", None, "0"]),
        ("id,label\n007,NA\na b,none\nc,-", IDS, {}, [None, "none", "-"]),
        ("id,label\n007,1\na b,2\nc,2b", IDS, {"classes": "1,2,2b"}, ["1", "2", "2b"]),
        ("photo,status\n007,control\na b,case\nc,control", IDS, {}, ["control", "case", "control"]),
        ("007, walk\nc, run", IDS, {}, ["walk", None, "run"]),
        ("Who,What,\nphoto,age,mass\nc,1.5,2.5", IDS, {"label_column": "Mass"}, [None, None, 2.5]),
        ("id,label\n7,a\n007,b", ["7", "007", "07"], {}, ["a", "b", None]),
        ("id,label\n7,a\n008,b", ["007", "008"], {}, [None, "b"]),
        ("id,file,label\n1,2.png,a\n2,1.png,b", ["1", "2"], {}, ["b", "a"]),
        ("id,file,label\n1,002.png,a\n2,001.png,b", ["001", "002"], {}, ["b", "a"]),
        ("patient,label\np1,a\np2,b", ["p1/t1", "p1/t2", "p2/t1"], {}, ["a", "a", "b"]),
        ("species,\ncat,\ndog,\ndog,\nowl,", ROWS, {}, ["cat", "dog", "dog", "owl"]),
        ("cat\ndog\ndog\ncat", ROWS, {}, ["cat", "dog", "dog", "cat"]),
        ("label\n1,5\n2,5\n3\n4,25", ROWS, {}, [1.5, 2.5, 3, 4.25]),
        ("kind\nclass 1\nclass 2\nx\nx", ROWS, {"label_column": "kind"}, ["class 1", "class 2", "x", "x"]),
        (",0\n0,1\n1,0\n2,1\n3,1", ROWS, {}, ["1", "0", "1", "1"]),
        ("row,label\n4.0,a\n1.0,b\n2.0,b\n3.0,c", ROWS, {}, ["b", "b", "c", "a"]),
        ("id,label\n1.0,a\n2.0,b\n7.0,c", ["1", "2", "007"], {}, ["a", "b", "c"]),
        ("patient_id,image_id,label\n1,2,a\n2,1,b", ["1", "2"], {}, ["b", "a"]),
        ("id,img,label\n1,2,a\n2,9,b\n3,1,c", ["1", "2", "3"], {}, ["c", "a", None]),
        ("id,StudyID,label\n1,2,a\n2,1,b", ["1", "2"], {"id_column": "StudyID"}, ["b", "a"]),
        ("patient,slide,label\np1,s1,a\np1,s2,b", ["p1/s1", "p1/s2"], {}, ["a", "b"]),
        ("id,age\n007,21.0\nc,22.0", IDS, {}, [21, None, 22]),
        ("id,age\n007,21.0\nc,22.0", IDS, {"label_type": "class"}, ["21", None, "22"]),
        ("id,label\n007,-1\nc,1", IDS, {"label_type": "class"}, ["-1", None, "1"]),
        ("id,count\n007,0\nc,1", IDS, {"label_type": "number"}, [0, None, 1]),
        ("id,label\n007,0 1\na b,2\nc,2", IDS, {"label_type": "class"}, ["0 1", "2", "2"]),
        ("image,MEL,NV,UNK\n007,0.0,1.0,0.0\na b,,,\nc,1.0,0.0,0.0", IDS, {}, ["NV", None, "MEL"]),
        ("id,age,a,b\n007,30,FALSE,TRUE\nc,40,TRUE,FALSE", IDS, {"label_column": "a,b"}, ["b", None, "a"]),
        ("row,label\n4,a\n1,b\n2,b", ROWS, {}, ["b", "b", None, "a"]),
    ],
)
def test_tables(tmp_path, content, ids, options, expected):
    assert read(tmp_path, content, ids, **options) == expected


@pytest.mark.parametrize(
    ("content", "ids", "cause"),
    [
        ("id,label\n007,1\na b,l\nc,0", IDS, "line 3: 'l' is unlike the other labels"),
        ("id,label\n007,1.5\na b,(0.5)\nc,2.5", IDS, r"line 3: '\(0.5\)' is unlike"),
        ("id,label\n007,cat\nc,#REF!", IDS, "line 3: '#REF!' is unlike"),
        ('id,label\n007,3\nc,"1,2"', IDS, "line 3: '1,2' may be several labels"),
        ("id,label\n007,\nc,", IDS, "label column is blank"),
        ("id,label\nc,cat\nc.png,dog", IDS, "line 3: it says something else of c than line 2"),
        ("id,age,mass\nc,1,2", IDS, "pass `label_column`"),
        ("id,patient_id\nc,P1", IDS, "pass `label_column`"),
        ("id,label\nx,1", IDS, "no row matches an item"),
        ("id,label\nx,1", ["a/x", "b/x"], "could be any of a/x, b/x"),
        ("id,label,fold\nc,1,val", IDS, "line 2: a fold is a number"),
        ("id,StudyID,label\n1,2,a\n2,1,b", ["1", "2"], "'id' and 'StudyID' both name items.*`id_column`"),
        ("id,label\n007,0 1\nc,1 2", IDS, "line 2: '0 1' is several labels"),
        ("id,a,b\n007,0,1\nc,1,1", IDS, "line 3: .* exactly one of a, b"),
        ("id,a,b\n007,0,0\nc,1,0", IDS, "line 2: .* exactly one of a, b"),
        # A row too few or too many must not shift the labels.
        ("label\ncat\n\ndog\ncat", ROWS, "3 rows can't pair with 4 items"),
        ("species\ncat\ndog\ncat", ROWS, "may be a header or the first label"),
        ("species\ncat\ndog\ndog\ncat\ncat", ROWS, "5 rows can't pair with 4 items"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, content, ids, cause):
    with pytest.raises(pw.SourceError, match=rf"labels\.csv.*{cause}"):
        read(tmp_path, content, ids)


@pytest.mark.parametrize(("cell", "kind"), [("cat", "number"), ("0.5", "class")])
def test_labels_must_suit_their_type(tmp_path, cell, kind):
    with pytest.raises(pw.SourceError, match=f"label_type={kind}, but .*{cell}"):
        read(tmp_path, f"id,label\nc,{cell}", label_type=kind)


@pytest.mark.parametrize(
    ("heading", "cells", "note"),
    [
        ("boneage", [5, 45, 85], "pass label_type=number"),
        ("age", range(30), "pass label_type=number"),
        ("label", range(30), ""),
        ("label", [0.0, 1.0], ""),
        ("label", [0.0, 10.0, 20.0], "pass label_type=class"),
        ("label", ["haze", "water", "haze water"], "'haze water' may be several labels"),
        ("label", ["Edema|Mass", "No Finding"], "'Edema|Mass' may be several labels"),
        ("label", ["red fox", "grey fox", "fox"], ""),
    ],
)
def test_doubtful_labels_get_a_note(tmp_path, heading, cells, note):
    rows = {f"im{at}": cell for at, cell in enumerate(cells)}
    (tmp_path / "t.csv").write_text(f"id,{heading}" + "".join(f"\n{item},{cell}" for item, cell in rows.items()))
    diagnostics = Diagnostics()
    read_labels(rows, pw.Options(labels=tmp_path / "t.csv"), diagnostics, chosen=ChosenClasses())
    assert [note in warning for warning in diagnostics.warnings] == [True] * bool(note)


def from_folders(ids, diagnostics=None):
    return read_labels(ids.split(), pw.Options(labels="folders"), diagnostics or Diagnostics(), chosen=ChosenClasses())


@pytest.mark.parametrize(
    ("ids", "classes", "note"),
    [
        ("seg_train/seg_train/sea/1 seg_test/seg_test/forest/1", ("forest", "sea"), ""),
        ("train_set/a/1 ValidSet/b/1 test2017/a/1", ("a", "b"), ""),
        ("train/1 bus/1", ("bus", "train"), ""),
        ("toy_train/a/1 freight_train/b/1", ("freight_train", "toy_train"), ""),
        ("n1/images/1 n2/images/1", ("n1", "n2"), ""),
        ("x/cat/1 x/dog/1 y/cat/1 y/dog/1", ("x", "y"), "cat, dog recur inside them"),
        ("cat/1 more/dog/1", ("cat", "more"), "different depths"),
        ("train/1 test/1", ("test", "train"), "look like splits"),
    ],
)
def test_the_level_of_folders_that_holds_the_classes(ids, classes, note):
    diagnostics = Diagnostics()
    assert from_folders(ids, diagnostics).classes == classes
    assert [note in warning for warning in diagnostics.warnings] == [True] * bool(note)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("cat/1 dog/1 zip/cat/1 zip/dog/1", "zip holds the other classes"),
        ("train/a/1 train/b/1 test/1", "unlike test/1"),
    ],
)
def test_folders_that_cannot_be_classes_are_refused(ids, cause):
    with pytest.raises(pw.SourceError, match=cause):
        from_folders(ids)


@pytest.fixture
def prepare(tmp_path, rng):
    def prepare(new_items, table=None, **options):
        for item in new_items:
            write_picture(tmp_path / "raw" / f"{item}.png", rng.integers(0, 256, (8, 8), np.uint8))
        if table:
            (tmp_path / "labels.csv").write_text(table)
            options["labels"] = tmp_path / "labels.csv"
        return pw.prepare(tmp_path / "raw", tmp_path / "out", **options)

    return prepare


def labels_of(dataset):
    return [item.label for item in dataset]


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        ((3, 0, ""), [3, 0, None], ["0", "1", "2", "3"]),
        (("t10", "t2", "a"), [2, 1, 0], ["a", "t2", "t10"]),
        ((0.1, 2, -3), [0.1, 2.0, -3.0], []),
    ],
)
def test_integers_keep_their_values_names_are_sorted_and_floats_are_targets(prepare, cells, labels, classes):
    dataset = prepare(IDS, "id,label\n007,{}\na b,{}\nc,{}".format(*cells))
    assert repr(labels_of(dataset)) == repr(labels)
    assert dataset.classes == dataset.label_classes == classes


def test_a_workbook(prepare, tmp_path):
    book = openpyxl.Workbook()
    book.active.sheet_state = "hidden"
    book.active = book.create_sheet()
    for row in (["Labels"], [], ["File", "Class"], [7, 2], ["a b.png", 0], ["c", None]):
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert labels_of(prepare(IDS, labels=tmp_path / "labels.xlsx")) == [2, 0, None]


def test_one_hot_classes_keep_the_order_of_their_columns(prepare):
    dataset = prepare("ab", "image,MEL,NV,BCC\na,0,0,1\nb,1,0,0")
    assert (dataset.classes, labels_of(dataset)) == (["MEL", "NV", "BCC"], [2, 0])


def test_json_with_a_label_for_each_name(prepare, tmp_path):
    (tmp_path / "y.json").write_text('{"b.png": 0, "a.png": 2, "c": null}')
    assert labels_of(prepare("abc", labels=tmp_path / "y.json")) == [2, 0, None]
    (tmp_path / "y.json").write_text('{"a.png": [0, 1]}')
    with pytest.raises(pw.SourceError, match="expected a label for each name"):
        prepare("")


@pytest.mark.parametrize(("word", "is_slip"), [("folder", True), ("Fodlers", True), ("folds.csv", False)])
def test_a_slip_in_the_word_folders_gets_a_suggestion(prepare, word, is_slip):
    with pytest.raises(pw.SourceError, match=word) as raised:
        prepare(["dog/1", "cat/1"], labels=word)
    assert ("did you mean 'folders'?" in str(raised.value)) == is_slip


def test_folders(prepare):
    dataset = prepare(["train/dog/1", "train/cat/x/1", "val/dog/2"], labels="folders")
    assert (dataset.classes, labels_of(dataset)) == (["cat", "dog"], [0, 1, 1])
    with pytest.raises(pw.SourceError, match="in its class's folder below SOURCE, unlike loose"):
        prepare(["loose"])


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([[2], [0], [1]], np.uint8), [2, 0, 1]),
        (np.eye(3, dtype=np.float32)[[2, 0, 1]], [2, 0, 1]),
        (np.array(["owl", "cat", "dog"]), [2, 0, 1]),
        (np.array([0.0, 10, 20]), [0.0, 10.0, 20.0]),
        (np.array([1.0, 0, 1]), [1, 0, 1]),
        (np.array([0.5, np.nan, 2]), [0.5, None, 2.0]),
    ],
)
def test_an_array_labels_the_rows_of_a_stack(tmp_path, rng, array, expected):
    np.savez(tmp_path / "a.npz", x=rng.random((3, 8, 8)), y=array)
    dataset = pw.prepare(tmp_path / "a.npz", tmp_path / "out", key="x", axes="nyx", labels=f"{tmp_path}/a.npz#y")
    assert repr(labels_of(dataset)) == repr(expected)


def test_an_array_of_another_length_is_refused(tmp_path, rng):
    stack, labels = write_npy(tmp_path / "x.npy", rng.random((3, 8, 8))), write_npy(tmp_path / "y.npy", np.arange(4))
    with pytest.raises(pw.SourceError, match="not one label for each of 3 items"):
        pw.prepare(stack, tmp_path / "out", axes="nyx", labels=labels)


def test_an_array_labels_files_only_if_their_order_is_plain(prepare, tmp_path):
    assert labels_of(prepare(["1", "2"], labels=write_npy(tmp_path / "y.npy", np.array([1, 0])))) == [1, 0]
    with pytest.raises(pw.SourceError, match="sort in two ways"):
        prepare(["10"], labels=write_npy(tmp_path / "y.npy", np.arange(3)))


def test_class_ids_only_grow_unless_classes_is_given(prepare, tmp_path, caplog):
    assert prepare("ab", "id,label\na,owl\nb,dog").classes == ["dog", "owl"]
    (tmp_path / "raw/a.png").unlink()
    dataset = prepare("cd", "id,label\nb,dog\nc,cat\nd,Cat")
    assert (dataset.classes, labels_of(dataset)) == (["dog", "owl", "Cat", "cat"], [1, 0, 3, 2])
    assert "differ only in letter case or punctuation: Cat, cat" in caplog.text
    dataset = prepare("", classes="cat,owl")
    assert (dataset.classes, dataset.ids, labels_of(dataset)) == (["cat", "owl"], ["a", "c"], [1, 0])
    assert "`classes` gave new ids to cat" in caplog.text


def test_classes_name_or_select_integer_labels(prepare):
    dataset = prepare("abc", "id,label\na,2\nb,0\nc,1", classes="cat,dog,owl")
    assert (dataset.classes, labels_of(dataset)) == (["cat", "dog", "owl"], [2, 0, 1])
    dataset = prepare("", classes=[2, 1])
    assert (dataset.classes, dataset.ids, labels_of(dataset)) == (["2", "1"], ["a", "c"], [0, 1])


def test_labels_beside_points_have_classes_of_their_own(prepare, tmp_path):
    (tmp_path / "picks.csv").write_text("image,x,y,class\na,1,2,cell")
    dataset = prepare("ab", "id,grade\na,low\nb,high", points=tmp_path / "picks.csv", label_column="grade")
    assert (dataset.classes, dataset.label_classes) == (["background", "cell"], ["high", "low"])
    assert labels_of(dataset) == [1, 0]
