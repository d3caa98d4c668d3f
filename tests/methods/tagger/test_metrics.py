import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

from common import distributed
from common.errors import RunError
from common.methods.tagger import metrics
from tests.helpers import on_ranks, vector


def score(logits, targets, threshold=None, batch=3):
    logits, targets = torch.as_tensor(logits), torch.as_tensor(targets)
    scorer = metrics.MultiLabelScorer(logits.shape[1])
    for rows in torch.arange(len(logits)).split(batch)[
        distributed.rank() :: distributed.world_size()
    ]:
        scorer.add(logits[rows], targets[rows])
    return scorer.compute(threshold)


@pytest.mark.parametrize("case", ["map_plain", "map_empty_class", "map_ties"])
def test_reference_values(case):
    inputs, expected, tolerance = vector("tagger", case)
    ap = score(inputs["scores"], inputs["targets"]).ap
    assert [None if np.isnan(v) else v for v in ap] == pytest.approx(expected["sklearn_ap"])
    assert 100 * np.nanmean(ap) == pytest.approx(expected["map_present"], **tolerance)


def plain_map():
    inputs = vector("tagger", "map_plain")[0]
    return float(100 * score(inputs["scores"], inputs["targets"], batch=2).ap.mean())


def test_four_ranks_with_one_empty_count_each_image_once():
    expected = vector("tagger", "map_padded_ranks")[1]["map_correct"]
    assert on_ranks(plain_map, ranks=4) == pytest.approx([expected] * 4)


@given(st.integers(0, 999), st.booleans())
def test_equals_scikit_learn(seed, ties):
    rng = np.random.default_rng(seed)
    targets = rng.random((rng.integers(2, 30), 4)) < 0.3
    targets[0] = True
    logits = (rng.normal(size=targets.shape) + targets).astype(np.float32)
    logits = logits.round() + 0.001 if ties else logits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_CHUNK", 7)
        result = score(logits, targets)
    assert result.ap == pytest.approx(average_precision_score(targets, logits, average=None))
    probabilities = 1 / (1 + np.exp(-logits))
    predicted = probabilities >= result.threshold
    assert result.micro_f1 == pytest.approx(f1_score(targets, predicted, average="micro"))
    assert result.f1 == pytest.approx(f1_score(targets, predicted, average=None))
    assert result.micro_f1 >= score(logits, targets, threshold=0.5).micro_f1
    precision, recall, _ = precision_recall_curve(targets[:, 0], logits[:, 0])
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    at_threshold = f1_score(targets[:, 0], probabilities[:, 0] >= result.best_threshold[0] - 1e-6)
    assert result.best_f1[0] == pytest.approx(best) == at_threshold


def test_non_finite_logits_are_refused():
    with pytest.raises(RunError, match="not finite"):
        score([[0.0, float("nan")]], [[1, 0]])


@pytest.mark.parametrize(("images", "positives"), [(5, 2), (100, 1), (100, 8), (200, 100)])
def test_chance_is_what_random_scores_get(images, positives):
    rng = np.random.default_rng(0)
    hits = rng.permuted(np.tile(np.arange(images) < positives, (4000, 1)), axis=1)
    ap = 100 * (hits * hits.cumsum(1) / np.arange(1, images + 1)).sum(1) / positives
    mean, deviation = metrics.chance_map(np.array([positives] * 4 + [0]), images)
    assert mean == pytest.approx(ap.mean(), rel=0.05)
    assert deviation == pytest.approx(ap.std() / 2, rel=0.15)
