"""The plain command: its recipe, class folders, the cached tokens, and adding a tag."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import train_tagger
from common.data.label_files import read_records
from common.errors import UserError
from common.methods.tagger import data, tokens
from tests.helpers import assert_same_run, column, newest, run
from tests.methods.tagger.conftest import SCRIPT
from tests.methods.tagger.test_backbones import save_tiny
from tests.methods.tagger.test_metrics import score

HUES = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200), "grey": (120, 120, 120)}


class Many:
    """Stands in for the labels of so many images, with two tags."""

    def __init__(self, count):
        self.paths = range(count)

    def has_one_each(self):
        return False

    def counts(self):
        return np.array([1, 2])


@pytest.mark.parametrize(
    ("flags", "count", "expected"),
    [
        ("", 9_999, "small facebook/dinov2-small pretrained frozen"),
        ("--epochs 3 --lr 0.1", 10_000, "small facebook/dinov2-small pretrained"),
        ("", 1_000_001, "paper tresnet_l"),
        ("--freeze_backbone 0", 100, "small facebook/dinov2-small pretrained"),
        ("--model_name a/b --image_size 64", 100, "small a/b pretrained frozen"),
        ("--model_name resnet50.a1_in1k --ema 0.97", 100, "paper resnet50.a1_in1k pretrained"),
        ("--model_name resnet50", 100, "paper resnet50"),
        ("--model_name tresnet_m --pretrained", 100, "paper tresnet_m pretrained"),
        ("--num_of_groups 32", 100, "paper tresnet_l"),
        ("--preset linear --freeze_backbone", 100, "linear tresnet_l pretrained frozen"),
        ("--model_name resnet50 --freeze_backbone --pretrained 0", 100, "paper resnet50 frozen"),
    ],
)
def test_the_recipe_follows_the_flags_and_the_size(flags, count, expected, monkeypatch):
    monkeypatch.setattr(train_tagger.backbones, "nearest_size", lambda name, flag, side: side)
    monkeypatch.setattr(train_tagger.words, "reads_text", lambda name, flag: False)  # a download
    args = train_tagger.parse_args(["--imgs_train", "photos", *flags.split()])
    args.global_batch = args.batch_size
    train_tagger.settle(args, Many(count), None)
    words = [args.preset, args.model_name, *["pretrained"][: args.pretrained]]
    assert [*words, *["frozen"][: args.freeze_backbone]] == expected.split()
    if "--ema" not in flags and args.preset != "linear":  # the average forgets its start
        assert args.ema <= 0.997 and args.ema ** (args.epochs * -(-count // 56)) < 1e-3


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("cat/1 dog/2", ["cat", "dog"]),
        ("train/cat/1 train/dog/2 val/dog/3", ["cat", "dog", "dog"]),
        ("pets/cat/1 pets/dog/young/2", ["cat", "dog"]),
        ("3 cat/1 dog/2", [None, "cat", "dog"]),  # a loose image has no label, and is counted
        ("images/1 images/2", None),
    ],
)
def test_class_folders_are_labels(names, expected, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.png").touch()
    args = train_tagger.parse_args([])
    if expected is None:
        with pytest.raises(UserError, match="no two folders"):
            read_records(str(tmp_path), None, args)
    else:
        records = read_records(str(tmp_path), None, args)
        assert [each.tags[0] if each.path else None for each in records] == expected
        (tmp_path / f"{names.split()[0]}.caption").touch()  # then the folders may be no classes
        with pytest.raises(UserError, match="Check --sidecar_suffix"):
            read_records(str(tmp_path), None, args)


def test_log_odds_give_the_softmax_and_stay_finite():
    logits = torch.randn(50, 4) * torch.logspace(-2, 2, 50)[:, None]
    odds = train_tagger.log_odds(logits)
    torch.testing.assert_close(odds.sigmoid(), logits.softmax(1))
    torch.testing.assert_close(train_tagger.log_odds(torch.tensor([[90.0, 0]]))[0, 0].item(), 90.0)


def test_a_tag_on_every_image_has_no_ap():
    scores = score(np.float32([[1, 0], [0, 1]]), np.array([[True, True], [True, False]]))
    assert np.isnan(scores.ap[0]) and scores.ap[1] == 0.5
    assert np.isnan(score(np.float32([[1]]), np.array([[True]])).interval).all()


def write_classes(folder, names, count, seed=0, strength=1):
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(55, size=(28, 28, 3)) + strength * np.array(HUES[name])
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The flags of a run on three class folders, and that run."""
    folder = tmp_path_factory.mktemp("plain")
    images = write_classes(folder / "images", ["red", "green", "blue"], 30)
    (images / "red/broken.png").write_text("no image")
    model = save_tiny("dinov2", folder / "model")
    flags = ["--imgs_train", images, "--model_name", model, "--image_size", 28, "--workers", 0]
    flags += ["--epochs", 15]
    text = run(SCRIPT, *flags, "--out_dir", folder / "run").text
    assert text.count("--preset small, for") == 1 and "broken.png" in text
    return flags, folder / "run"


