from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

from common import distributed
from common.errors import RunError
from common.methods.tagger import metrics, report
from tests.helpers import on_ranks, vector


def score(logits, targets, threshold=None, batch=3, is_fitted=None):
    """The images' hashes are their numbers, so the halves are the even and the odd ones."""
    logits, targets = torch.as_tensor(logits), torch.as_tensor(targets)
    is_fitted = np.full(len(logits), threshold is None) if is_fitted is None else is_fitted
    scorer = metrics.Scorer(logits.shape[1], np.arange(len(logits)), is_fitted)
    for rows in torch.arange(len(logits)).split(batch)[
        distributed.rank() :: distributed.world_size()
    ]:
        scorer.add(logits[rows], targets[rows], rows)
    return scorer.compute(threshold)


@pytest.mark.parametrize("case", ["map_plain", "map_empty_class", "map_ties"])
def test_reference_values(case):
    inputs, expected, tolerance = vector("tagger", case)
    ap = score(inputs["scores"], inputs["targets"]).ap
    assert [None if np.isnan(v) else v for v in ap] == pytest.approx(expected["sklearn_ap"])
    assert 100 * np.nanmean(ap) == pytest.approx(expected["map_present"], **tolerance)


def plain_scores():
    inputs = vector("tagger", "map_plain")[0]
    result = score(inputs["scores"], inputs["targets"], batch=2)
    return [float(x) for x in (100 * result.ap.mean(), *result.interval, result.micro_f1)]


@pytest.mark.slow
def test_four_ranks_with_one_empty_count_each_image_once():
    expected = vector("tagger", "map_padded_ranks")[1]["map_correct"]
    assert plain_scores()[0] == pytest.approx(expected)
    assert on_ranks(plain_scores, ranks=4) == [plain_scores()] * 4


@given(st.integers(0, 999), st.booleans())
def test_equals_scikit_learn(seed, ties):
    rng = np.random.default_rng(seed)
    targets = rng.random((rng.integers(3, 30), 4)) < 0.3
    targets[:2], targets[2] = True, False
    logits = (rng.normal(size=targets.shape) + targets).astype(np.float32)
    logits = logits.round() + 0.001 if ties else logits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_CHUNK", 7)
        result = score(logits, targets)
    assert result.ap == pytest.approx(average_precision_score(targets, logits, average=None))
    probabilities = 1 / (1 + np.exp(-logits))
    even, odd = (score(logits[n::2], targets[n::2]).threshold for n in (0, 1))
    predicted = probabilities >= np.resize([odd, even], len(logits))[:, None]
    assert result.micro_f1 == pytest.approx(f1_score(targets, predicted, average="micro"))
    assert result.f1 == pytest.approx(f1_score(targets, predicted, average=None))
    fitted, fixed = (score(logits, targets, each).micro_f1 for each in (result.threshold, 0.505))
    assert fixed == pytest.approx(f1_score(targets, probabilities >= 0.505, average="micro"))
    assert fitted >= score(logits, targets, threshold=0.5).micro_f1
    precision, recall, _ = precision_recall_curve(targets[:, 0], logits[:, 0])
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    at_threshold = f1_score(targets[:, 0], probabilities[:, 0] >= result.best_threshold[0] - 1e-6)
    assert result.best_f1[0] == pytest.approx(best) == at_threshold


def test_a_given_threshold_serves_only_the_images_that_it_was_not_fitted_on():
    logits, targets = [[-2.0], [-2.0], [-4.0], [-4.0], [-2.0]], [[1], [1], [0], [0], [1]]
    result = score(logits, targets, 0.5, is_fitted=np.arange(5) < 4)
    assert (result.threshold, result.precision[0], result.recall[0]) == (0.5, 1, 2 / 3)


