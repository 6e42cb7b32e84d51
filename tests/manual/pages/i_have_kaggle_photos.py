"""Simulated photos of leaves, without the file by which Patchwell would know the competition."""

import csv
from pathlib import Path

import torch

from manual.simulated import cassava


def write_inputs():
    torch.manual_seed(0)
    cassava.write(".", items=60, shape=(60, 80))
    Path("label_num_to_disease_map.json").unlink()


def rows_of(path):
    with Path(path).open(newline="") as file:
        return [(row["image_id"], row["label"]) for row in csv.DictReader(file)]


def check(names):
    submitted = rows_of("submission.csv")
    truth = rows_of("test_truth.csv")
    assert sorted(name for name, _ in submitted) == sorted(name for name, _ in truth)
    assert len(set(submitted) & set(truth)) >= 0.9 * len(truth)