@pytest.mark.slow
def test_one_class_each_gives_a_classifier(plain, tmp_path):
    _, folder = plain
    assert column(folder, "val/top1")[-1] == 1 and column(folder, "val/images")[-1] >= 19
    assert "Confusion matrix" in (folder / "report.html").read_text()
    again = run(SCRIPT, "--mode", "eval", "--checkpoint", folder).metrics
    assert again["val/top1"] == 1 and again["val/largest_class"] < 0.4

    tagger, images = train_tagger.load(folder), [np.full((28, 28, 3), 27, np.uint8)]
    (best,), (every,) = tagger.predict(images), tagger.predict(images, threshold=0)
    assert list(best) == list(every)[:1] and sum(every.values()) == pytest.approx(1, abs=1e-3)

    pytest.importorskip("onnxscript")
    run(SCRIPT, "--mode", "export", "--checkpoint", folder, "--output", tmp_path / "m.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    (odds,) = session.run(None, {"input": np.full((1, 3, 28, 28), 27 / 255, np.float32)})
    assert 1 / (1 + np.exp(-odds[0])) == pytest.approx([every[x] for x in tagger.tags], abs=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["multi_label"]) is False


@pytest.mark.slow
def test_a_frozen_backbone_runs_once_and_is_stored_once(plain, tmp_path):
    flags, folder = plain
    assert len({path.stat().st_ino for path in folder.rglob("*.pt")}) == 1
    saved, name = newest(folder), "backbone.net.pos_embed"
    assert saved["ema"][name].data_ptr() == saved["model"][name].data_ptr()
    train_tagger.load(shutil.copy(folder / "best.pt", tmp_path / "alone.pt"))

    stopped = run(SCRIPT, *flags, "--stop_after", 7, "--out_dir", tmp_path / "run")
    assert "\n0 of" not in stopped.stdout
    run(SCRIPT, "--resume", tmp_path / "run", env={"XDG_CACHE_HOME": str(tmp_path / "empty")})
    assert_same_run(folder, tmp_path / "run")

    losses = []
    for name, more in {"cached": ["--nproc", 2], "plain": ["--arb", "auto"]}.items():
        few = ["--dropout", 0, "--batch_size", 100, "--log_every", 1, "--epochs", 5, *more]
        images = ["--imgs_train", write_classes(tmp_path / name / "images", ["red", "blue"], 8)]
        run(SCRIPT, *flags, *few, *images, "--image_size", 56, "--out_dir", tmp_path / name / "run")
        losses.append(column(tmp_path / name / "run", "loss"))
    assert losses[0] == pytest.approx(losses[1], rel=0.02)  # the cache holds float16


@pytest.mark.slow
@pytest.mark.parametrize("multi_label", [False, True])
def test_a_tag_is_added_and_the_others_stay(plain, multi_label, tmp_path):
    flags, parent = plain
    if multi_label:
        own = ["--multi_label", "--batch_size", 28]
        run(SCRIPT, *flags, *own, "--out_dir", parent := tmp_path / "parent")
    images = write_classes(tmp_path / "new", ["grey", "red"], 8, seed=1)
    command = ["--imgs_train", images, "--model_path", parent, "--workers", 0]
    run(SCRIPT, *command, "--out_dir", tmp_path / "run")
    old, new = newest(parent), newest(tmp_path / "run")
    assert new["about"]["tags"] == ["blue", "green", "red", "grey"]
    for name in ("multi_label", "gamma_neg", "batch_size", "lr", "augment", "freeze_backbone"):
        assert new["args"][name] == old["args"][name]
    assert column(tmp_path / "run", "val/images")[-1] == 4
    for name, value in old["ema"].items():
        rows = slice(2 if name in ("head.weight", "head.bias") else None)
        torch.testing.assert_close(new["ema"][name][rows], value[rows])

    paths = [write_classes(tmp_path / "unseen", [x], 1, seed=2) / x / "0.png" for x in HUES]
    tagger = train_tagger.load(tmp_path / "run")
    red, grey = tagger.predict([paths[0], paths[3]], threshold=0)
    assert (max(red, key=red.get), max(grey, key=grey.get)) == ("red", "grey")
    found = tagger.predict(paths[1:3], threshold=0, exclude_tags=["red", "grey"])
    assert [next(iter(tags)) for tags in found] == ["green", "blue"]  # which were left out


@pytest.mark.slow
def test_noise_scores_at_chance(plain, tmp_path):
    for side, seed in (("train", 1), ("val", 2)):
        write_classes(tmp_path / "noise" / side, HUES, 40, seed, strength=0)
    result = run(SCRIPT, *plain[0], "--imgs_train", tmp_path / "noise", "--out_dir", tmp_path / "r")
    assert column(tmp_path / "r", "val/top1")[-1] < 0.36 and "learned nothing" in result.stderr


@pytest.mark.slow
def test_the_default_beats_logistic_regression_on_coco(real_data, tmp_path):
    tables = [real_data / f"coco_mini/{side}.csv" for side in ("train", "val")]
    flags = ["--label_train", tables[0], "--label_val", tables[1], "--image_size", 112]
    run(SCRIPT, *flags, "--workers", 0, "--out_dir", tmp_path)

    args = train_tagger.parse_args(["--resume", str(tmp_path)])
    args.resume_from, model = None, train_tagger.load(tmp_path, "cpu").model
    train, val, *_ = data.read_training_data(args, None)
    found = []
    for labels, dtype in ((train, np.float16), (val, np.float32)):
        samples = train_tagger.Samples(labels.paths, args, labels)
        rows = tokens.Tokens(samples, model, args, dtype).rows.floats(range(len(samples)))
        targets = np.stack([labels.multi_hot(index) for index in range(len(samples))])
        found += [model.head.pool(rows).flatten(1).numpy(), targets]
    x, y, val_x, val_y = found
    present = val_y.any(0)
    for strength in (0.001, 0.01, 0.1):
        peer = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(C=strength)))
        scores = peer.fit(x, y[:, present]).decision_function(val_x)
        peers = 100 * average_precision_score(val_y[:, present], scores)
        assert column(tmp_path, "val/mAP")[-1] >= peers

    with torch.no_grad():  # the probabilities add up to about the number of tags
        assert model(rows).sigmoid().sum() / val_y.sum() == pytest.approx(1, abs=0.25)
