"""train_patch_contrast.py through its real command line."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import train_patch_contrast as pc
from common.data.images import read_image, to_tensor
from common.errors import UserError
from common.methods.patch_contrast.data import SingleViews
from tests import helpers
from tests.helpers import column, newest, read_rows
from tests.methods.patch_contrast.inputs import load, model_of
from tests.stages import write_photos

SCRIPT = "train_patch_contrast.py"
pytestmark = pytest.mark.slow


def run(*flags, **options):
    return helpers.run(SCRIPT, *flags, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Smooth random photos in two class folders: 41 to train on, one of them cut off, and 11."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in (("train", 41), ("val", 11)):
        for number in range(count):
            folder = root / split / ("dark", "light")[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(160, size=(5, 5, 3), dtype=np.uint8) + 95 * (number % 2)
            size = rng.integers(40, 80, size=2).tolist()
            Image.fromarray(pixels).resize(size).save(folder / f"{number}.jpg")
    broken = root / "train/dark/4.jpg"
    broken.write_bytes(broken.read_bytes()[:-100])
    return root


@pytest.fixture(scope="module")
def flags(data):
    folders = ["--data_root", data / "train", "--val_root", data / "val"]
    length = ["--epochs", 4, "--eval_every", 4, "--batch_size", 8, "--log_every", 1]
    schedules = ["--warmup_epoch", 1, "--weight_decay_end", 0.2]
    return ["--preset", "tiny", "--colour", *folders, *length, *schedules]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(*flags, "--out_dir", folder, "--save_freq", 2)
    return folder


def scores(folder):
    return {name: value for name, value in read_rows(folder)[-1].items() if name != "step"}


def test_a_run_records_probes_schedules_and_pictures(trained):
    assert [row["step"] for row in read_rows(trained) if "val/knn" in row] == [0, 20]
    assert scores(trained)["val/images"] == 11 and scores(trained)["val/knn"] > 0.8
    assert 0 < scores(trained)["val/correspondence"] < scores(trained)["val/within_one"] <= 1
    rates, decays, momenta = (column(trained, name) for name in ("lr", "weight_decay", "momentum"))
    assert (rates[0], rates[4]) == pytest.approx((0, 0.048 * 8 / 256))
    assert (decays[0], decays[10], momenta[9], momenta[19]) == pytest.approx(
        (0.05, 0.125, 0.995, 1)
    )
    assert len(column(trained, "cell16/spread")) == 20
    assert sorted(path.stem[-2:] for path in trained.glob("checkpoints/*")) == ["10", "20"]
    assert "also hold the module" not in (trained / "log.txt").read_text()
    assert re.search(r"4\.jpg .* 1 replaced", (trained / "log.txt").read_text())
    report = (trained / "report.html").read_text()
    assert "Matched cells" in report and "PCA" in report and report.count("px cells") == 18


def test_resume_is_exact(flags, trained, tmp_path):
    run(*flags, "--out_dir", tmp_path, "--stop_after", 7)
    run("--resume", tmp_path, "--num_workers", 1, "--grad_checkpointing")
    helpers.assert_same_run(trained, tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["workers"] == 1


def test_two_ranks_accumulate_the_gradients_of_one(flags, tmp_path):
    """Five batches an epoch, so the third update has one pass. Adam would hide a wrong scale."""
    flags = [*flags, "--gradient_accumulation_steps", 2, "--knn_images", 0, "--stop_after", 4]
    for ranks in ("1", "2"):
        run(*flags, "--out_dir", tmp_path / ranks, "--nproc", ranks)
    for name in ("loss", "grad_norm"):
        alone, together = (column(tmp_path / ranks, name) for ranks in ("1", "2"))
        assert len(alone) == 4 and together == pytest.approx(alone, rel=1e-3)


DEMO = ["--epochs", 3, "--eval_every", 3, "--log_every", 1]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, run(*DEMO, "--out_dir", folder)


def test_the_demo_beats_its_untrained_network(demo):
    folder, result = demo
    assert "demo set" in result.stdout and "learned nothing" not in result.text
    before, after = column(folder, "val/correspondence")
    assert after > max(before, scores(folder)["val/correspondence_raw_patches"]) + 0.05
    assert "--mode export" in result.stdout.splitlines()[-1]


def test_two_ranks_give_the_first_20_losses_of_one(demo, tmp_path):
    result = run(*DEMO, "--out_dir", tmp_path, "--nproc", 2, "--stop_after", 20)
    assert column(tmp_path, "loss") == pytest.approx(column(demo[0], "loss")[:20], rel=1e-4)
    assert "--resume" in result.stdout.splitlines()[-1]


def test_eval_repeats_the_scores_of_the_run(trained):
    metrics = run("--mode", "eval", "--checkpoint", trained).metrics
    for name in ("val/correspondence", "val/knn"):
        assert metrics.pop(f"{name}_untrained") == column(trained, name)[0]
    assert metrics == pytest.approx(scores(trained))


def test_eval_needs_no_training_images(trained, tmp_path):
    saved = newest(trained)
    saved["args"]["data_root"] = str(tmp_path / "on another machine")
    torch.save(saved, tmp_path / "moved.pt")
    metrics = run("--mode", "eval", "--checkpoint", tmp_path / "moved.pt").metrics
    assert metrics["val/correspondence"] == scores(trained)["val/correspondence"]
    assert "val/knn" not in metrics


def test_export_gives_timm_the_tokens_that_predict_writes(trained, data, tmp_path):
    result = run(
        "--mode", "export", "--checkpoint", trained, "--output", tmp_path, "--image_size=9"
    )
    assert "--image_size has no effect" in result.stderr
    about = json.loads((tmp_path / "backbone.vit.json").read_text())
    vit = timm.create_model("vit_small_patch16_224", num_classes=0, **about["architecture"])
    vit.load_state_dict(load_file(tmp_path / "backbone.safetensors"))
    assert torch.equal(vit.norm.weight, newest(trained)["model"]["backbone.net.norm.weight"])

    source = ["--checkpoint", tmp_path / "backbone.safetensors", "--input", data / "train"]
    assert "4.jpg" in run("--mode", "predict", *source, "--output", tmp_path).stderr
    with (tmp_path / "features.paths.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    assert len(paths) == 40
    views = SingleViews(paths, 32, None)
    images = torch.stack([views.load(index, None)["image"] for index in range(40)]) / 255
    mean, std = torch.tensor([about["mean"], about["std"]]).view(2, 3, 1, 1)
    tokens = vit.eval().forward_features((images - mean) / std)[:, 1:].detach()
    assert np.load(tmp_path / "features.npy") == pytest.approx(tokens.mean(1).numpy(), abs=1e-5)
    vit = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    torch.testing.assert_close(vit((images - mean) / std), tokens.mean(1))

    options = ["--features", "patch", "--image_size", 48, "--output", tmp_path / "grid.npy"]
    run("--mode", "predict", *source, *options)
    assert np.load(tmp_path / "grid.npy").shape == (40, 6, 6, 64)


@pytest.mark.parametrize("options", [{}, {"features": "patch", "image_size": 48}])
def test_load_gives_what_predict_writes(trained, data, tmp_path, capsys, options):
    words = [f"--{name}={value}" for name, value in options.items()]
    source = ["--checkpoint", trained, "--input", data / "val"]
    run("--mode", "predict", *source, "--output", tmp_path, *words)
    with (tmp_path / "features.paths.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file)]

    state = torch.get_rng_state()
    predictor = pc.load(trained, "cpu")
    written = np.load(tmp_path / "features.npy")
    assert np.array_equal(predictor.predict(paths, **options), written)
    image = read_image(paths[0])
    for row in predictor.predict([image, np.array(image), to_tensor(image)], **options):
        assert row == pytest.approx(written[0], abs=1e-5)
    assert predictor.predict(paths[:1])[0].shape == (64,) and predictor.predict([]) == []
    assert torch.equal(state, torch.get_rng_state()) and not capsys.readouterr().out


def test_load_names_bad_inputs_and_options(trained, data):
    predictor = pc.load(trained, "cpu")
    with pytest.raises(UserError, match=r"4\.jpg"):
        predictor.predict([data / "train/dark/4.jpg"])
    for name, value in (("features", "all"), ("image_size", 30), ("batch_size", 0)):
        with pytest.raises(UserError, match=name):
            predictor.predict([], **{name: value})


EDITED_BACKBONE = """
class Shifted(ViT):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.shift = nn.Parameter(torch.full([self.width], 100.0))

    def forward(self, images):
        return super().forward(images) + self.shift


