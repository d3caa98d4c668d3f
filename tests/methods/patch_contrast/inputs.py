"""The reference cases, flags and batches that the tests of patch contrast share."""

import json
from argparse import Namespace

import numpy as np
import torch
from PIL import Image

import train_patch_contrast as pc
from tests import helpers

CASES = json.loads((helpers.ROOT / "tests/vectors/patch_contrast.json").read_text())
_PAPER_VIEWS = pc.parse_args([]).paper_views


def cases(prefix):
    return [case["name"] for case in CASES if case["name"].startswith(prefix)]


def vector(name):
    return helpers.vector("patch_contrast", name)


def tiny(*flags):
    return pc.parse_args(["--preset", "tiny", *map(str, flags)])


def paper(**changes):
    """The published views."""
    return Namespace(**_PAPER_VIEWS | {"image_size": 224, "white": None} | changes)


def model_of(*flags):
    """The model that these flags begin with, and the flags as they are then."""
    args = pc.parse_args([*map(str, flags)])
    args.resume_from, args.global_batch = None, args.batch_size
    return pc.make_model(args, photos=100).eval(), args


def load(path, *flags):
    return pc.restore(pc.parse_args([*pc.predictor.argv(path), *map(str, flags)]))


def read_photos(root):
    files = pc.data.read_files(root, "--data_root", tiny())
    return pc.data.Photos(files, np.arange(len(files.paths)))


def random_batch(args, size):
    rng, levels = np.random.default_rng(0), pc.make_levels(args)
    crops = [pc.two_boxes((640, 480), paper(), rng) for _ in range(size)]
    table = torch.tensor([[p for x in levels for p in pc.match_cells(*two, x)] for two in crops])
    views = rng.integers(256, size=(size, 2, 3, args.image_size, args.image_size), dtype=np.uint8)
    return {
        "views": torch.from_numpy(views),
        "cells": table[:, :, :2].long(),
        "weights": table[:, :, 2],
    }


def write_masked_photos(root):
    """12 and 4 photos of 48 x 32: red, green and blue blocks, whose colour is their class."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 4)):
        for kind in ("images", "masks"):
            (root / split / kind).mkdir(parents=True)
        for number in range(count):
            mask = rng.integers(3, size=(2, 2), dtype=np.uint8).repeat(16, 0).repeat(24, 1)
            pixels = 200 * np.eye(3, dtype=np.uint8)[mask]
            Image.fromarray(pixels).save(root / split / f"images/{number}.jpg")
            Image.fromarray(mask).save(root / split / f"masks/{number}.png")
    (root / "classes.txt").write_text("red\ngreen\nblue\n")
    return root
