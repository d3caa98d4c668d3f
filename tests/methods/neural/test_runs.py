"""train_neural.py, through its command line."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import RidgeCV

import train_neural as script
from common import checkpoint
from common.backbones import CLIP, create_timm_model
from common.data import outputs
from common.errors import UserError
from common.methods.neural.data import Study
from tests import helpers
from tests.helpers import assert_same_run, column, newest
from tests.methods.neural import files
from tests.methods.neural.helpers import parse, table

run = functools.partial(helpers.run, "train_neural.py")
SMALL = ["--preset", "tiny", "--image_size", 32, "--grid", 1, "--batch_size", 8]
RIDGE = [*SMALL, "--solver", "ridge"]
ADAMW = [*SMALL, "--epochs", 3, "--log_every", 1, "--lr_init", 0.05]
BAD = [False, True, False, False, True, False]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One voxel has a NaN, one is constant, and all are far from z-scores."""
    root = tmp_path_factory.mktemp("study")
    train, val = files.write_plain(root)
    for name in ("val_responses.npy", "responses.npy"):
        responses = 10 * np.load(root / name) + 50
        np.save(root / name, responses)
    responses[5, 1], responses[:, 4] = np.nan, 3
    np.save(root / "responses.npy", responses)
    (root / "regions.txt").write_text("<b>/../red\n<b>/../red\n0\n=V2\nempty\n0\n")
    np.save(root / "ceiling.npy", np.ones(6))
    extras = ["--regions", root / "regions.txt", "--noise_ceiling", root / "ceiling.npy"]
    return root, [*train, *val, *extras]


@pytest.fixture(scope="module")
def ridge(study):
    root, data = study
    result = run(*data, *RIDGE, "--out_dir", root / "ridge")
    assert "2 constant or NaN voxels" in result.stderr
    assert "--mode interpret --checkpoint" in result.stdout.splitlines()[-1]
    return root / "ridge"


@pytest.fixture(scope="module")
def adamw(study):
    root, data = study
    run(*data, *ADAMW, "--backbone", "test_resnet", "--out_dir", root / "adamw")
    return root / "adamw"


def test_scores_are_saved_for_voxels_and_regions(ridge):
    assert column(ridge, "val/r")[-1] > 0.9 and column(ridge, "val/voxels") == [4]
    with np.load(ridge / "scores/subj01/voxels.npz") as scores:
        assert set(scores) == {"r", "r2", "r_shuffled", "score", "alpha", "r_low", "r_high", *"pq"}
        for name, values in scores.items():  # 11 stimuli are too few for an interval
            assert np.isnan(values).tolist() == ([True] * 6 if name in ("r_low", "r_high") else BAD)
        r = scores["r"]
    assert np.nanmean(r) == pytest.approx(column(ridge, "val/r")[-1])
    assert [row["r"] == "nan" for row in table(ridge / "scores/subj01/voxels.csv")] == BAD
    regions = table(ridge / "scores/subj01/regions.csv")
    assert [row["region"] for row in regions] == ["all", "<b>/../red", "'=V2", "empty"]
    assert float(regions[1]["r_mean"]) == pytest.approx(r[0], abs=1e-6)
    report = (ridge / "report.html").read_text()
    assert "Distribution of r" in report and "&lt;b&gt;" in report and "<b>/" not in report
    assert "<td>=V2<td>1<td>1" in report and "50 training and 11 held-out stimuli" in report
    assert column(ridge, "val/r_low") == [None] and regions[0]["r_low"] == "nan"


@pytest.mark.slow
def test_resume_is_exact(study, adamw, tmp_path):
    run(*study[1], *ADAMW, "--stop_after", 9, "--save_loc", tmp_path, "--exp_name", "s{}")
    run("--resume", 1, "--save_loc", tmp_path, "--exp_name", "s{}", "--workers", 1)
    assert_same_run(adamw, tmp_path / "s1")


