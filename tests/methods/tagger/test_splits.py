"""Nothing that was trained on is scored, and nothing is chosen on what is scored."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import column, newest, read_rows, run

SCRIPT = "train_tagger.py"
TAGS = ["a", "b", "c", "d"]
SMALL = ["--preset", "tiny", "--image_size", 32, "--augment", "none", "--batch_size", 16]
MEMORISE = [*SMALL, "--epochs", 8, "--eval_every", 8, "--lr", 2e-3, "--ema", 0.5]
ONE_STEP = [*SMALL, "--batch_size", 8, "--stop_after", 1]
CHANCE, LEARNED = 75, 90  # random scores get about 55


def write_scenes(folder, scenes, names, noise=0):
    """Each scene has random pixels and random tags, and a file for each of the `names`."""
    rows = []
    for scene in scenes:
        rng = np.random.default_rng(scene)
        pixels = rng.integers(20, 236, size=(4, 4, 3)).repeat(8, 0).repeat(8, 1)
        tags = [tag for tag in TAGS if rng.random() < 0.5]
        for name in names:
            path = folder / name.format(scene)
            path.parent.mkdir(parents=True, exist_ok=True)
            view = pixels + rng.integers(-noise, noise + 1, size=pixels.shape)
            Image.fromarray(view.astype(np.uint8)).save(path)
            path.with_suffix(".txt").write_text(", ".join(tags))
            rows.append([name.format(scene), ";".join(tags), scene])
    return rows


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def evaluate(source, *flags, code=0):
    return run(SCRIPT, "--mode", "eval", "--checkpoint", source, *flags, code=code)


def last_row(folder, name):
    return [row for row in read_rows(folder) if name in row][-1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["copies", "groups", "frames"])
def test_random_tags_score_at_chance(tmp_path, kind):
    photos, flags = tmp_path / "photos", []
    if kind == "copies":
        write_scenes(photos, range(48), ["p{}.png", "p{} (copy).png", "backup/{}.png"])
    elif kind == "groups":  # whose views are no neighbours
        rows = write_scenes(photos, range(48), ["x{}.png", "y{}.png", "z{}.png"], noise=5)
        flags = ["--label_train", write_table(tmp_path / "tags.csv", "path tags group", rows)]
    else:  # three videos of 16 scenes
        for video, scenes in zip("xyz", np.arange(48).reshape(3, 16), strict=True):
            write_scenes(photos, scenes, [f"{video}_{{}}0{n}.png" for n in range(3)], noise=5)
    flags += ["--imgs_train", photos, "--val_share", 0.3, "--out_dir", tmp_path / "run"]
    run(SCRIPT, *MEMORISE, *flags)
    assert column(tmp_path / "run", "val/mAP")[-1] < CHANCE
    assert newest(tmp_path / "run")["about"]["tags"] == TAGS
    everything = evaluate(tmp_path / "run", "--imgs_val", photos, "--allow_overlap").metrics
    assert everything["val/mAP"] > 80 and everything["val/images"] == 144


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_scenes(folder / "train", range(64), ["images/{}.png"])
    write_scenes(folder / "val", range(100, 130), ["{}.png"])
    write_scenes(folder / "test", range(200, 240), ["{}.png"])
    shutil.copytree(folder / "train/images", folder / "train/masks")
    for sidecar in folder.glob("train/masks/*.txt"):
        sidecar.unlink()
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = ["--imgs_train", data, "--epochs", 12, "--eval_every", 4, "--out_dir", folder]
    assert "64 training images, 30 validation" in run(SCRIPT, *MEMORISE, *flags).stdout
    return folder


@pytest.mark.slow
def test_split_folders_score_at_chance_and_eval_repeats_the_run(data, trained):
    assert column(trained, "test/images") == [40]
    named = [(side, ["--imgs_val", data / side]) for side in ("val", "test")]
    for side, flags in [("val", []), *named]:
        row = last_row(trained, f"{side}/mAP")
        assert row[f"{side}/mAP_low"] < row[f"{side}/mAP"] < min(CHANCE, row[f"{side}/mAP_high"])
        again = evaluate(trained, *flags)
        for name, value in row.items():
            assert name == "step" or again.metrics[name.replace("test/", "val/")] == value, name


@pytest.mark.slow
def test_eval_leaves_out_what_a_run_or_its_export_was_trained_on(data, trained, tmp_path):
    run(SCRIPT, "--mode", "export", "--checkpoint", trained, "--output", tmp_path / "m.safetensors")
    renamed = shutil.copytree(data / "train/images", tmp_path / "renamed")
    assert "--allow_overlap" in evaluate(trained, "--imgs_val", renamed, code=2).stderr
    assert evaluate(trained, "--imgs_val", renamed, "--allow_overlap").metrics["val/mAP"] > LEARNED
    result = evaluate(tmp_path / "m.safetensors", "--imgs_val", data)
    assert result.metrics["val/images"] == 70 and result.metrics["val/mAP"] < CHANCE
    exported = evaluate(tmp_path / "m.safetensors").metrics
    assert exported.items() <= last_row(trained, "val/mAP").items()


@pytest.mark.slow
def test_fine_tuning_scores_nothing_that_its_parent_was_trained_on(trained, tmp_path):
    write_scenes(tmp_path / "photos", [*range(64), *range(300, 330)], ["{}.png"])
    flags = ["--imgs_train", tmp_path / "photos", "--model_path", trained, "--val_share", 0.8]
    run(SCRIPT, *ONE_STEP, *flags, "--out_dir", tmp_path / "run")
    assert column(tmp_path / "run", "val/mAP")[0] < CHANCE
    suspects = tmp_path / "suspect_labels.csv"
    evaluate(tmp_path / "run", "--imgs_val", tmp_path / "photos", "--output", tmp_path)
    scored = {row[0].rpartition("/")[2] for row in csv.reader(suspects.read_text().splitlines())}
    assert len(scored) > 20 and not scored & {f"{number}.png" for number in range(64)}


@pytest.mark.slow
def test_eval_takes_the_stored_weights_and_threshold_even_if_they_are_worse(
    data, trained, tmp_path
):
    saved = newest(trained)
    assert saved["about"]["weights"] == "ema"
    assert column(trained, "val/mAP")[1:] == column(trained, "val/mAP_ema")[1:]
    saved["ema"]["head.weight"] = -saved["ema"]["head.weight"]
    saved["about"]["threshold"] = 0.123
    torch.save(saved, tmp_path / "spoiled.pt")
    flags = ["--imgs_val", data / "train", "--allow_overlap"]
    metrics = evaluate(tmp_path / "spoiled.pt", *flags).metrics
    assert metrics["val/mAP"] == metrics["val/mAP_ema"] < CHANCE < metrics["val/mAP_live"]
    assert metrics["val/threshold"] == 0.123
    live = evaluate(tmp_path / "spoiled.pt", *flags, "--weights", "live").metrics
    assert live["val/mAP"] == metrics["val/mAP_live"]


@pytest.mark.slow
def test_a_table_names_the_sides_and_a_young_ema_is_not_used(tmp_path):
    sides = ["train"] * 16 + ["val"] * 5 + ["test"] * 3
    rows = write_scenes(tmp_path, range(24), ["{}.png"])
    rows = [[*row[:2], side] for row, side in zip(rows, sides, strict=True)]
    table = write_table(tmp_path / "tags.csv", "path tags split", rows)
    flags = ["--label_train", table, "--epochs", 1, "--hold_out_by", "path"]
    result = run(SCRIPT, *SMALL, *flags, "--out_dir", folder := tmp_path / "run")
    assert "--hold_out_by has no effect" in result.stderr
    assert (column(folder, "val/images"), column(folder, "test/images")) == ([5, 5], [3])
    assert newest(folder)["about"]["weights"] == "live"
    assert column(folder, "val/mAP") == column(folder, "val/mAP_live")
