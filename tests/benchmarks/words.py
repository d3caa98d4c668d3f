"""What the encoder's --phrases are worth, through its command line, with a trained SigLIP.

python -m tests.benchmarks.words coco FOLDER   # simulated voxels that each follow a tag
python -m tests.benchmarks.words v4 FOLDER     # real neurons, and two halves of the bank

The data is in $REAL_DATA. FOLDER gets the runs and their reports.
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from tests.helpers import ROOT
from tests.methods.neural.helpers import table

SIGLIP = "google/siglip-base-patch16-224"
LEAST_PHOTOS = 8  # of a tag that gets voxels
DRAWS = 10  # voxels for each tag


def encoder(*flags):
    command = [sys.executable, ROOT / "train_neural.py", "--workers", 0, *flags]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def interpret(run, bank, coco, output, *flags):
    given = ["--checkpoint", run, "--bank", bank, "--phrases", coco / "classes.txt", *flags]
    encoder("--mode", "interpret", *given, "--output", output)


def first_three(folder):
    found = {}
    for row in table(folder / "top_phrases.csv"):
        found.setdefault(int(row["voxel"]), []).append(row["phrase"])
    return {voxel: phrases[:3] for voxel, phrases in found.items()}


def simulated(data, folder):
    """The first subject's voxels are a tag plus noise of its variance, and the second's noise."""
    coco = data / "coco_mini"
    rows = sorted(table(coco / "train.csv"), key=lambda row: row["path"])
    photos = [row["tags"].split(";") for row in rows]
    counts = Counter(tag for tags in photos for tag in tags if tag)
    tags = sorted(tag for tag in counts if counts[tag] >= LEAST_PHOTOS) * DRAWS
    signal = np.array([[tag in own for tag in tags] for own in photos], float)
    noise = np.random.default_rng(0).standard_normal((2, *signal.shape))
    np.save(folder / "tags.npy", signal / signal.std(0) + noise[0])
    np.save(folder / "noise.npy", noise[1])
    flags = ["--images", coco / "train", "--responses", folder / "tags.npy", folder / "noise.npy"]
    encoder(*flags, "--backbone", SIGLIP, "--out_dir", folder / "run")

    for route, flags in (("read-out", []), ("bank", ["--text_model", SIGLIP])):
        interpret(folder / "run", coco, coco, folder / route, *flags)
        found = first_three(folder / route / "subj01")
        first = sum(tags[voxel] == phrases[0] for voxel, phrases in found.items())
        three = sum(tags[voxel] in phrases for voxel, phrases in found.items())
        print(
            f"{route}: {len(found)} of {len(tags)} voxels are described, and "
            f"{len(first_three(folder / route / 'subj02'))} of as many of noise. The tag is first "
            f"for {first / len(found):.1%} of those, and in the first three for "
            f"{three / len(found):.1%}, which is {three / len(tags):.1%} of all."
        )


def v4(data, folder):
    """How often a neuron's first phrase from half of the bank is in the other half's first three.
    The baseline takes those three from another neuron."""
    coco, train = data / "coco_mini", data / "v4_responses/train"
    flags = ["--images", train / "images", "--responses", train / "responses.npy", "--blend", 0]
    encoder(
        *flags, "--backbone", "resnet18.a1_in1k", "--image_size", 112, "--out_dir", folder / "run"
    )

    halves = []
    for half in (0, 1):
        (bank := folder / f"bank{half}").mkdir()
        for photo in sorted(coco.glob("*/*.jpg"))[half::2]:
            (bank / photo.name).symlink_to(photo)
        interpret(folder / "run", bank, coco, folder / f"half{half}", "--text_model", SIGLIP)
        halves.append(first_three(folder / f"half{half}/subj01"))
    agrees = np.array(
        [
            [[own[0] in other for other in second.values()] for own in first.values()]
            for first, second in (halves, halves[::-1])
        ]
    ).mean(0)
    is_same = np.eye(len(agrees), dtype=bool)
    print(
        f"{len(agrees)} neurons are described. The halves agree for {agrees[is_same].mean():.1%}, "
        f"and for {agrees[~is_same].mean():.1%} of the pairs of different neurons."
    )


if __name__ == "__main__":
    (output := Path(sys.argv[2]).absolute()).mkdir(parents=True)
    {"coco": simulated, "v4": v4}[sys.argv[1]](Path(os.environ["REAL_DATA"]).absolute(), output)