@pytest.mark.slow
def test_curves_have_baselines_and_adamws_start_at_step_0(ridge, adamw):
    for folder, first in ((ridge, 1), (adamw, 0)):
        assert helpers.read_rows(folder)[0]["step"] == first
        assert {"val/r", "val/r2", "val/score"} <= set(newest(folder)["progress"]["baselines"])


@pytest.mark.slow
def test_a_sharded_optimizer_resumes_and_matches(study, adamw, tmp_path):
    flags = [*study[1], *ADAMW, "--nproc", 2, "--shard_optimizer", "--out_dir", tmp_path]
    assert "no effect" not in run(*flags, "--stop_after", 9).text
    run(*flags)
    assert column(tmp_path, "loss") == pytest.approx(column(adamw, "loss"), rel=1e-4)


@pytest.mark.slow
def test_a_run_does_not_replace_a_users_scores(study, tmp_path):
    path = tmp_path / "scores/subj01/regions.csv"
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert "regions.csv" in run(*study[1], *RIDGE, "--out_dir", tmp_path, code=2).stderr


@pytest.mark.parametrize("mode", ["predict --input", "interpret --bank"])
@pytest.mark.slow
def test_a_cut_cache_is_completed_and_none_is_needed(study, ridge, tmp_path, mode):
    images = shutil.copytree(study[0] / "images", tmp_path / "images")
    (images / "img3.png").write_bytes(b"")
    flags = ["--checkpoint", ridge, "--mode", *mode.split(), images, "--cache_dir"]
    (tmp_path / "file").write_text("in the cache's place")
    said = run(*flags, tmp_path / "file", "--output", tmp_path / "whole").stderr
    assert said.count("Set --cache_dir") == 1

    flags += [tmp_path / "cache", "--output", tmp_path / "stopped"]
    run(*flags)
    (entry,) = tmp_path.glob("cache/*")
    entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])  # as a kill leaves it
    shutil.rmtree(tmp_path / "stopped")
    assert "23 of 50 rows are cached" in run(*flags).text
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")
    if "predict" in mode:
        is_blank = np.isnan(np.load(tmp_path / "whole/subj01.npy")).all(1)
        assert np.flatnonzero(is_blank).tolist() == [3]


@pytest.mark.slow
def test_predictions_are_in_the_users_units(study, ridge, tmp_path):
    images = study[0] / "val_images"
    run("--mode", "predict", "--checkpoint", ridge, "--input", images, "--output", tmp_path)
    predicted, measured = np.load(tmp_path / "subj01.npy"), np.load(study[0] / "val_responses.npy")
    assert np.isnan(predicted).all(0).tolist() == BAD
    r2 = np.nanmean(1 - ((predicted - measured) ** 2).mean(0) / measured.var(0))
    assert r2 > 0.5 and r2 == pytest.approx(column(ridge, "val/r2")[-1], abs=1e-4)
    assert table(tmp_path / "subj01.images.csv")[1]["image"] == str(images / "img101.png")
    np.testing.assert_array_equal(script.load(ridge).predict(sorted(images.iterdir())), predicted)


@pytest.mark.slow
def test_load_takes_images_in_memory_and_leaves_no_trace(
    study, ridge, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    random_state = torch.get_rng_state()
    encoder = script.load(ridge / "best.pt")
    path, pixels = study[0] / "images/img0.png", files.pixels(0)
    images = [path, Image.open(path), pixels, torch.tensor(pixels).permute(2, 0, 1)]
    responses = encoder.predict(images, subject=1)
    np.testing.assert_allclose(responses, encoder.predict([str(path)] * 4), rtol=1e-6)
    assert responses.shape == (4, 6) and encoder.predict([]).shape == (0, 6)
    assert torch.equal(random_state, torch.get_rng_state())
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())
    with pytest.raises(UserError, match=r"gone\.png"):
        encoder.predict([path, "gone.png"])
    with pytest.raises(UserError, match="needs a subject: subj01"):
        encoder.predict([path], subject="subj02")


