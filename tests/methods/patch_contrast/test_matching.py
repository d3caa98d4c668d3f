"""The two crops, and which of their cells are paired."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import train_patch_contrast as pc
from common.augment import Box, random_box
from tests.methods.patch_contrast.inputs import cases, paper, read_photos, tiny, vector

PAPER_LEVELS = pc.make_levels(pc.parse_args(["--preset", "paper"]))
UNSTRIDED = [pc.Level(grid, pairs, [(1, 1, 1)] * 2) for grid, pairs in [(1, 1), (3, 30)]]
corners, sides = st.integers(0, 40), st.integers(1, 90)
boxes = st.builds(Box, corners, corners, sides, sides, st.booleans())


@pytest.mark.parametrize("name", cases("pairs_"))
def test_pairs_match_the_published_ones(name):
    inputs, expected, tolerance = vector(name)
    a, b = (Box(**inputs[f"box{view}"], flipped=inputs[f"flip{view}"]) for view in (1, 2))
    levels = [
        pc.Level(
            inputs["image_size"] // x["cell"],
            x["max_pairs"],
            [tuple(x["row_stride"]), tuple(x["col_stride"])],
        )
        for x in inputs["levels"]
    ]
    assert len(levels) == 1 or levels == PAPER_LEVELS
    for level, wanted in zip(levels, expected.values(), strict=True):
        found = pc.match_cells(a, b, level)
        real = sorted(pair for pair in found if pair[2] > 0)
        assert found[len(real) :] == [(0, 0, 0)] * wanted["padding_rows"]
        if "pairs" in wanted:
            assert np.array(real) == pytest.approx(np.array(wanted["pairs"]), **tolerance)
        else:
            weights = sorted(weight for *_, weight in real)
            assert weights == pytest.approx(wanted["sorted_weights"], **tolerance)


def rectangle(left, top, width, height):
    return left, top, left + width, top + height


def cell_of(box, row, column, n):
    width, height = Fraction(box.width, n), Fraction(box.height, n)
    return rectangle(box.left + column * width, box.top + row * height, width, height)


def shared_area(a, b):
    width = min(a[2], b[2]) - max(a[0], b[0])
    return max(min(a[3], b[3]) - max(a[1], b[1]), 0) * width if width > 0 else 0


def brute_force(a, b, level):
    """Intersect every kept cell with every cell of the other view, in exact fractions."""
    n, whole = level.grid, rectangle(*b[:4])
    places = list(itertools.product(range(n), repeat=2))
    first, second = ({place: cell_of(box, *place, n) for place in places} for box in (a, b))
    touching = [place for place in places if shared_area(first[place], whole)]
    shared = shared_area(rectangle(*a[:4]), whole)
    iou = Fraction(shared, a.area + b.area - shared)
    steps = [min(max(math.floor(m * iou), low), high) for m, low, high in level.strides]
    pairs = []
    for place, other in itertools.product(touching, places):
        if any((place[axis] - touching[0][axis]) % steps[axis] for axis in (0, 1)):
            continue
        if area := shared_area(first[place], second[other]):
            cells = [
                r * n + (n - 1 - c if x.flipped else c) for (r, c), x in ((place, a), (other, b))
            ]
            order = (-area, place[0], other[0], place[1], other[1])
            pairs.append((order, (*cells, float(area * n * n / (a.area + b.area)))))
    return ([pair for _, pair in sorted(pairs)] + [(0, 0, 0)] * level.pairs)[: level.pairs]


@settings(max_examples=120)
@given(boxes, boxes, st.sampled_from([*PAPER_LEVELS, *UNSTRIDED]))
@pytest.mark.slow
def test_matching_equals_brute_force(a, b, level):
    assert pc.match_cells(a, b, level) == brute_force(a, b, level)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 999))
def test_boxes_fit_and_overlap(width, height, seed):
    a, b = pc.two_boxes((width, height), paper(), np.random.default_rng(seed))
    for box in (a, b):
        assert 0 <= box.left < box.left + box.width <= width
        assert 0 <= box.top < box.top + box.height <= height
    assert a.iou(b) > 0.2 or b[:4] == (0, 0, width, height)
    assert all(pc.match_cells(a, b, level)[0][2] > 0 for level in PAPER_LEVELS)


def test_boxes_follow_the_published_distribution():
    rng = np.random.default_rng(0)
    pairs = [pc.two_boxes((640, 480), paper(), rng) for _ in range(2000)]
    quantiles = np.quantile([a.iou(b) for a, b in pairs], [0.05, 0.5, 0.95])
    assert quantiles == pytest.approx([0.25, 0.49, 0.80], abs=0.02)
    assert np.mean([[a.flipped, b.flipped] for a, b in pairs], 0) == pytest.approx(0.5, abs=0.04)
    assert random_box((900, 30), (0.2, 1), rng) == Box(430, 0, 40, 30)


def test_matched_cells_and_probe_targets_show_the_same_place(tmp_path):
    """In this image a pixel's colour is its position, so the views say where they came from."""
    y, x = np.mgrid[:200, :256].astype(np.uint8)
    Image.fromarray(np.dstack([x, y, x])).save(tmp_path / "ramp.png")
    photos, args = read_photos(tmp_path), tiny("--image_size", 64)
    samples = pc.Samples(photos, args)
    for seed in range(20):
        sample = samples.load(0, np.random.default_rng(seed))
        pixels = sample["views"][:, :2].float()
        extent = (pixels.amax((2, 3)) - pixels.amin((2, 3))).sum(0)
        levels = [level for level in pc.make_levels(args) for _ in range(level.pairs)]
        for level, (i, j), weight in zip(levels, sample["cells"], sample["weights"], strict=True):
            centres = F.adaptive_avg_pool2d(pixels, level.grid).flatten(2)
            apart = (centres[0, :, i] - centres[1, :, j]).abs()
            assert weight == 0 or (apart < extent / level.grid / 2 + 1).all()

        a, b = pc.two_boxes((256, 200), paper(), np.random.default_rng(seed))
        partners = torch.from_numpy(pc.probes.true_partners(a, b, 8))
        centres = F.adaptive_avg_pool2d(pixels, 8).flatten(2).mT
        apart = (centres[0] - centres[1][partners])[partners >= 0].abs()
        assert (apart < torch.tensor([b.width, b.height]) / 16 + 1).all()
        assert len(apart) / 64 == pytest.approx(
            shared_area(rectangle(*a[:4]), rectangle(*b[:4])) / a.area, abs=0.2
        )
