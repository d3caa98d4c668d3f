"""The reference cases, flags and batches that the tests of patch contrast share."""

import json

import numpy as np
import torch

import train_patch_contrast as pc
from tests import helpers

CASES = json.loads((helpers.ROOT / "tests/vectors/patch_contrast.json").read_text())


def cases(prefix):
    return [case["name"] for case in CASES if case["name"].startswith(prefix)]


def vector(name):
    return helpers.vector("patch_contrast", name)


def tiny(*flags):
    return pc.parse_args(["--preset", "tiny", *map(str, flags)])


def random_batch(args, size):
    rng, levels = np.random.default_rng(0), pc.make_levels(args)
    crops = [pc.two_boxes((640, 480), pc.Augmentation(), rng) for _ in range(size)]
    table = torch.tensor([[p for x in levels for p in pc.match_cells(*two, x)] for two in crops])
    views = rng.integers(256, size=(size, 2, 3, args.image_size, args.image_size), dtype=np.uint8)
    return {
        "views": torch.from_numpy(views),
        "cells": table[:, :, :2].long(),
        "weights": table[:, :, 2],
    }
