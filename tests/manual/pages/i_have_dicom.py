"""Simulated CT series, of which every second has a nodule."""

import csv
from pathlib import Path

import torch

from manual.simulated import ct

NEW = ("scan0010", "scan0011", "scan0012", "scan0013")


def write_inputs():
    torch.manual_seed(0)
    ct.write("export", items=14, shape=(8, 32, 32))
    Path("new").mkdir()
    for name in NEW:
        Path("export", name).rename(Path("new", name))
    table = Path("export/labels.csv").rename("labels.csv")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[: -len(NEW)]))


def check(names):
    with Path("predictions.csv").open(newline="") as file:
        has_nodule = {row["id"]: float(row["probability"]) > 0.5 for row in csv.DictReader(file)}
    assert has_nodule == dict(zip(NEW, (False, True, False, True), strict=True))
    assert len(names["dataset"].split("val").bags(like=names["bags"])) == 2