@pytest.mark.slow
def test_an_export_scores_like_its_run(adamw, tmp_path):
    run("--mode", "export", "--checkpoint", adamw, "--output", tmp_path / "00003.chkpt")
    network = torch.load(tmp_path / "00003.chkpt", weights_only=True)["network"]
    assert list(network) == ["linear.weight", "linear.bias"]
    assert network["linear.weight"].isnan().all(1).tolist() == BAD
    metrics = run("--mode", "eval", "--checkpoint", tmp_path / "00003.chkpt").metrics
    for name in ("val/r", "val/r2"):
        assert metrics[name] == pytest.approx(column(adamw, name)[-1], abs=1e-5)
    assert metrics["val/r2"] > 0
    images = [files.pixels(0)]
    exported = script.load(tmp_path / "00003.chkpt").predict(images)
    np.testing.assert_allclose(exported, script.load(adamw).predict(images), rtol=1e-5)


@pytest.mark.slow
def test_an_edited_copy_scores_predicts_and_exports_with_its_own_model(study, tmp_path):
    """The copy learns a factor on all outputs."""
    source = (helpers.ROOT / "train_neural.py").read_text()
    for old, new in {
        "self.tower = tower": "self.tower = tower; self.factor = nn.Parameter(torch.tensor(3.0))",
        "return self.linear(features)": "return self.factor * self.linear(features)",
    }.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "edited.py").write_text(source)
    edited, folder = functools.partial(helpers.run, tmp_path / "edited.py"), tmp_path / "run"

    edited(*study[1], *ADAMW, "--epochs", 1, "--out_dir", folder)
    state = newest(folder)["model"]
    assert state["factor"] != 3
    assert "does not fit" in run("--mode=eval", "--checkpoint", folder, code=2).text
    r2 = edited("--mode=eval", "--checkpoint", folder).metrics["val/r2"]
    assert r2 == pytest.approx(column(folder, "val/r2")[-1])

    flags = ["--checkpoint", folder, "--output", tmp_path]
    edited("--mode=predict", *flags, "--input", study[0] / "val_images")
    predicted, measured = np.load(tmp_path / "subj01.npy"), np.load(study[0] / "val_responses.npy")
    errors = ((predicted - measured) ** 2).mean(0)
    assert np.nanmean(1 - errors / measured.var(0)) == pytest.approx(r2, rel=1e-3)

    assert "need a linear model" in edited("--mode=export", *flags, code=2).text
    assert not (tmp_path / "subj01.chkpt").exists()
    read_out = "self.linear.weight.detach()", "self.linear.bias.detach()"
    for part in read_out:
        source = source.replace(part, f"self.factor.detach() * {part}")
    (tmp_path / "edited.py").write_text(source)
    edited("--mode=export", *flags)
    exported = torch.load(tmp_path / "subj01.chkpt", weights_only=True)["network"]["linear.weight"]
    expected = state["factor"] * state["spread"][:, None] * state["linear.weight"]
    torch.testing.assert_close(exported[state["usable"]], expected[state["usable"]])


@pytest.mark.slow
def test_a_copy_with_a_hidden_layer_and_a_trained_tower_is_scored_with_that_tower(study, tmp_path):
    source = (helpers.ROOT / "train_neural.py").read_text()
    layers = "nn.Sequential(nn.Linear(tower.width, 8), nn.GELU(), nn.Linear(8, total))"
    source = source.replace("nn.Linear(tower.width, total)", layers)
    source = source.replace("self.tower = tower", "self.tower = tower.requires_grad_()")
    (tmp_path / "edited.py").write_text(source)
    flags = [*study[1], *ADAMW, "--epochs", 1, "--out_dir", tmp_path / "run"]
    helpers.run(tmp_path / "edited.py", *flags)
    again = helpers.run(tmp_path / "edited.py", "--mode=eval", "--checkpoint", tmp_path / "run")
    assert again.metrics["val/r2"] == pytest.approx(column(tmp_path / "run", "val/r2")[-1], 1e-3)
    assert "voxel 0, held-out r" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_interpret_finds_what_a_voxel_prefers(study, ridge, tmp_path):
    sheets, mine = tmp_path / "subj01/sheets", {"voxel_3.png": b"mine", "voxel_5.png": b""}
    sheets.mkdir(parents=True)
    for name, content in (mine | {"voxel_2.png": b"of an earlier call"}).items():
        (sheets / name).write_bytes(content)
    outputs.adopt([sheets / "voxel_2.png"])
    outputs.add_missing_receipts()
    bank = ["--bank", study[0] / "images", "--voxels", 0, "--top", 3]
    run("--mode", "interpret", "--checkpoint", ridge, *bank, "--output", tmp_path)
    rows = table(tmp_path / "subj01/top_images.csv")
    colour = Image.open(next(r["image"] for r in rows if r["target"] == "voxel 0")).getpixel((0, 0))
    assert colour @ files.TUNING[:, 0] >= np.sort(files.responses(range(50))[:, 0])[-4]
    assert np.isnan(np.load(tmp_path / "subj01/projection.npy")).all(1).tolist() == BAD
    assert len(list(sheets.glob("*.png"))) == 3 + len(mine)
    assert mine.items() < contents(sheets).items() and not (sheets / "voxel_2.png").exists()
    assert (tmp_path / "report.html").read_text().count("<img") == 3