SETS = {  # each tag's share of the images, the model's d', and how far an image's tags are one
    "5 common tags": (np.full(5, 0.3), 1.5, 0),
    "5 common tags, nearly perfect": (np.full(5, 0.3), 4, 0),
    "20 tags that go together": (np.full(20, 0.2), 1.5, 0.9),
    "80 mostly rare tags": (0.4 / np.arange(1, 81), 2.5, 0.2),
    "80 mostly rare tags, nearly perfect": (0.4 / np.arange(1, 81), 4.5, 0.2),
    "80 mostly rare tags, random scores": (0.4 / np.arange(1, 81), 0, 0.2),
}


def interval_coverage(shares, skill, shared, images, trials):
    """The share of intervals that hold the scored tags' true mAP, and their mean width."""
    rng = np.random.default_rng(0)
    limits = torch.special.ndtri(torch.tensor(shares)).numpy()

    def draw(count):
        own, common = rng.normal(size=(2, count, len(shares))), rng.normal(size=(2, count, 1))
        cause, noise = (1 - shared) ** 0.5 * own + shared**0.5 * common
        return score(noise + skill * (cause < limits), cause < limits, batch=count)

    truth = draw(max(10_000, 50 * images)).ap
    results = [draw(images) for _ in range(trials)]
    low, high = np.array([result.interval for result in results]).T
    true = np.array([truth[result.positives > 0].mean() for result in results])
    return np.mean((low <= true) & (true <= high)), 100 * np.mean(high - low)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["5 common tags", "20 tags that go together", "80 mostly rare tags"]
)
def test_the_interval_holds_the_true_map(name):
    covered, width = interval_coverage(*SETS[name], images=100, trials=100)
    assert covered >= 0.88 and width < 45


def test_a_perfect_score_on_a_few_images_is_not_certain():
    targets = np.tile(np.eye(3), (400, 1))
    few, many = (score(targets[:n], targets[:n], batch=n).interval for n in (6, 1200))
    assert few[0] < 0.7 and many[0] > 0.99 and few[1] == pytest.approx(1)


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


@pytest.mark.parametrize(("digits", "batch"), [(6, 7), (0, 64)])  # whole numbers tie
def test_the_suspects_equal_a_full_sort_and_few_negatives_are_kept(digits, batch):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(600, 40)) + np.linspace(-4, 2, 40)).round(digits).astype(np.float32)
    labels = rng.random(logits.shape) < 0.2
    cells, found_margins = report.suspects(score(logits, labels, 0.7, batch))
    assert np.count_nonzero(~cells["label"]) <= metrics.MOST + 40

    margins = np.where(labels, -1, 1) * (logits - np.log(0.7 / (1 - 0.7)))
    order = np.argsort(-margins.ravel(), kind="stable")
    found = cells["image"] * 40 + cells["tag"]
    assert found[: metrics.MOST].tolist() == order[: metrics.MOST].tolist()
    assert found_margins == pytest.approx(margins.flat[found])
    assert sorted(found[cells["label"]]) == np.flatnonzero(labels).tolist()
    highest = np.where(labels, -np.inf, logits).argmax(0) * 40 + np.arange(40)  # of each tag
    assert set(highest) <= set(found) and not set(highest) <= set(order[: metrics.MOST])


def test_the_report_shows_the_weakest_tags_first_and_no_mistake_of_a_perfect_one():
    # All three are missed at this threshold. The last is ranked perfectly, and "none" has no AP.
    logits = np.float32([[-3, 0, -1, -1], [-2, 0, -2, -3], [3, 0, -3, -2]])
    labels = np.array([[1, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
    scores, tags = score(logits, labels, 0.9), ["bad", "none", "fair", "perfect"]
    assert [row["tag"] for row in report.tag_rows(tags, scores)] == ["bad", "fair", "perfect"]

    def load(index, rng):
        return {"image": torch.zeros(3, 8, 8, dtype=torch.uint8), "tags": labels[index]}

    val = Namespace(labels=Namespace(tags=tags, paths=[Path("a.png")] * 3), load=load)
    notes = [picture.caption.splitlines()[0] for picture in report.mistakes(val, scores)]
    assert notes == ["too high: bad 0.95", "too low: bad 0.05", "too low: fair 0.12"]
