"""The labels that a model contradicts most, against sorting all of them."""

import numpy as np
import pytest

from common.methods.tagger.metrics import MOST, PER_TAG, MistakeFinder


@pytest.mark.parametrize(("digits", "batch"), [(6, 7), (0, 64)])  # whole numbers tie
def test_the_finder_equals_a_full_sort_and_stays_small(digits, batch):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(600, 40)) + np.linspace(-4, 2, 40)).round(digits).astype(np.float32)
    labels = rng.random(logits.shape) < 0.2
    finder = MistakeFinder(40)
    for images in np.array_split(rng.permutation(600), 600 // batch):
        finder.add(logits[images], labels[images], images)
    rows = finder.ranked(0.7)
    assert len(rows) <= 2 * (MOST + 40 * PER_TAG)

    margins = np.where(labels, -1, 1) * (logits - np.log(0.7 / (1 - 0.7)))
    order = np.argsort(-margins.ravel(), kind="stable")
    found = rows["image"] * 40 + rows["tag"]
    assert found[:MOST].tolist() == order[:MOST].tolist()
    assert rows["margin"] == pytest.approx(margins.flat[found])
    for tag in range(40):
        for label in (False, True):
            expected = order[(order % 40 == tag) & (labels.flat[order] == label)]
            own = found[(rows["tag"] == tag) & (rows["label"] == label)]
            assert own[:PER_TAG].tolist() == expected[:PER_TAG].tolist()
