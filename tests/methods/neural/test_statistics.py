"""Scores, ceilings, folds, p-values and intervals: reference values, plain versions, and noise."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import false_discovery_control
from sklearn.linear_model import RidgeCV

import train_neural as script
from common.methods.neural import ridge, scores
from common.methods.neural.data import Subject, estimate_ceiling
from common.methods.neural.model import FeatureScaler
from common.methods.neural.report import BankTags, compare_with_chance, sign_flip_p
from common.methods.neural.scores import finite_mean
from tests.helpers import vector
from tests.methods.neural.helpers import double, near, parse, read, rows_of


def score_voxels(predicted, measured, ceiling=None):
    return scores.score_voxels(predicted, rows_of(measured), ceiling)


def assess(predicted, measured, fold_of=None, null=None):
    val = rows_of(measured, fold_of)
    r = scores.score_voxels(predicted, val)["r"]
    scored = np.flatnonzero(np.isfinite(r))
    voxels, resampled_r, _ = scores.bootstrap(predicted, val, r, [scored])
    voxels |= scores.significance(predicted, val, r, null)
    return r, SimpleNamespace(voxels=voxels, resampled_r=resampled_r)


def cross_validated(features, responses, *flags):
    """The subject after `cross_validate`, in five folds."""
    split = rows_of(responses, np.arange(len(responses)) % 5)
    subject = Subject("s", split, split, {})
    model = script.Encoder(FeatureScaler(features.shape[1]), {"s": responses.shape[1]})
    ridge.cross_validate(model, subject, features, parse("--solver=ridge", "--folds=5", *flags))
    return subject


@pytest.mark.parametrize(
    ("trials", "expected"),
    [([(1, 2, 3), (2, 4, 6), (5, 6, 7)], 15 / 19), ([(1, 2, 3), (2, 4, 6), (5, 7), (6,)], 12 / 19)],
)
def test_ceiling_reference(trials, expected):
    repeats = np.array([len(values) for values in trials])
    mixed = np.random.default_rng(0).permutation(9)
    shown = np.repeat(range(len(trials)), repeats)[mixed]
    rows = SimpleNamespace(responses=np.concatenate(trials)[mixed, None], shown=shown)
    val = SimpleNamespace(repeats=repeats, has_offsets=False)
    assert estimate_ceiling(rows, val) == pytest.approx([expected])


def test_the_ceiling_from_repeats_is_the_simulated_one(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 1))
    features = ((features - features.mean()) / features.std()).repeat(3, axis=0)
    np.save(tmp_path / "x.npy", features)
    np.save(tmp_path / "y.npy", features * [0.5, 1, 2] + rng.normal(size=(12000, 3)))
    flags = ["--features", tmp_path / "x.npy", "--responses", tmp_path / "y.npy"]
    expected = [signal / (signal + 1 / 3) for signal in (0.25, 1, 4)]
    assert read(*flags).subjects[0].estimated_ceiling == pytest.approx(expected, abs=0.03)
    np.save(tmp_path / "c.npy", np.ones(3))
    given = read(*flags, "--noise_ceiling", tmp_path / "c.npy").subjects[0]
    assert given.ceiling.tolist() == [1, 1, 1] and given.estimated_ceiling is None


def test_folds_match_scikit_learn_with_penalties_chosen_inside():
    features = torch.randn(60, 8)
    responses = features @ torch.randn(8, 5) * torch.logspace(-2, 0, 5) + torch.randn(60, 5)
    alphas = [0.1, 10, 1000]
    subject = cross_validated(features, responses, "--alphas", *alphas)
    for fold in range(5):
        inside = subject.val.folds == fold
        peer = RidgeCV(alphas, alpha_per_target=True).fit(features[~inside], responses[~inside])
        ours = subject.cross_validated[:, :][inside]
        np.testing.assert_allclose(ours, peer.predict(features[inside]), atol=1e-4)


@pytest.mark.parametrize("blend", [0, 1])
@pytest.mark.parametrize("stimuli", [20, 700])  # rotated features; sums, and long folds
def test_folds_and_their_null_score_as_separate_fits_do(stimuli, blend, monkeypatch):
    monkeypatch.setattr(ridge, "_REFITS", 2)
    monkeypatch.setattr(ridge, "_FEW_STIMULI", 999)
    widths = [3, 5] if stimuli > 20 else [3, 30]
    tower = SimpleNamespace(layers=["a"], widths=widths, width=sum(widths))
    features = torch.randn(stimuli, tower.width) / tower.width**0.5
    responses = 5 * features[:, :6] + torch.randn(stimuli, 6)
    split, args = rows_of(responses, np.arange(stimuli) % 5), parse("--folds=5", "--layers=a")
    args.blend = blend
    model = script.Encoder(tower, {"s": 6}).requires_grad_(False)
    ridge.cross_validate(model, subject := Subject("s", split, split, {}), features, args)

    shuffled = torch.from_numpy(ridge._shuffled_responses(split)[:, 1].copy())
    r = scores.score_voxels(subject.cross_validated, split)["r"]
    for measured, found in ((responses, r), (shuffled, subject.null_r[1])):
        plain = torch.empty_like(measured)
        for inside in (split.folds == fold for fold in range(5)):
            others = rows_of(measured).take(~inside)
            ridge.fit_subject(model, Subject("s", others, split, {}), features, args)
            plain[inside] = model.respond("s", features[inside])
        expected = scores.score_voxels(plain, rows_of(measured, split.folds))["r"]
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
def test_a_blend_finds_each_voxels_layer_and_nothing_in_noise():
    """Voxels 0 to 2 follow one part each, and the others none. The last part is wide."""
    tower = SimpleNamespace(layers=["a", "b"], widths=[4, 6, 200], embedding_width=4, width=210)
    parts = [torch.randn(120, width) / width**0.5 for width in tower.widths]
    parts[2] += parts[2][:, :1].clone()
    responses = torch.randn(120, 1000)
    responses[:, :3] += 20 * torch.stack([x[:, 0] for x in parts], dim=1) * torch.tensor([1, 1, 4])
    features, split = torch.cat(parts, dim=1) / 3**0.5, rows_of(responses, np.arange(120) % 5)
    subject, args = Subject("s", split, split, {}), parse("--preset=small")
    model = script.Encoder(tower, {"s": 1000}).requires_grad_(False)
    ridge.cross_validate(model, subject, features, args)
    r, found = assess(subject.cross_validated, responses, split.folds, subject.null_r)
    assert r[:3].min() > 0.95 and abs(r[3:].mean()) < 0.08
    assert np.argmax(list(subject.layer_r.values()), axis=0)[:3].tolist() == [0, 1, 2]
    assert (found.voxels["p"][3:] < 0.05).mean() == pytest.approx(0.05, abs=0.02)

    # A fold's predictions are those of the model that the other folds would give.
    inside = split.folds == 0
    ridge.fit_subject(model, Subject("s", split.take(~inside), split, {}), features, args)
    predicted = model.respond("s", features[inside])
    torch.testing.assert_close(predicted, subject.cross_validated[inside], atol=0.02, rtol=0)


@pytest.mark.parametrize(("signal", "warning"), [(9, "Try --alphas 1 100 1e+06"), (0, "")])
def test_penalties_at_an_end_are_reported_unless_the_voxels_are_noise(capsys, signal, warning):
    features = torch.randn(4000, 2)
    split = rows_of(signal * features + torch.randn(4000, 2))
    model = script.Encoder(FeatureScaler(2), {"s": 2}).requires_grad_(False)
    args = parse("--solver=ridge", "--alphas", 100, 1e6)
    ridge.fit_subject(model, Subject("s", split, split, {}), features, args)
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)


@pytest.mark.parametrize(("stimuli", "width"), [(11, 20), (30, 20), (60, 200)])
def test_the_noise_of_a_small_study_gets_no_advice_on_penalties(capsys, stimuli, width):
    split = rows_of(torch.randn(stimuli, 50))
    model = script.Encoder(FeatureScaler(width), {"s": 50}).requires_grad_(False)
    features = torch.randn(stimuli, width) / width**0.5
    ridge.fit_subject(model, Subject("s", split, split, {}), features, parse("--solver=ridge"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("least", "folds"), [(20, 1), (25, 5), (50, 10)])
def test_too_few_stimuli_get_no_interval(least, folds):
    for stimuli in (least - 1, least):
        _, found = assess(*torch.randn(2, stimuli, 3), np.arange(stimuli) % folds)
        for values in (found.voxels["r_low"], found.voxels["r_high"], found.resampled_r):
            assert (np.isnan(values) == (stimuli < least)).all()
        assert np.isfinite(found.voxels["p"]).all()


def test_the_other_folds_mean_scores_zero_and_not_below():
    responses = torch.randn(100, 50)
    fold_of = np.arange(100) % 5
    means = torch.stack([responses[fold_of != fold].mean(0) for fold in fold_of])
    assert score_voxels(means, responses)["r"].mean() == pytest.approx(-0.19, abs=0.03)
    r, found = assess(means, responses, fold_of)
    assert not r.any() and (found.voxels["p"] == 1).all()


def test_noise_is_significant_one_time_in_twenty_on_a_separate_set():
    _, found = assess(torch.randn(80, 4000), torch.randn(80, 4000).exp())
    assert (found.voxels["p"] < 0.05).mean() == pytest.approx(0.05, abs=0.012)
    assert (found.voxels["q"] < 0.05).sum() <= 1


def test_false_discovery_rates_match_scipy():
    predicted = torch.randn(30, 200)
    _, found = assess(predicted, predicted * torch.rand(200) + torch.randn(30, 200))
    np.testing.assert_allclose(found.voxels["q"], false_discovery_control(found.voxels["p"]))


def test_false_discovery_reference(monkeypatch):
    p = np.array([0.035, 0.001, np.nan, 0.6, 0.025, 0.028])
    monkeypatch.setattr(scores, "upper_tail", lambda *_: p)
    q = assess(torch.randn(9, 6), torch.randn(9, 6) * torch.tensor(p).float())[1].voxels["q"]
    np.testing.assert_allclose(q, [0.04375, 0.005, np.nan, 0.6, 0.04375, 0.04375])


@pytest.mark.parametrize(
    ("stimuli", "width", "voxels"),
    [(200, 20, 4000), (100, 300, 4000), (20, 30, 2000)],
)
@pytest.mark.slow
def test_noise_is_significant_one_time_in_twenty_with_folds(stimuli, width, voxels):
    responses = torch.randn(stimuli, voxels)
    features = torch.randn(stimuli, width) / width**0.5
    subject = cross_validated(features, responses, "--preset", "paper")
    assert (ridge.null_of_mean_r([subject]) is None) == (stimuli >= 50)
    _, found = assess(subject.cross_validated, responses, subject.val.folds, subject.null_r)
    assert (found.voxels["p"] < 0.05).mean() == pytest.approx(0.05, abs=0.015)
    assert (found.voxels["q"] < 0.05).sum() <= 1


@pytest.mark.slow
def test_a_lone_voxel_with_signal_is_found_among_thousands_with_folds():
    features = torch.randn(100, 3)
    responses = torch.randn(100, 3000)
    responses[:, 7] += 5 * features[:, 0]
    subject = cross_validated(features, responses)
    _, found = assess(subject.cross_validated, responses, subject.val.folds, subject.null_r)
    assert found.voxels["q"][7] < 0.05  # the refits alone would give 0.6


@pytest.mark.parametrize("stimuli", [150, 1200])  # in groups
@pytest.mark.slow
def test_intervals_cover_the_true_r(stimuli):
    predicted = torch.randn(stimuli, 2500)
    _, found = assess(predicted, 0.4 * predicted + 0.84**0.5 * torch.randn_like(predicted))
    covers = (found.voxels["r_low"] < 0.4) & (found.voxels["r_high"] > 0.4)
    assert covers.mean() == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("signal", [0, 0.5])
@pytest.mark.slow
def test_intervals_from_folds_cover_the_r_on_new_stimuli(signal):
    features = torch.randn(4100, 20) / 20**0.5
    responses = signal * features @ torch.randn(20, 1000) + torch.randn(4100, 1000)
    x, y = features[:100], responses[:100]
    subject = cross_validated(x, y)
    _, found = assess(subject.cross_validated, y, subject.val.folds, subject.null_r)

    solver = ridge.Ridge(x, [y.numpy()], subject.val, parse("--solver=ridge"))
    fits = [solver.fit(subject.val.folds != fold) for fold in range(5)]
    on_new = [score_voxels(fit.predict(features[100:]), responses[100:])["r"] for fit in fits]
    r = np.mean(on_new, axis=0)
    covers = (found.voxels["r_low"] < r) & (r < found.voxels["r_high"])
    assert covers.mean() == pytest.approx(0.95, abs=0.03)


def test_the_bootstrap_matches_a_plain_loop(monkeypatch):
    monkeypatch.setattr(scores, "_RESAMPLES", 50)
    monkeypatch.setattr(scores, "_BLOCK", 60)  # two voxels a block
    predicted, noise = torch.randn(2, 30, 5)
    measured = 100 + predicted + noise
    measured[:, 2] = np.nan
    _, found = assess(predicted, measured)
    rows = torch.randint(30, (50, 30), generator=torch.Generator().manual_seed(0))
    plain = np.array([score_voxels(predicted[each], measured[each])["r"] for each in rows])
    np.testing.assert_allclose(found.voxels["r_low"], np.percentile(plain, 2.5, 0), atol=1e-5)
    np.testing.assert_allclose(found.resampled_r[0], np.nanmean(plain, 1), atol=1e-5)
    assert np.isnan(found.voxels["q"]).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("seed", range(5))
def test_a_permutation_keeps_every_stimulus_in_its_fold(seed):
    fold_of = np.random.default_rng(seed).integers(4, size=40)
    rows = rows_of(torch.ones(40, 1))
    order = rows.shuffled(np.random.default_rng(seed), fold_of)
    assert sorted(order) == list(range(40)) != list(order) and (fold_of[order] == fold_of).all()


def test_sign_flips_match_counting():
    assert sign_flip_p(np.array([1.0, 2, 3, 4])) == pytest.approx(2 / 16, abs=0.01)
    assert sign_flip_p(np.array([-1.0, 2, 3, 4])) == pytest.approx(4 / 16, abs=0.01)
    assert sign_flip_p(np.zeros(9)) == 1


@pytest.mark.parametrize("mean", [0.3, 1, 5])
def test_widened_sign_flips_match_counting_t_statistics(mean):
    gains = mean + np.array([-0.8, -0.5, -0.1, 0.2, 0.5, 0.7])
    flipped = np.array(list(itertools.product([1, -1], repeat=6))) * gains
    t = np.abs(flipped.mean(1)) / flipped.std(1)
    assert sign_flip_p(gains, 2**0.5) == pytest.approx(np.mean(t >= t[0] / 2**0.5), abs=0.015)


def test_only_a_tag_that_stands_out_among_all_is_listed():
    tags = {image: ["photo", "Red_car" if image < 5 else "sky"] for image in range(20)}
    tags[0] = ["photo", "Red_car", "rare"]
    tags[1] = ["photo", "red car"]
    (found,) = BankTags(tags).over_represented([0, 1, 2, 19, 99])
    # Three or four of five red cars in a draw of four: (10 * 15 + 5) / 4845. No other tag can.
    assert found == ("Red_car", 3, 4, 5, 20, pytest.approx(155 / 4845, abs=0.01))


@pytest.mark.slow
def test_random_images_have_a_tag_one_time_in_twenty():
    rng = np.random.default_rng(1)
    has_tag = rng.random((500, 80)) < 0.5 / np.arange(1, 81) ** 0.7
    bank = BankTags({image: list(map(str, *row.nonzero())) for image, row in enumerate(has_tag)})
    found = [bank.over_represented(rng.choice(500, 9, replace=False)) for _ in range(2000)]
    assert np.mean([bool(tags) for tags in found]) == pytest.approx(0.05, abs=0.02)


def test_scores_reference():
    inputs, expected, tolerance = vector("neural", "metrics")
    ceiling = np.array(inputs["noise_ceiling"])
    found = score_voxels(double(inputs["prediction"]), double(inputs["target"]), ceiling)
    for ours, theirs in (("r", "pearson_r"), ("r2", "r2"), ("score", "score")):
        assert found[ours] == near(expected[theirs], tolerance)
    assert finite_mean(found["score"]) == pytest.approx(expected["mean_score"], **tolerance)


def test_unusable_voxels_score_nan_and_a_flat_prediction_scores_zero():
    predicted, measured = torch.randn(2, 9, 4)
    measured[:, 0], measured[2, 1], predicted[:, 2], predicted[:, 3] = 0.1, np.inf, np.nan, 1
    for values in score_voxels(predicted, measured, np.ones(4)).values():
        assert np.isnan(values).tolist() == [True, True, True, False]
    assert score_voxels(predicted, measured)["r"][3] == 0


@pytest.mark.parametrize("r2, is_enough", [(0.04, True), (-0.04, False)])
def test_a_small_r_counts_as_learned_if_most_voxels_beat_their_mean(r2, is_enough):
    passed = []
    run = SimpleNamespace(
        draw_baseline=lambda *_: None,
        compare=lambda name, value, baseline, _: passed.append(value > baseline),
    )
    found = SimpleNamespace(voxels={"r": np.linspace(0.1, 0.3, 2000), "r2": np.full(2000, r2)})
    compare_with_chance(run, [found], {"r": 0.2, "images": 50}, null=None)
    assert all(passed) == is_enough
