"""Noise that is related in runs or in time scores at chance, and nothing trained on is scored."""

import functools
import shutil

import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from tests import helpers
from tests.helpers import assert_same_run, column
from tests.methods.neural import files
from tests.methods.neural.helpers import read, table
from tests.methods.neural.series import ROWS, RUNS, noise, write_study

run = functools.partial(helpers.run, "train_neural.py")
RIDGE = ["--solver", "ridge", "--val_share", 0.1]
FOLDS = ["--folds", 5]
ADAMW = ["--epochs", 3, "--eval_every", 3, "--lr_init", 0.1, "--workers", 0]
SMALL = ["--preset", "tiny", "--image_size", 32, "--grid", 1]


def scores(folder):
    return dict(np.load(folder / "scores/subj01/voxels.npz"))


@pytest.mark.parametrize("how", ["folds", "held out", "separate"])
@pytest.mark.parametrize("kind", ["independent", "ar", "smooth", "sessions"])
@pytest.mark.slow
def test_noise_is_significant_one_time_in_twenty(tmp_path, kind, how):
    train, val = write_study(tmp_path, kind)
    flags = {"folds": [], "held out": RIDGE, "separate": val}[how]
    said = run(*train, *flags, "--out_dir", tmp_path / "run").stdout
    assert ("time series" in said) == (kind in ("ar", "smooth"))
    found = scores(tmp_path / "run")
    assert abs(found["r"].mean()) < 0.06 and (found["q"] <= 0.05).sum() <= 2
    assert (found["p"] < 0.05).mean() == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize("kind", ["ar", "sessions", "categories"])
@pytest.mark.slow
def test_a_true_signal_is_found(tmp_path, kind):
    train, _ = write_study(tmp_path, kind, signal=1, voxels=100)
    run(*train, *FOLDS, "--out_dir", tmp_path / "run")
    found = scores(tmp_path / "run")
    assert found["r"].mean() > 0.45 and (found["q"] <= 0.05).mean() > 0.7


@pytest.mark.slow
def test_offsets_are_at_chance_where_each_run_has_one_category(tmp_path):
    train, _ = write_study(tmp_path, "categories")
    assert "vary mostly between" in run(*train, *FOLDS, "--out_dir", tmp_path / "run").stdout
    found = scores(tmp_path / "run")
    assert abs(found["r"].mean()) < 0.06
    assert (found["p"] < 0.05).mean() == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize("source", ["ids", "list", "column", "matrix"])
