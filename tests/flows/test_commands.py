"""What the subcommands print, and how they exit. tests/integration has those tests that need a process."""

import json
import os
import re
import sys
import textwrap
from contextlib import chdir
from dataclasses import fields

import numpy as np
import pytest

import patchwell as pw
from patchwell.report.summary import Summary
from patchwell_flows.cli.simulation import simulate_tomograms
from support.command import call_command
from support.datasets import shard_files
from support.inputs import write_npy, write_picture
from support.servers import SECRET_KEY


@pytest.fixture
def folder(tmp_path):
    simulate_tomograms(tmp_path / "raw", 2, (32, 64, 64))
    return tmp_path


def test_prepare_sums_up_and_prints_code_that_runs(folder, capsys):
    run = call_command("prepare", "raw", "my set.zarr", "--points", "raw/picks.csv", "--patch", "16,32,32", cwd=folder)
    assert (run.returncode, run.stderr) == (0, "")
    summary, code = run.stdout.split("Stream it:")
    worst = max(item.error for item in pw.open(folder / "my set.zarr"))
    for fact in ("2 volumes of 32×64×64", "1.05 MB -> 525 kB (50%)", "uint16", f"{worst:.2g} std", "large 2, small 4"):
        assert fact in summary
    with chdir(folder):
        exec(textwrap.dedent(code), {})
    assert capsys.readouterr().out == "(16, 1, 16, 32, 32)\n"

    # From elsewhere, the stored options still lead to the same picks.
    assert "is up to date" in call_command("prepare", folder / "raw", folder / "my set.zarr").stdout
    report = json.loads(call_command("prepare", "raw", "my set.zarr", "--points", "none", "--json", cwd=folder).stdout)
    assert (report["points"], report["converted"], report["published"], report["patch"]) == ({}, 0, True, [16, 32, 32])
    # These keys are public, as those in surface.txt are.
    assert list(report) == [*(field.name for field in fields(Summary)), "converted", "published", "notes", "waiting"]


def test_several_sources_come_from_the_arguments_or_a_recipe(tmp_path):
    for name in ("krios", "glacios"):
        write_npy(tmp_path / name / "a.npy", np.eye(8, dtype=np.uint8))
    assert "glacios/a" in call_command("prepare", "krios", "glacios", "out", "--dry-run", cwd=tmp_path).stdout
    assert call_command("prepare", "krios", "glacios", "out", cwd=tmp_path).returncode == 0
    assert pw.open(tmp_path / "out").ids == ["glacios/a", "krios/a"]

    sources = '[[sources]]\nname = "new"\nsource = "krios"\n[[sources]]\nsource = "glacios"'
    (tmp_path / "both.toml").write_text(f'output = "named"\n{sources}')
    assert call_command("prepare", "--config", tmp_path / "both.toml").returncode == 0
    assert pw.open(tmp_path / "named").ids == ["glacios/a", "new/a"]


def test_info(folder):
    # This one character starts a terminal's command as ESC [ does, and Windows allows it in a name.
    (folder / "raw/simulated_2.mrc").rename(folder / "raw/\x9b31m[red].mrc")
    dataset = pw.prepare(folder / "raw", folder / "out")
    text = call_command("info", folder / "out").stdout
    for fact in (dataset.version, "simulated_1", "10 angstrom", f"std {dataset.stats.std[0]:.6g}", r"\x9b31m[red]"):
        assert fact in text
    summary = json.loads(call_command("info", folder / "out", "--json").stdout)
    assert summary["mean"] == dataset.stats.mean.tolist()
    assert [item["zarr_path"] for item in summary["items"]] == [item.zarr_path for item in dataset]
    assert [line.split()[-1] for line in text.splitlines()[-2:]] == [item.zarr_path for item in dataset]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("prepare cut.mrc out", 1, "cut.mrc: it is cut short"),
        ("prepare empty.tif out", 1, "empty.tif: the file is empty"),
        ("prepare raw/picks.csv out", 1, "picks.csv: it is not of a format"),
        ("prepare absent out", 1, "absent: there is no such file"),
        ("prepare raw/simulated_1.mrc raw", 1, "raw: it holds something other"),
        ("prepare raw cut.mrc/out", 1, "out: it can't be written"),
        ("prepare raw out --patch big", 2, "patch='big'"),
        ("prepare raw out --patch 8,8", 2, "the items are 3D"),
        ("prepare nosuch://bucket/raw out", 2, "nosuch"),
        ("prepare raw", 2, "give both SOURCE and OUTPUT"),
        ("prepare raw/simulated_1.mrc raw/simulated_2.mrc out", 2, "put it in quotes"),
        ("verify raw", 1, "raw: it is not a Patchwell dataset"),
        ("prune absent", 1, "no such dataset"),
        ("serve absent.toml", 2, "absent.toml"),
        ("info ~nobody-at-all/out", 1, "no such dataset"),
        ("info raw", 1, "raw: it is not a Patchwell dataset"),
    ],
)
def test_a_fault_gets_one_message(folder, arguments, status, message):
    (folder / "cut.mrc").write_bytes((folder / "raw/simulated_1.mrc").read_bytes()[:9999])
    (folder / "empty.tif").touch()
    run = call_command(*arguments.split(), cwd=folder)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (status, "", 1)
    assert message in run.stderr
    assert not (folder / "out").exists()