@pytest.mark.slow
def test_ridge_on_two_ranks_and_again(study, ridge, tmp_path):
    flags = [*study[1], *RIDGE, "--nproc", 2, "--cache_dir", tmp_path / "c", "--out_dir", tmp_path]
    run(*flags)
    torch.testing.assert_close(newest(tmp_path)["model"], newest(ridge)["model"], atol=0.01, rtol=0)
    assert "already complete" in run(*flags).stdout
    assert column(tmp_path, "val/r") == pytest.approx(column(ridge, "val/r"), rel=1e-4)


@pytest.mark.slow
def test_a_published_file_loads(study, ridge, tmp_path):
    weights = {k: v for k, v in newest(ridge)["model"].items() if k.startswith("linear.")}
    torch.save({"network": weights}, tmp_path / "00100.chkpt")
    flags = ["--mode", "eval", "--checkpoint", tmp_path / "00100.chkpt", *study[1][6:10], *SMALL]
    run(*flags, "--output", tmp_path)
    r, expected = (np.load(f / "subj01/voxels.npz")["r"] for f in (tmp_path, ridge / "scores"))
    assert r[[0, 2, 3, 5]] == pytest.approx(expected[[0, 2, 3, 5]], abs=1e-5)
    assert "does not fit" in run(*flags, "--grid", 2, code=2).text


@pytest.mark.parametrize("solver", [RIDGE, [*ADAMW, "--epochs", 8]], ids=["ridge", "adamw"])
@pytest.mark.slow
def test_algonauts_from_folder_to_submission(tmp_path, solver):
    data, folder, output = tmp_path / "data", tmp_path / "run", tmp_path / "submission"
    files.write_algonauts(data)
    run("--algonauts", data, *solver, "--val_share", 0.2, "--out_dir", folder)
    assert min(column(folder, f"val/r_subj0{number}")[-1] for number in (1, 2)) > 0.7
    run("--mode", "predict", "--checkpoint", folder, "--input", data, "--output", output)
    for name, voxels in (("subj01", 6), ("subj02", 5)):
        left, right = (np.load(output / name / f"{side}_pred_test.npy") for side in ("lh", "rh"))
        assert (left.shape, right.shape, left.dtype) == ((7, 2), (7, voxels - 2), np.float32)
        measured = files.responses(range(7))[:, :voxels]
        assert np.corrcoef(np.hstack([left, right]).ravel(), measured.ravel())[0, 1] > 0.7
        loaded = script.load(folder).predict(map(files.pixels, range(7)), subject=name)
        np.testing.assert_allclose(loaded, np.hstack([left, right]), atol=1e-5)
    with pytest.raises(UserError, match="needs a subject: subj01, subj02"):
        script.load(folder).predict([])
    second = run("--mode", "eval", "--checkpoint", folder, "--subject_id", 2).metrics
    assert second["val/r"] == pytest.approx(column(folder, "val/r_subj02")[-1])


