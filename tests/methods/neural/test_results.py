"""From a lab's files to scores, maps, comparisons and words, through the command line."""

import functools
import shutil

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import train_neural as script
from common.errors import UserError
from tests import helpers
from tests.helpers import assert_same_run, column
from tests.methods.neural import files
from tests.methods.neural.helpers import table
from tests.methods.neural.test_formats import AFFINE, nifti

pytestmark = pytest.mark.slow
run = functools.partial(helpers.run, "train_neural.py")
FOLDS = ["--folds", 5]
SHAPE = (3, 4, 5)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """80 stimuli, shown twice. Region 1 (z < 2) follows their features, and region 2 is noise.
    The mask leaves out x = 0. half.npy has half of the features."""
    root = tmp_path_factory.mktemp("lab")
    rng = np.random.default_rng(0)
    features = 500 + 30 * rng.normal(size=(80, 6)).repeat(2, axis=0)
    regions = np.broadcast_to([1, 1, 2, 2, 2], SHAPE)
    weights = rng.normal(size=(*SHAPE, 6)) * (regions == 1)[..., None]
    signal = weights @ (features.T - 500) / 30
    nifti(root / "betas.nii.gz", 7 + signal + rng.normal(size=signal.shape))
    nifti(root / "mask.nii.gz", np.indices(SHAPE)[0])
    nifti(root / "atlas.nii.gz", regions)
    np.save(root / "features.npy", features)
    np.save(root / "half.npy", features[:, :3])
    np.save(root / "signal.npy", 7 + signal[1:].reshape(40, 160).T)
    return root


def data(lab, features="features.npy"):
    return [
        *("--features", lab / features, "--responses", lab / "betas.nii.gz"),
        *("--mask", lab / "mask.nii.gz", "--regions", lab / "atlas.nii.gz"),
    ]


@pytest.fixture(scope="module")
def folded(lab):
    assert "--preset small" in run(*data(lab), "--out_dir", lab / "folded").stdout
    return lab / "folded"


def compare(first, second, output, code=0):
    flags = ["--checkpoint", first, "--against", second, "--output", output]
    result = run("--mode", "compare", *flags, code=code)
    return result.stderr if code else table(output / "comparison.csv")


def test_scores_go_back_into_the_volume(folded):
    assert column(folded, "val/images") == [80] and column(folded, "val/score")[-1] > 30
    image = nibabel.load(folded / "scores/subj01/r.nii.gz")
    r = image.get_fdata()
    np.testing.assert_allclose(image.affine, AFFINE)
    assert np.isnan(r[0]).all() and r[1:, :, :2].min() > 0.6 > 0.4 > r[1:, :, 2:].max()
    for row in table(folded / "scores/subj01/voxels.csv"):
        assert float(row["r"]) == pytest.approx(r[tuple(int(row[x]) for x in "xyz")], abs=1e-6)
        assert float(row["r_low"]) < float(row["r"]) < float(row["r_high"])
        assert 0 < float(row["p"]) <= float(row["q"]) <= 1
    whole, driven, noise = table(folded / "scores/subj01/regions.csv")
    for end in ("r_low", "r_high"):
        assert column(folded, f"val/{end}") == [pytest.approx(float(whole[end]), abs=1e-6)]
    assert driven["significant"] == "16" and int(noise["significant"]) <= 2
    assert float(noise["r_high"]) < 0.1 and float(driven["r_low"]) > 0.8
    report = (folded / "report.html").read_text()
    assert "line of sight" in report and "ceiling allows a mean r of 0." in report
    assert f"{16 + int(noise['significant'])} of 40 voxels are significant" in report