def test_verify_names_the_damaged_item_and_prune_frees_its_part(folder):
    first = pw.prepare(folder / "raw", folder / "out")
    run = call_command("verify", "out", cwd=folder)
    assert (run.returncode, "out is sound (2 parts" in run.stdout) == (0, True)
    shard = shard_files(first[0])[0]
    data = bytearray(shard.read_bytes())
    data[100] ^= 1
    shard.write_bytes(data)
    run = call_command("verify", "out", cwd=folder)
    assert (run.returncode, "Damaged items: simulated_1\n" in run.stdout) == (1, True)

    pw.prepare(folder / "raw", folder / "out")
    assert "nothing to remove" in call_command("prune", "out", cwd=folder).stdout
    assert "removed 1 version and 1 part" in call_command("prune", "out", "--keep", "0", cwd=folder).stdout
    assert not shard.exists()


@pytest.mark.parametrize(
    "arguments", ["prepare URL out --prefect", "prepare raw out --masks URL --prefect", "serve a.toml", "info URL"]
)
def test_a_url_with_credentials_is_refused_before_prefect_is_loaded(tmp_path, monkeypatch, arguments):
    for module in ("prefect", "patchwell_flows.cli.running"):
        monkeypatch.setitem(sys.modules, module, None)  # Importing it now fails.
    url = f"nosuch://me:{SECRET_KEY}@bucket/raw"
    (tmp_path / "a.toml").write_text(f'source = "{url}"\noutput = "out"')
    run = call_command(*arguments.replace("URL", url).split(), cwd=tmp_path)
    monkeypatch.undo()
    assert (run.returncode, "holds a password" in run.stderr, SECRET_KEY in run.stdout + run.stderr) == (2, True, False)


def test_a_run_says_when_it_inherits_what_leaves_files_out(tmp_path):
    os.utime(write_npy(tmp_path / "raw/a.npy", np.eye(8, dtype=np.uint8)), (1e9, 1e9))
    pw.prepare(tmp_path / "raw", tmp_path / "out", on_error="skip", settle="5min")
    for flags in ([], ["--dry-run"]):
        said = call_command("prepare", "raw", "out", *flags, cwd=tmp_path).stderr
        assert re.match("Inherited from the dataset's last run: on_error=skip.*settle=5min", said)
    said = call_command("prepare", "raw", "out", "--settle", "0", cwd=tmp_path).stderr
    assert ("on_error=skip" in said, "settle" in said) == (True, False)
    assert call_command("prepare", "raw", "out", "--on-error", "skip", "--settle", "0", cwd=tmp_path).stderr == ""


def test_an_unknown_flag_gets_a_suggestion():
    run = call_command("prepare", "raw", "out", "--max-eror", "1")
    assert run.returncode == 2
    assert "--max-error" in run.stderr
    assert "Traceback" not in run.stderr


def test_a_dry_run_says_which_classes_the_masks_are_for(tmp_path):
    for name in ("raw/a", "raw/b", "masks/a/liver", "masks/b/liver", "masks/b/spleen"):
        write_npy(tmp_path / f"{name}.npy", np.eye(8, dtype=np.uint8))
    run = call_command("prepare", "raw", "out", "--masks", "masks", "--dry-run", cwd=tmp_path)
    assert "2, for liver, spleen (in 1)\n" in run.stdout