@pytest.mark.slow
def test_hdf5_with_workers(tmp_path):
    flags = [*files.write_hdf5(tmp_path), *RIDGE, "--subject_id", "1,2", "--workers", 2]
    run(*flags, "--out_dir", tmp_path / "run")
    assert column(tmp_path / "run", "val/r")[-1] > 0.8
    assert column(tmp_path / "run", "val/voxels") == [8]


@pytest.mark.parametrize("solver", [RIDGE, ADAMW], ids=["ridge", "adamw"])
@pytest.mark.slow
def test_unreadable_images_are_named_and_left_out(tmp_path, solver):
    train, val = files.write_plain(tmp_path)
    for name in ("images/img3.png", "val_images/img104.png"):
        (tmp_path / name).write_bytes(b"")
    said = run(*train, *val, *solver, "--out_dir", tmp_path / "run").stderr
    assert "img3.png" in said and "img104.png" in said
    assert column(tmp_path / "run", "val/images")[-1] == 10
    assert column(tmp_path / "run", "val/r")[-1] > 0.7


@pytest.mark.slow
def test_cached_features_train_like_images_that_hardly_change(study, tmp_path):
    for noise in (0, 1e-9):
        plain = ["--gain", 0, "--shift", 0, "--noise", noise]
        run(*study[1], *ADAMW, *plain, "--out_dir", tmp_path / str(noise))
    cached, computed = (column(tmp_path / name, "loss") for name in ("0", "1e-09"))
    assert cached == pytest.approx(computed, rel=1e-4)


@pytest.mark.parametrize(("solver", "lowest"), [("adamw", 70), ("ridge", 85)])
@pytest.mark.slow
def test_the_demo_recovers_its_voxels(tmp_path, solver, lowest):
    run("--solver", solver, "--out_dir", tmp_path)
    assert column(tmp_path, "val/score")[-1] > lowest
    assert abs(column(tmp_path, "val/r_shuffled")[-1]) < 0.1


@pytest.mark.slow
def test_the_default_beats_scikit_learn_on_macaque_v4(real_data, tmp_path):
    """The peer takes layer2 and layer3, which are the best pair."""
    flags, measured = ["--backbone", "resnet18.a1_in1k", "--image_size", 112, "--workers", 0], []
    for prefix, split in (("", "train"), ("val_", "val")):
        folder = real_data / "v4_responses" / split
        flags += [f"--{prefix}images", folder / "images"]
        flags += [f"--{prefix}responses", folder / "responses.npy"]
        measured.append(np.load(folder / "responses.npy"))
    flags += ["--cache_dir", tmp_path / "cache"]
    run(*flags, "--out_dir", tmp_path / "run")

    args, tower = parse(*flags), script.load(tmp_path / "run").model.tower
    parts = script.extract(tower, Study(args).stimuli, args).split(tower.widths, dim=1)
    x = torch.cat(parts[2:4], dim=1).double().numpy()  # the training images come first
    peer = RidgeCV(np.logspace(-3, 3, 13), alpha_per_target=True).fit(x[:780], measured[0])
    r = np.corrcoef(peer.predict(x[780:]).T, measured[1].T).diagonal(89).mean()
    assert column(tmp_path / "run", "val/r")[-1] > r > 0.57