"""


def test_an_edited_copy_evaluates_predicts_and_exports_its_own_model(flags, data, tmp_path):
    source = (helpers.ROOT / SCRIPT).read_text().replace("return ViT(", "return Shifted(")
    copy, folder = tmp_path / "shifted.py", tmp_path / "run"
    copy.write_text(source.replace("def make_backbone", EDITED_BACKBONE + "def make_backbone"))
    helpers.run(copy, *flags, "--batch_size", 20, "--epochs", 1, "--out_dir", folder)
    shift = newest(folder)["model"]["backbone.shift"]
    assert (shift != 100).any()

    metrics = helpers.run(copy, "--mode", "eval", "--checkpoint", folder).metrics
    for name in ("val/correspondence", "val/knn"):
        assert metrics.pop(f"{name}_untrained") == column(folder, name)[0]
    assert metrics == pytest.approx(scores(folder))

    export = tmp_path / "backbone.safetensors"
    helpers.run(copy, "--mode", "export", "--checkpoint", folder, "--output", export)
    assert torch.equal(load_file(export)["added.shift"], shift)

    predict = ["--mode", "predict", "--input", data / "val", "--output", tmp_path]
    assert "shift" in run(*predict, "--checkpoint", folder, code=2).stderr
    helpers.run(copy, *predict, "--checkpoint", export)
    assert np.load(tmp_path / "features.npy").mean() == pytest.approx(100, abs=1)


TEACHER = {  # what a copy adds before these lines
    "    sync_bn.convert_sync_bn(model)": (
        "    teacher = copy.deepcopy(model.backbone).requires_grad_(False).eval()"
    ),
    "            if run.backward(loss):": (
        "            first = batch['views'][:, 0]\n"
        "            loss = loss + F.mse_loss(model.backbone(first), teacher(first))"
    ),
}


def test_a_copy_keeps_its_frozen_teacher_on_a_resume(flags, trained, tmp_path):
    source, copy = (helpers.ROOT / SCRIPT).read_text(), tmp_path / "anchored.py"
    for line, added in TEACHER.items():
        assert source.count(line) == 1
        source = source.replace(line, f"{added}\n{line}")
    copy.write_text(source)
    start = shutil.copy(max(trained.glob("checkpoints/*")), tmp_path / "start.pt")
    flags = [*flags, "--epochs", 1, "--init", start]
    helpers.run(copy, *flags, "--out_dir", tmp_path / "whole")
    helpers.run(copy, *flags, "--out_dir", tmp_path / "parts", "--stop_after", 3)
    start.unlink()
    helpers.run(copy, "--resume", tmp_path / "parts")
    helpers.assert_same_run(tmp_path / "whole", tmp_path / "parts")


def published_name(name):
    part, index, rest = name.split(".", 2)
    if index == "net":
        return f"{'base' if part == 'backbone' else 'momentum'}_encoder.{rest}"
    if part == "momentum_projectors":
        ending = ["patch_momentum", "divide_momentum_32", "divide_momentum_112"][int(index)]
        return f"projector_{ending}.{rest}"
    return f"{part[:-1]}_{['patch', 'divide_32', 'divide_112'][int(index)]}.{rest}"


def test_published_files_load(trained, data, tmp_path):
    ours, path = newest(trained)["model"], tmp_path / "checkpoint0010.pth"
    theirs = {"module." + published_name(name): value for name, value in ours.items()}
    optimizer = {"param_groups": [{"lr": np.float64(1e-3)}]}  # from a NumPy schedule
    torch.save({"epoch": 10, "state_dict": theirs, "optimizer": optimizer, "scaler": {}}, path)
    torch.save(theirs, tmp_path / "last.pth")
    for file in (path, tmp_path / "last.pth"):
        model, _ = model_of("--init", file, "--heads", 4)
        torch.testing.assert_close(model.state_dict(), ours, rtol=0, atol=0)
    with pytest.raises(UserError, match="--heads"):
        load(path)

    flat = tmp_path / "flat.pth"
    options = ["--heads", 4, "--branch", "momentum", "--output", flat]
    run("--mode", "export", "--checkpoint", path, *options)
    assert torch.equal(torch.load(flat)["cls_token"], ours["momentum_backbone.net.cls_token"])
    assert load(flat).architecture == model.backbone.architecture
    model, _ = model_of("--init", flat)
    assert torch.equal(model.backbone.net.cls_token, ours["momentum_backbone.net.cls_token"])
    with pytest.raises(UserError, match="--branch"):
        load(flat, "--branch", "momentum")
    torch.save({"weight": torch.zeros(1)}, path)
    with pytest.raises(UserError, match="holds no ViT"):
        load(path)


def test_a_flat_folder_with_accumulation_half_precision_and_other_levels(data, trained, tmp_path):
    for path in data.glob("train/light/*"):
        shutil.copy(path, tmp_path)
    run("--mode", "export", "--checkpoint", trained, "--output", tmp_path / "start")
    flags = ["--preset", "tiny", "--data_root", tmp_path, "--epochs", 1, "--batch_size", 4]
    flags += ["--cells", 8, 32, "--pairs", 3, 1, "--init", tmp_path / "start/backbone.safetensors"]
    flags += ["--gradient_accumulation_steps", 2, "--precision", "bf16", "--nproc", 2]
    run(*flags, "--out_dir", tmp_path / "run")
    assert scores(tmp_path / "run")["val/images"] == 2 and "val/knn" not in scores(tmp_path / "run")
    assert newest(tmp_path / "run")["step"] == 2 and column(tmp_path / "run", "loss")[0] > 0


def test_vit_small_takes_steps_and_exports_to_timm(data, tmp_path):
    flags = ["--data_root", data / "val", "--batch_size", 2, "--workers", 0, "--knn_images", 0]
    flags += ["--warmup_epoch", 0, "--log_every", 1, "--stop_after", 2, "--out_dir", tmp_path]
    flags += ["--preset", "paper"]
    assert "backbone 21,665,664, trainable 81,432,576" in run(*flags).stdout
    assert np.isfinite(column(tmp_path, "loss")).tolist() == [True, True]
    run("--mode", "export", "--checkpoint", tmp_path, "--output", tmp_path / "flat.pth")
    shutil.rmtree(tmp_path / "checkpoints")  # over a gigabyte
    (tmp_path / "flat.vit.json").unlink()  # which leaves what was published: bare weights
    vit = timm.create_model("vit_small_patch16_224", num_classes=0, num_heads=8).eval()
    vit.load_state_dict(torch.load(tmp_path / "flat.pth"))
    ours, images = load(tmp_path / "flat.pth"), torch.randint(256, (1, 3, 224, 224))
    tokens = vit.forward_features((images - ours.mean) / ours.std)[:, 1:]
    torch.testing.assert_close(ours(images), tokens)


def test_every_image_format_trains(real_data, tmp_path):
    flags = ["--preset", "tiny", "--colour", "--epochs", 1, "--val_images", 0]
    result = run("--data_root", real_data / "image_formats", *flags, "--out_dir", tmp_path)
    assert "28 training images" in result.stdout and "cannot read" not in result.text


def test_without_validation_photos_nothing_is_scored(data, tmp_path):
    flags = ["--preset", "tiny", "--epochs", 1, "--val_images", 0, "--out_dir", tmp_path]
    run(*flags, "--data_root", data / "train")
    assert column(tmp_path, "loss") and not column(tmp_path, "val/correspondence")
    assert "left to score" in run("--mode", "eval", "--checkpoint", tmp_path, code=2).stderr


def test_a_run_and_its_export_score_only_photos_that_are_new(tmp_path):
    write_photos(root := tmp_path / "photos")
    (root / "val").rename(root / "test")
    run("--preset", "tiny", "--epochs", 1, "--data_root", root, "--out_dir", tmp_path / "run")
    assert column(tmp_path / "run", "val/images") == [3, 3]
    assert column(tmp_path / "run", "test/images") == [5]
    run("--mode", "export", "--checkpoint", tmp_path / "run", "--output", tmp_path / "export")
    moved = root.rename(tmp_path / "moved")
    flags = ["--mode", "eval", "--checkpoint", tmp_path / "export", "--val_root", moved]
    assert run(*flags).metrics["val/images"] == 3 + 5


def test_a_resumed_run_is_still_compared_with_its_start(flags, trained, tmp_path):
    flags = [*flags, "--epochs", 1, "--lr_base", 1e-9, "--init", trained, "--out_dir", tmp_path]
    assert "learned nothing" not in run(*flags, "--stop_after", 2).text
    first = column(trained, "val/correspondence")[-1]
    assert f"no better than the {first + 0.01:.3g} " in run("--resume", tmp_path).stderr


@pytest.mark.parametrize("name", ["features.paths.csv", "backbone.vit.json", "config.json"])
def test_a_users_file_beside_the_output_is_refused(trained, data, tmp_path, name):
    (tmp_path / name).write_text("mine")
    mode = ["export"] if "json" in name else ["predict", "--input", data / "val"]
    assert name in run("--mode", *mode, "--checkpoint", trained, "--output", tmp_path, code=2).text
    assert (tmp_path / name).read_text() == "mine"
