"""How many of the tagger's 100 most suspect labels were flipped on purpose, on ucm_tags.

python -m tests.benchmarks.wrong_labels RUN
"""

import csv
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.helpers import run

SHARE = 0.05


def read_table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def flips_in_top_100(run_folder, paths, tags, labels, flipped):
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "flipped.csv")
        with table.open("w", newline="") as file:
            rows = [[path, *row] for path, row in zip(paths, 1 * (labels ^ flipped), strict=True)]
            csv.writer(file).writerows([["path", *tags], *rows])
        flags = ["--checkpoint", run_folder, "--label_val", table, "--output", folder]
        run("train_tagger.py", "--mode", "eval", *flags)
        suspects = read_table(Path(folder, "suspect_labels.csv"))[:100]
    return sum(flipped[paths.index(row["image"]), tags.index(row["tag"])] for row in suspects)


def main():
    root = Path(os.environ["REAL_DATA"], "ucm_tags").resolve()
    rows = read_table(root / "val.csv")
    paths = [str(root / row["path"]) for row in rows]
    tags = sorted({tag for row in rows for tag in row["tags"].split(";")})
    labels = np.array([[tag in row["tags"].split(";") for tag in tags] for row in rows])

    rng = np.random.default_rng(0)
    choices = {"all labels": np.arange(labels.size), "the present tags": np.flatnonzero(labels)}
    for name, places in choices.items():
        flipped = np.zeros_like(labels)
        flipped.flat[rng.choice(places, round(SHARE * len(places)), replace=False)] = True
        found = flips_in_top_100(Path(sys.argv[1]).resolve(), paths, tags, labels, flipped)
        print(f"{flipped.sum()} of {name} flipped: {found} of the top 100 are flips")


if __name__ == "__main__":
    main()