def test_the_stored_model_is_fitted_on_all_and_takes_features(lab, folded, tmp_path):
    features = np.load(lab / "features.npy")
    predicted = script.load(folded).predict(features)
    assert np.abs(predicted - np.load(lab / "signal.npy")).mean() < 0.2
    assert len(helpers.newest(folded)["about"]["subjects"]["subj01"]["trained_on"]) == 80
    with pytest.raises(UserError, match="features, and no images"):
        script.load(folded).predict(["a.png"])

    using = ["--checkpoint", folded, "--output", tmp_path]
    run("--mode", "predict", *using, "--input", lab / "features.npy")
    np.testing.assert_allclose(np.load(tmp_path / "subj01.npy"), predicted, atol=1e-5)
    run("--mode", "export", *using)
    exported = script.load(tmp_path / "subj01.chkpt")
    np.testing.assert_allclose(exported.predict(torch.tensor(features)), predicted, atol=1e-3)


def test_what_a_model_of_features_cannot_do_is_refused(lab, folded, tmp_path):
    using = ["--checkpoint", folded, "--output", tmp_path]
    said = run("--mode", "predict", *using, "--input", lab / "half.npy", code=2).stderr
    assert "(stimuli, 6) features" in said
    said = run("--mode", "interpret", *using, "--bank", lab, code=2).stderr
    assert "needs a backbone" in said
    again = ["--val_features", lab / "features.npy", "--val_responses", lab / "betas.nii.gz"]
    assert "was trained on 80 of" in run("--mode", "eval", *using, *again, code=2).stderr


def test_eval_repeats_the_folds_and_keeps_a_users_map(folded, tmp_path):
    flags = ["--mode", "eval", "--checkpoint", folded, "--output", tmp_path]
    for _ in range(2):
        assert run(*flags).metrics["val/r"] == pytest.approx(column(folded, "val/r")[-1])
    assert table(tmp_path / "subj01/regions.csv") == table(folded / "scores/subj01/regions.csv")
    nifti(tmp_path / "subj01/r.nii.gz", np.ones(SHAPE))
    assert "r.nii.gz exists" in run(*flags, code=2).stderr


def test_eval_on_other_files_checks_their_space_and_says_what_it_cannot(lab, folded, tmp_path):
    shutil.copytree(folded / "scores", tmp_path / "scores")
    flags = ["--mode", "eval", "--checkpoint", folded, "--output", tmp_path / "scores"]
    assert "own set or folds" in run(*flags, "--folds", 3, code=2).stderr
    np.save(tmp_path / "x.npy", np.load(lab / "features.npy") + 1)
    flags += ["--val_features", tmp_path / "x.npy", "--val_responses"]
    run(*flags, lab / "betas.nii.gz")  # it may replace the maps that training wrote

    mask = nifti(tmp_path / "mask.nii", np.indices(SHAPE)[0] < 2)  # as many voxels, elsewhere
    assert "lie elsewhere" in run(*flags, lab / "betas.nii.gz", "--mask", mask, code=2).stderr
    (tmp_path / "ids.txt").write_text("\n".join(f"s{row}" for row in range(160)))
    flags += [lab / "signal.npy", "--val_stimulus_ids", tmp_path / "ids.txt"]
    assert "--allow_overlap scores" in run(*flags, code=2).stderr
    assert "is not from this evaluation" in run(*flags, "--allow_overlap").stderr


def test_two_ranks_give_the_same_folds(lab, folded, tmp_path):
    run(*data(lab), *FOLDS, "--nproc", 2, "--out_dir", tmp_path)
    name = "scores/subj01/voxels.csv"
    assert table(tmp_path / name) == table(folded / name)


