"""An nnU-Net folder of simulated CT. The names that the page gives to MONAI and TorchIO must be theirs."""

import json
import re
from pathlib import Path

import monai
import numpy as np
import torchio

from manual.running import text_of
from manual.simulated import organs


def write_inputs():
    folder = Path("Dataset001_CT")
    organs.write(folder, items=5)
    (folder / "masks").rename(folder / "labelsTr")
    for scan in list((folder / "scans").rename(folder / "imagesTr").iterdir()):
        scan.rename(scan.with_name(scan.name.replace(".nii", "_0000.nii")))
    labels = {"background": 0, "right": 1, "left": 2}
    description = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 5, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(description))


def check(names):
    dataset = names["dataset"]
    assert list(dataset.classes) == ["background", "right", "left"]
    assert not np.allclose(names["patches"][0]["image"], dataset.patches(16)[0]["image"])

    page = text_of("docs/i-have/monai-torchio-nnunet.md")
    rows = re.findall(r"^\| (`.*`) \| `(.*)` \| `.*` \|$", page, re.MULTILINE)
    assert rows
    for in_monai, in_torchio in rows:
        for name in re.findall(r"\w+", in_monai):
            assert any(hasattr(module, name) for module in (monai.transforms, monai.data, monai.inferers)), name
        assert hasattr(torchio, in_torchio), in_torchio
