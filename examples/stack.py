"""An image stack that is too large to load: three torchrun ranks, stopped mid-epoch and resumed.

Run plainly, it prepares the stack once and starts torchrun twice: up to the middle of the first epoch, and from
that checkpoint to the end. Each rank lists the images that it trained on in seen/. Under a torchrun of your own it
only trains, on the dataset that is already in --work.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import patchwell as pw
import patchwell.torch

DATA = Path(__file__).resolve().parent.parent / "data"
RECIPE = DATA / "recipes/stack.toml"
RANKS, BATCH = 3, 16
GPUS = torch.cuda.device_count()
DEVICE = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % GPUS}" if GPUS else "cpu"


def network(dataset: pw.Dataset) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(dataset[0].channels, 8, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(dataset.classes))),
    ).to(DEVICE)


def train(work: Path, epochs: int, steps: int | None, stop: bool, resume: bool) -> None:
    """One rank's part. It only opens the dataset, and the loader gives it its own share of each step."""
    dataset = pw.open(work / "data.zarr").split("train")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    length = min(len(dataset), steps * BATCH * ranks) if steps else None
    loader = patchwell.torch.loader(dataset.images(length=length), BATCH)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(network(dataset))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    parts = {"model": model.module, "optimiser": optimiser, "loader": loader}
    if resume:
        for name, state in torch.load(work / "checkpoint.pt", map_location=DEVICE).items():
            parts[name].load_state_dict(state)

    (work / "seen").mkdir(exist_ok=True)
    with (work / f"seen/{'resumed' if resume else 'fresh'}-{rank}.csv").open("w") as seen:
        for epoch in range(loader.state_dict()["epoch"], 1 if stop else epochs):
            for step, batch in enumerate(loader, 1):
                logits = model(batch["image"].to(DEVICE))
                losses = nn.functional.cross_entropy(logits, batch["label"].to(DEVICE), reduction="none")
                optimiser.zero_grad()
                # Repeats fill an epoch's last step, so that no rank waits for another. They mustn't count twice.
                (losses * batch["valid"].to(DEVICE)).mean().backward()
                optimiser.step()
                seen.writelines(f"{epoch},{dataset.ids[item]}\n" for item in batch["item"][batch["valid"]].tolist())
                if stop and step >= len(loader) / 2:
                    break
            if rank == 0:
                # Renamed into place, so that being stopped while saving can't spoil the last checkpoint.
                torch.save({name: part.state_dict() for name, part in parts.items()}, work / "checkpoint.new")
                (work / "checkpoint.new").replace(work / "checkpoint.pt")
                print("saved a checkpoint that resumes epoch {epoch} after {seen} images".format(**loader.state_dict()))


def torchrun(*arguments: str) -> None:
    """The ranks meet through files, since torch's TCP store listens on every interface, whatever its address."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/launcher"]
        command += [__file__, f"--meet=file://{folder}/ranks", *arguments]
        subprocess.run(command, env={"OMP_NUM_THREADS": "1"} | environment, check=True)


@torch.no_grad()
def evaluate(dataset: pw.Dataset, work: Path) -> None:
    model, labels, right = network(dataset).eval(), [], 0
    model.load_state_dict(torch.load(work / "checkpoint.pt", map_location=DEVICE)["model"])
    with (work / "held_out.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "class"])
        for batch in patchwell.torch.loader(dataset.images(), BATCH):
            items, images, truth = (batch[key][batch["valid"]] for key in ("item", "image", "label"))
            found = model(images.to(DEVICE)).argmax(1).cpu()
            table.writerows(zip([dataset.ids[item] for item in items.tolist()], found.tolist(), strict=True))
            labels += truth.tolist()
            right += (found == truth).sum().item()
    # Chance is always naming the commonest class.
    print(f"held-out accuracy: {right / len(labels):.3f} (chance: {np.bincount(labels).max() / len(labels):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download", nargs="?", type=Path, help="has images.npy and labels.npy; else simulated")
    parser.add_argument("--work", type=Path, default=DATA / "prepared/stack", help="for the dataset and results")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, help="the most steps an epoch")
    ranks = parser.add_argument_group("under torchrun")
    ranks.add_argument("--meet", default="env://", help="the process group's init_method")
    ranks.add_argument("--stop", action="store_true", help="stop in the middle of the first epoch")
    ranks.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    args = parser.parse_args()

    if distributed.is_torchelastic_launched():
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        distributed.init_process_group("gloo", init_method=args.meet, rank=rank, world_size=world_size)
        train(args.work, args.epochs, args.steps, args.stop, args.resume)
        distributed.destroy_process_group()
        return

    download = args.download
    if download is None:
        from simulated.stack import write

        download = args.work / "simulated"
        print(f"No download was given, so this simulates a small one in {download}.", flush=True)
        write(download)
    # Without remove_missing, the items of an earlier simulated run would stay among the real ones.
    dataset = pw.prepare(download, args.work / "data.zarr", config=RECIPE, remove_missing=True)
    torchrun(*sys.argv[1:], "--stop")
    torchrun(*sys.argv[1:], "--resume")
    evaluate(dataset.split("val"), args.work)


if __name__ == "__main__":
    main()