def test_adamw_on_features_resumes_exactly_and_only_on_the_same_features(lab, tmp_path):
    features = np.load(lab / "features.npy")
    np.save(tmp_path / "x.npy", features)
    flags = [*data(lab, tmp_path / "x.npy"), "--epochs", 4, "--lr_init", 0.2]
    flags += ["--batch_size", 8, "--workers", 0]
    run(*flags, "--out_dir", tmp_path / "whole")
    assert column(tmp_path / "whole", "val/r")[-1] > 0.25
    assert column(tmp_path / "whole", "val/r2")[-1] > -0.5  # though the responses lie around 7
    run(*flags, "--out_dir", tmp_path / "cut", "--stop_after", 13)
    np.save(tmp_path / "x.npy", features + 1)
    assert "checksum" in run("--resume", tmp_path / "cut", code=2).stderr
    np.save(tmp_path / "x.npy", features)
    run("--resume", tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_run_does_not_differ_from_itself(folded, tmp_path):
    for row in compare(folded, folded, tmp_path):
        assert not any(float(row[name]) for name in ("r_difference", "r_low", "r_high"))
        assert float(row["p"]) == 1


def test_a_comparison_finds_the_region_where_features_help(lab, folded, tmp_path):
    run(*data(lab, "half.npy"), *FOLDS, "--out_dir", tmp_path / "half")
    _, driven, noise = compare(folded, tmp_path / "half", tmp_path / "out")
    assert float(driven["r_low"]) > 0.1 and float(driven["p"]) < 0.001
    assert float(noise["r_low"]) < 0 < float(noise["r_high"]) and float(noise["p"]) > 0.05
    assert "is higher in" in (tmp_path / "out/report.html").read_text()
    assert "report.html exists" in compare(folded, folded, folded, code=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--val_share", 0.1], "different stimuli"),
        (["--folds", 4], "different folds"),
        (["--folds", 5, "--responses", "signal.npy"], "different responses"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(lab, folded, tmp_path, flags, message):
    run(*data(lab), *flags, "--out_dir", tmp_path / "other", cwd=lab)
    assert message in compare(folded, tmp_path / "other", tmp_path / "out", code=2)


def test_interpret_names_the_colour_that_a_region_prefers(tmp_path):
    train, val = files.write_plain(tmp_path)
    (tmp_path / "regions.txt").write_text("warm\n0\n0\n0\n0\n0\n")  # red less green
    flags = [*train, *val, "--regions", tmp_path / "regions.txt", "--preset", "tiny", "--grid", 1]
    run(*flags, "--solver", "ridge", "--out_dir", tmp_path / "run")
    bank = tmp_path / "images"
    flags = ["--mode", "interpret", "--checkpoint", tmp_path / "run", "--bank", bank]
    tags = {n: ["<i>red", "green", "blue"][files.colour(n).argmax()] for n in range(50)}

    lines = [f'{{"path": "img{n}.png", "tags": {{"{tag}": 0.9}}}}\n' for n, tag in tags.items()]
    (tmp_path / "predicted.jsonl").write_text("".join(lines))
    run(*flags, "--bank_tags", tmp_path / "predicted.jsonl", "--output", tmp_path / "table")
    for number, tag in tags.items():
        (bank / f"img{number}.txt").write_text(f"{tag}, flat")
    run(*flags, "--output", tmp_path / "sidecars")

    rows = table(tmp_path / "table/subj01/top_tags.csv")
    assert rows == table(tmp_path / "sidecars/subj01/top_tags.csv")
    first = next(row for row in rows if row["target"] == "region warm")
    assert first["tag"] == "<i>red" and int(first["count_in_top"]) >= 7
    assert int(first["count_in_bank"]) == list(tags.values()).count("<i>red")
    assert "&lt;i&gt;red: " in (tmp_path / "table/report.html").read_text()


# ------------------------------------------------------------------------------------ real data


@pytest.mark.parametrize("form", ["mat", "npy"])
def test_pixels_predict_human_v1(real_data, tmp_path, form):
    folder = real_data / "fmri_miyawaki10"
    both = folder / "V1_mean_figure.mat"
    flags = ["--features", f"{both}:I2", "--responses", f"{both}:R2"]
    if form == "npy":
        paths = sorted((folder / "images").iterdir())
        pixels = [np.asarray(Image.open(path).convert("L"))[::12, ::12].ravel() for path in paths]
        np.save(tmp_path / "pixels.npy", pixels)
        flags = ["--features", tmp_path / "pixels.npy", "--images", folder / "images"]
        flags += ["--responses", folder / "responses.npy"]
        flags += ["--stimulus_ids", folder / "stimulus_ids.txt"]
    assert "learned nothing" not in run(*flags, *FOLDS, "--out_dir", tmp_path / "run").stderr
    r, null, spread = (column(tmp_path / "run", f"val/r{x}")[-1] for x in ("", "_null", "_null_sd"))
    assert r > 0.3 and r > null + 4 * spread