def test_a_dry_run_reads_headers_alone_and_foresees_the_size(tmp_path, rng):
    for name in ("a", "b"):
        write_npy(tmp_path / f"raw/{name}.npy", np.full((64, 128), np.nan))  # Converting would refuse these.
        write_picture(tmp_path / f"masks/{name}_mask.png", np.ones((64, 128), np.uint8))
    (tmp_path / "labels.csv").write_text("id,label\na,cat\nb,dog\n")
    arguments = ["prepare", "raw", "out", "--masks", "masks", "--labels", "labels.csv"]
    run = call_command(*arguments, "--dry-run", cwd=tmp_path)
    assert (run.returncode, run.stderr, (tmp_path / "out").exists()) == (0, "", False)
    for fact in ("2 images of 64×128", "NumPy array, float64, axes yx (2)", "cat, dog", "about 49.7 kB"):
        assert fact in run.stdout
    assert ["b", "b.npy", "64×128", "unknown", "b_mask.png", "dog"] in map(str.split, run.stdout.splitlines())

    for name in ("a", "b"):
        write_npy(tmp_path / f"raw/{name}.npy", rng.normal(size=(64, 128)))
    (tmp_path / "raw/c.npy").touch()
    run = call_command(*arguments, "--dry-run", "--json", cwd=tmp_path)
    found = json.loads(run.stdout)
    assert (run.returncode, found["faults"]) == (1, [f"{tmp_path / 'raw/c.npy'}: the file is empty"])
    report = json.loads(call_command(*arguments, "--on-error", "skip", "--json", cwd=tmp_path).stdout)
    figures = 2 * 250  # Foreseen too, but no part of the shards that the report counts.
    assert report["stored_bytes"] + figures == pytest.approx(found["expected_bytes"], rel=0.01)
    assert (report["labels"], report["mask_voxels"]) == ({"cat": 1, "dog": 1}, {"1": 2 * 64 * 128})
    assert f"Skipped: {found['faults'][0]}" in call_command("info", "out", cwd=tmp_path).stdout


@pytest.fixture(scope="module")
def exportable(tmp_path_factory):
    """A folder with a dataset of one channel, and one of two."""
    folder = tmp_path_factory.mktemp("exportable")
    for name, channels in {"one": 1, "two": 2}.items():
        pw.prepare(write_npy(folder / "a.npy", np.ones((channels, 8, 8), np.uint8)), folder / name, axes="cyx")
    return folder


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ("one a --mask --paired", {"mask": True, "paired": True}, "only one of {mask} and {paired}"),
        ("one a --argmax --channel 0", {"argmax": True, "channel": 0}, "only one of {channel} and {argmax}"),
        ("one --paired", {"paired": True}, "{paired} is for an item of a dataset, so name the item too, with {item}"),
        ("one", {}, "it is a dataset, so name the item too, with {item}"),
        ("one a --argmax", {"argmax": True}, "{argmax} needs several channels"),
        ("one a --mask", {"mask": True}, "prepare the dataset with {masks}"),
        ("two a", {}, "`argmax`.mrc: MRC holds one channel, not 2; choose with {channel} or {argmax}"),
    ],
)
def test_the_errors_of_export_name_flags_in_the_command_and_keywords_in_python(
    exportable, arguments, keywords, message
):
    names = ("mask", "masks", "paired", "channel", "argmax", "item")
    file = exportable / "`argmax`.mrc"
    run = call_command("export", *arguments.split(), file, cwd=exportable)
    flags = {name: f"--{name}" for name in names} | {"item": "its ID"}
    assert (run.returncode, message.format(**flags) in run.stderr) == (2, True)

    dataset, *rest = arguments.split()
    with pytest.raises(pw.OptionError) as refusal:
        pw.export(exportable / dataset, file, item="a" if "a" in rest else None, **keywords)
    assert message.format(**{name: f"`{name}`" for name in names}) in str(refusal.value)


def test_export_says_which_arguments_it_takes():
    run = call_command("export", "a.mrc")
    assert (run.returncode, "give DATASET, ID and FILE, or PREDICTION and FILE" in run.stderr) == (2, True)