def test_runs_are_read_from_any_source_and_leave_no_ceiling(tmp_path, monkeypatch, source):
    """Each stimulus is shown twice in a row."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    np.save("x.npy", rng.normal(size=(ROWS // 2, 5)).repeat(2, axis=0))
    np.save("y.npy", responses := noise("sessions", rng, 30))
    np.savetxt("runs.txt", RUNS)
    ids = np.column_stack([np.arange(ROWS) // 2, RUNS])
    save = functools.partial(np.savetxt, delimiter=",", comments="")
    save("ids.csv", ids, "%d", header="image_id,run")
    save("other.csv", ids, "%d", header="image_id,day")
    save("y.csv", np.hstack([ids, responses]), "%g", header="image_id,session" + ",v" * 30)
    flags = {
        "ids": ["--stimulus_ids", "ids.csv"],
        "list": ["--groups", "runs.txt"],
        "column": ["--stimulus_ids", "other.csv", "--groups", "other.csv:day"],
        "matrix": ["--responses", "y.csv"],
    }[source]
    flags = ["--features", "x.npy", "--responses", "y.npy", *flags]
    (subject,) = read(*flags).subjects
    assert subject.estimated_ceiling.mean() < 0.06 and subject.val.responses.shape == (20, 30)
    assert not set(subject.train.groups) & set(subject.val.groups)
    assert read(*flags, "--groups", "none").subjects[0].estimated_ceiling.mean() > 0.35
    np.savetxt("runs.txt", RUNS[1:])
    with pytest.raises(UserError, match="399 rows, and the responses have 400"):
        read(*flags, "--groups", "runs.txt")


def test_folds_in_time_are_contiguous_and_have_gaps(tmp_path):
    train, _ = write_study(tmp_path, "ar", voxels=20)
    val = read(*train, *FOLDS).subjects[0].val
    assert val.folds.tolist() == (np.arange(ROWS) // 80).tolist() and 6 <= val.gap <= 12
    left_out = np.flatnonzero(~val.apart_from(val.folds == 1))
    assert left_out.tolist() == list(range(80 - val.gap, 160 + val.gap))
    (subject,) = read(*train).subjects
    assert (subject.train.images.max(), subject.val.images.min()) == (359 - val.gap, 360)
    assert read(*train, "--groups", "none").subjects[0].val.images.min() < 100


@pytest.mark.parametrize(("kind", "signal"), [("independent", 0), ("smooth", 0), ("smooth", 3)])
@pytest.mark.slow
def test_a_comparison_in_folds_finds_only_a_true_difference(tmp_path, kind, signal):
    train, _ = write_study(tmp_path, kind, signal, voxels=400)
    np.savetxt(tmp_path / "regions.txt", 1 + np.arange(400))
    flags = [*train, *RIDGE, "--folds", 5, "--regions", tmp_path / "regions.txt"]
    run(*flags, "--out_dir", tmp_path / "a")
    np.save(tmp_path / "x.npy", np.load(tmp_path / "x.npy")[::-1])
    run(*flags, "--out_dir", tmp_path / "b")
    compare = ["--mode", "compare", "--checkpoint", tmp_path / "a", "--output", tmp_path]
    run(*compare, "--against", tmp_path / "b")
    rows = table(tmp_path / "comparison.csv")
    covering = np.mean([float(row["r_low"]) < 0 < float(row["r_high"]) for row in rows])
    significant = np.mean([float(row["p"]) < 0.05 for row in rows])
    if signal:
        assert covering < 0.1 and significant > 0.8
    else:
        assert covering > 0.92 and significant < (0.1 if kind == "smooth" else 0.06)


@pytest.mark.slow
def test_a_comparison_of_two_useless_models_in_time_resamples_blocks(tmp_path):
    train, val = write_study(tmp_path, "smooth", voxels=200)
    np.savetxt(tmp_path / "regions.txt", 1 + np.arange(200))
    flags = [*train, *val, *RIDGE, "--regions", tmp_path / "regions.txt", "--alphas", 1e4]
    run(*flags, "--out_dir", tmp_path / "a")
    for name in ("x.npy", "val_x.npy"):
        np.save(tmp_path / name, np.load(tmp_path / name)[::-1])
    run(*flags, "--out_dir", tmp_path / "b")
    compare = ["--mode", "compare", "--checkpoint", tmp_path / "a", "--output", tmp_path]
    run(*compare, "--against", tmp_path / "b")
    rows = table(tmp_path / "comparison.csv")
    assert np.mean([float(row["r_low"]) < 0 < float(row["r_high"]) for row in rows]) > 0.88
    assert np.mean([float(row["p"]) < 0.05 for row in rows]) < 0.1
    run(*flags, "--groups", "none", "--out_dir", tmp_path / "c")
    assert "different blocks" in run(*compare, "--against", tmp_path / "c", code=2).stderr


@pytest.mark.slow
def test_the_frames_of_a_film_score_at_chance_and_resume_and_eval_agree(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "film").mkdir()
    for number, pixels in enumerate(128 + 30 * noise("smooth", rng, 12, 200)):
        frame = Image.fromarray(pixels.astype(np.uint8).reshape(2, 2, 3))
        frame.save(tmp_path / f"film/{number:03}.png")
    np.save(tmp_path / "y.npy", noise("smooth", rng, 300, 200))
    flags = ["--images", tmp_path / "film", "--responses", tmp_path / "y.npy", *SMALL]
    run(*flags, *FOLDS, "--groups", "none", "--out_dir", tmp_path / "leaky")
    run(*flags, *FOLDS, "--out_dir", tmp_path / "ridge")
    assert (
        column(tmp_path / "leaky", "val/r")[-1]
        > 0.5
        > 0.1
        > column(tmp_path / "ridge", "val/r")[-1]
    )

    run(*flags, *ADAMW, "--out_dir", tmp_path / "whole")
    run(*flags, *ADAMW, "--out_dir", tmp_path / "cut", "--stop_after", 4)
    run("--resume", tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    metrics = run("--mode", "eval", "--checkpoint", tmp_path / "cut").metrics
    assert abs(metrics["val/r"]) < 0.1
    assert metrics["val/r"] == pytest.approx(column(tmp_path / "cut", "val/r")[-1])


@pytest.mark.slow
def test_one_run_has_one_score(tmp_path):
    """The first epoch is the best."""
    train, _ = write_study(tmp_path, "independent", signal=1, voxels=10)
    folder = tmp_path / "run"
    rates = ["--lr_decay", 1000, "--lr_init", 0.02]
    run(*train, *ADAMW, *rates, "--eval_every", 1, "--out_dir", folder)
    *_, best, _, last = column(folder, "val/r")
    assert best > last + 0.05
    assert run("--mode", "eval", "--checkpoint", folder).metrics["val/r"] == pytest.approx(last)
    assert scores(folder)["r"].mean() == pytest.approx(last)


# ------------------------------------------------------------------------- folders and overlap


def write_folders(root, **stimuli):
    for folder, numbers in stimuli.items():
        files.write_images(root / "images/a" / folder, numbers)
    numbers = [number for each in stimuli.values() for number in each]
    names = [f"a/{folder}/img{number}" for folder in stimuli for number in stimuli[folder]]
    (root / "ids.txt").write_text("\n".join(names))
    np.save(root / "y.npy", files.responses(numbers))
    flags = ["--images", root / "images", "--responses", root / "y.npy"]
    return [*flags, "--stimulus_ids", root / "ids.txt"]


@pytest.mark.parametrize("solver", [RIDGE, ADAMW])
@pytest.mark.slow
def test_split_folders_are_never_trained_on_and_test_is_scored_once(tmp_path, solver):
    flags = write_folders(tmp_path, train=range(42), val=range(40, 50), test=range(50, 57))
    run(*flags, *SMALL, *solver, "--out_dir", tmp_path / "run")
    facts = helpers.newest(tmp_path / "run")["about"]["subjects"]["subj01"]
    assert len(facts["trained_on"]) == 40 and column(tmp_path / "run", "val/images")[-1] == 10
    assert column(tmp_path / "run", "test/images") == [7]


@pytest.mark.parametrize(("folds", "scored"), [([], 10), (FOLDS, 40)])
def test_a_val_folder_takes_the_place_of_folds_that_nobody_asked_for(tmp_path, folds, scored):
    flags = write_folders(tmp_path, train=range(40), val=range(40, 50))
    (subject,) = read(*flags, "--preset", "small", *folds).subjects
    assert len(subject.val.images) == scored and (subject.val.folds is None) == (not folds)


def test_a_pattern_keeps_groups_on_one_side(tmp_path):
    flags = write_folders(tmp_path, all=range(10, 90))
    study = read(*flags, "--group_by", r"img\d")
    sides = (study.subjects[0].train, study.subjects[0].val)
    train, val = ({study.stimuli.names[i].name[3] for i in each.images} for each in sides)
    assert len(train) == 6 and len(val) == 2 and not train & val


def test_a_scored_stimulus_leaves_training(tmp_path):
    train, val = files.write_plain(tmp_path)
    shutil.copy(tmp_path / "images/img7.png", tmp_path / "val_images/img100.png")
    for flags, count in (([], 49), (["--allow_overlap"], 50)):
        (subject,) = read(*train, *val, *flags).subjects
        assert (len(subject.train.images), len(subject.val.images)) == (count, 11)


@pytest.mark.slow
def test_eval_leaves_out_what_was_trained_on_and_an_export_knows_it_too(tmp_path):
    train, _ = write_study(tmp_path, "independent", voxels=5)
    run(*train, *RIDGE, "--out_dir", tmp_path / "run")
    run("--mode", "export", "--checkpoint", tmp_path / "run", "--output", tmp_path / "a.chkpt")
    flags = ["--mode", "eval", "--val_features", train[1], "--val_responses", train[3]]
    for path in (tmp_path / "run", tmp_path / "a.chkpt"):
        result = run(*flags, "--checkpoint", path)
        assert result.metrics["val/images"] == 40 and "trained on 360 of" in result.text
    assert run(*flags, "--checkpoint", path, "--allow_overlap").metrics["val/images"] == 400


@pytest.mark.slow
def test_too_many_unreadable_scored_images_stop_a_run(tmp_path):
    train, val = files.write_plain(tmp_path)
    for number in range(100, 104):
        (tmp_path / f"val_images/img{number}.png").write_bytes(b"")
    flags = [*train, *val, *SMALL, *RIDGE, "--max_bad_share", 0.1, "--out_dir", tmp_path / "run"]
    assert "4 of 11 files" in run(*flags, code=2).stderr