@pytest.mark.slow
def test_the_plain_recipe_saves_its_predictions_and_exports_the_embedding(study, tmp_path):
    flags = ["--images", study[0] / "images", "--responses", study[0] / "responses.npy"]
    flags += ["--row_order", "natural", "--backbone", "test_resnet", "--pretrained", 0]
    flags += ["--image_size", 32, "--workers", 0]
    folder, plain = tmp_path / "run", tmp_path / "plain"
    assert "--preset small, for 50 images" in run(*flags, "--out_dir", folder).stdout
    scores = np.load(folder / "scores/subj01/voxels.npz")
    assert f"layer4: {np.nanmean(scores['r_layer4']):.3f}" in (folder / "report.html").read_text()

    predicted = np.load(folder / "scores/subj01/predictions.npy")
    assert np.isnan(predicted).all(0).tolist() == BAD
    names = [row["stimulus"] for row in table(folder / "scores/subj01/rows.csv")]
    measured = np.load(study[0] / "responses.npy")[[int(Path(x).stem[3:]) for x in names], 0]
    r2 = 1 - np.mean((predicted[:, 0] - measured) ** 2) / measured.var()
    assert r2 > 0.8 and r2 == pytest.approx(scores["r2"][0], abs=1e-4)

    run(*flags, "--layers", "none", "--out_dir", plain)
    alone = np.load(plain / "scores/subj01/voxels.npz")["r"]
    np.testing.assert_allclose(scores["r_embedding"], alone, atol=1e-3)
    run("--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    exported, expected = (script.load(x).predict(names) for x in (tmp_path / "subj01.chkpt", plain))
    np.testing.assert_allclose(exported, expected, rtol=1e-3)
    run("--mode=interpret", "--checkpoint", folder, "--bank", flags[1], "--output", tmp_path)
    width = script.load(plain).model.tower.width
    assert np.load(tmp_path / "subj01/projection.npy").shape == (6, width)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode=eval --image_size=64", "fitted with --image_size 32"),
        ("--mode=eval --pretrained=1", "fitted with --pretrained False"),
        ("--mode=eval --responses=val_responses.npy", "--val_responses"),
        ("--mode=eval --val_images=images --val_responses=responses.npy", "--row_order"),
        ("--mode=interpret --bank=images --output=ridge", "report.html exists"),
    ],
)
@pytest.mark.slow
def test_refusals(study, ridge, flags, message):
    assert message in run("--checkpoint", ridge, *flags.split(), code=2, cwd=study[0]).text


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--mode=eval", "subj01/regions.csv"),
        ("--mode=predict --input=images", "subj01.images.csv"),
        ("--mode=export", "subj01.chkpt"),
        ("--mode=interpret --bank=images --voxels=0", "subj01/sheets/voxel_0.png"),
    ],
)
@pytest.mark.slow
def test_only_our_own_results_are_replaced(study, ridge, tmp_path, flags, name):
    flags = [*flags.split(), "--checkpoint", ridge, "--output", tmp_path]
    for _ in range(2):
        run(*flags, cwd=study[0])
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    assert name in run(*flags, code=2, cwd=study[0]).stderr and contents(tmp_path) == before


@pytest.mark.slow
def test_the_cache_follows_a_flag_that_a_copy_adds(study, ridge, tmp_path):
    source = (helpers.ROOT / "train_neural.py").read_text()
    source = source.replace(
        "Images(stimuli, args), args)", "Images(stimuli, args, args.crop), args)"
    )
    flag = '    add("--crop", False, "crop", type=flags.boolean)\n'
    (tmp_path / "mine.py").write_text(source.replace('    add("--gain"', flag + '    add("--gain"'))
    flags = ["--mode=eval", "--checkpoint", ridge, "--cache_dir", tmp_path / "cache"]
    for value in "01":
        helpers.run(tmp_path / "mine.py", *flags, "--crop", value)
    assert len(list(tmp_path.glob("cache/*"))) == 2


@pytest.mark.slow
def test_moved_data_and_backbone_go_on_and_changed_ones_do_not(tmp_path):
    """There is a held-out share, and an empty file, which has only its path to be known by."""
    old, new = tmp_path / "old", tmp_path / "new"
    files.write_plain(old)
    (old / "images/img3.png").write_bytes(b"")
    (old / "ids.txt").write_text("".join(f"img{number}\n" for number in range(50)))
    (old / "regions.txt").write_text("a\na\na\nb\nb\nb\n")
    np.save(old / "ceiling.npy", np.ones(6))
    sizes = {"img_size": 32, "patch_size": 16, "embed_dim": 64, "depth": 1, "num_heads": 1}
    for name in ("clip", "other"):
        net = create_timm_model(CLIP, False, "--backbone", **sizes)
        checkpoint.save_safetensors(old / f"{name}.safetensors", net.state_dict())

    def flags(root):
        return [
            *(*ADAMW, "--layers", 0, "--val_share", 0.3, "--backbone", root / "clip.safetensors"),
            *("--images", root / "images", "--responses", root / "responses.npy"),
            *("--stimulus_ids", root / "ids.txt", "--regions", root / "regions.txt"),
            *("--noise_ceiling", root / "ceiling.npy"),
        ]

    run(*flags(old), "--out_dir", tmp_path / "whole")
    run(*flags(old), "--out_dir", tmp_path / "run", "--stop_after", 3)
    shutil.copytree(old, new, copy_function=shutil.copy)
    shutil.rmtree(old)
    resume = [*flags(new), "--out_dir", tmp_path / "run"]
    assert "49 of 50 rows are cached" in run(*resume, "--stop_after", 6).stdout

    (tmp_path / "regions.txt").write_text("a\na\nb\nb\nb\nb\n")
    np.save(tmp_path / "ceiling.npy", np.full(6, 0.5))
    others = ["--regions", tmp_path / "regions.txt", "--noise_ceiling", tmp_path / "ceiling.npy"]
    said = run(*resume, *others, code=2).stderr
    assert "subj01's regions was" in said and "subj01's noise ceilings was" in said
    evaluate = ["--mode", "eval", "--checkpoint", tmp_path / "run"]
    other = ["--backbone", new / "other.safetensors"]
    assert "holds its backbone" in run(*evaluate, *other, code=2).stderr
    assert "--backbone" in run(*resume, *other, code=2).stderr

    (new / "clip.safetensors").unlink()
    run("--resume", tmp_path / "run")
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    last = column(tmp_path / "run", "val/r")[-1]
    assert run(*evaluate).metrics["val/r"] == pytest.approx(last)


@pytest.mark.slow
def test_an_algonauts_subject_keeps_its_name_and_a_users_submission_stays(tmp_path):
    data, folder, output = tmp_path / "data", tmp_path / "run", tmp_path / "submission"
    files.write_algonauts(data)
    run("--algonauts", data / "subj02", *RIDGE, "--out_dir", folder)

    predict = ["--mode", "predict", "--checkpoint", folder, "--input", data, "--output", output]
    run(*predict, "--nproc", 2)
    run(*predict)
    right = output / "subj02/rh_pred_test.npy"
    np.save(right, np.load(right) + 0.01)
    assert str(right) in run(*predict, code=2).stderr

    for other in (data, data / "subj01"):
        assert "has changed" in run("--resume", folder, "--algonauts", other, code=2).stderr
    renamed = (data / "subj02").rename(tmp_path / "scratch")
    assert "already complete" in run("--resume", folder, "--algonauts", renamed).stdout


@pytest.mark.slow
def test_a_run_that_learned_nothing_says_so(ridge, tmp_path):
    assert "learned nothing" not in (ridge / "report.html").read_text()
    train, val = files.write_plain(tmp_path)
    flags = [*train, *val, *ADAMW, "--lr_init", 1e3, "--out_dir", tmp_path / "diverged"]
    assert "learned nothing" in run(*flags).stderr
    shuffled = np.random.default_rng(0).permutation(np.load(tmp_path / "responses.npy"))
    np.save(tmp_path / "responses.npy", shuffled)
    said = run(*train, *val, *RIDGE, "--out_dir", tmp_path / "noise").text
    assert "learned nothing" in said and "learning rate" not in said and "--mode" not in said
    assert "0.557, against 0.632 for a lucky fit" in said and "the 0.632 of a lucky fit" in said


def test_a_named_backbone_is_trained_whatever_the_preset(tmp_path, monkeypatch):
    def tower(args):
        raise UserError(f"pretrained is {args.pretrained}")

    monkeypatch.setattr(script.towers, "Tower", tower)
    flags = [*files.write_plain(tmp_path)[0], "--preset=tiny", "--backbone=resnet18"]
    for more, expected in (([], True), (["--pretrained=0"], False)):
        with pytest.raises(UserError, match=f"pretrained is {expected}"):
            script.train(parse(*flags, *more))
