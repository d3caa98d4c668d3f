"""The mIoU probe: its masks, its fit, its score, and the warnings at a run's end."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import nn

from common.errors import UserError
from common.methods.patch_contrast import probes, segmentation
from common.run import Run
from tests.methods.patch_contrast.inputs import read_photos, tiny, write_masked_photos


class Colours(nn.Module):
    """A backbone whose tokens are the mean colours of 4 x 4 patches."""

    def forward(self, images):
        return F.avg_pool2d(images.float(), 4).flatten(2).mT


@pytest.fixture
def root(tmp_path):
    return write_masked_photos(tmp_path)


def probe_of(root, *flags):
    return segmentation.MiouProbe(tiny("--probe_root", root, *flags))


def read_masks(root, split):
    return np.stack([Image.open(path) for path in sorted(root.glob(f"{split}/masks/*"))])


@pytest.mark.slow
def test_the_probe_finds_colours_and_its_baseline_equals_scikit_learn(root):
    from sklearn.metrics import jaccard_score

    scores = probe_of(root)(Colours())
    assert scores["miou"] > 0.9 and scores == probe_of(root, "--batch_size", 3)(Colours())
    commonest = np.eye(3)[read_masks(root, "train")].sum(0).argmax(2)
    truth = read_masks(root, "val")
    guess = np.broadcast_to(commonest, truth.shape)
    expected = jaccard_score(truth.flatten(), guess.flatten(), average="macro")
    assert scores["miou_position"] == pytest.approx(expected)


@pytest.mark.slow
def test_the_fit_equals_scikit_learn():
    from sklearn.linear_model import LogisticRegression

    tokens = 3 * torch.randn(400, 5) + 1
    labels = (tokens[:, :3] + torch.randn(400, 3)).argmax(1)
    standardised = (tokens - tokens.mean(0)) / tokens.std(0)
    peer = LogisticRegression(C=0.01, tol=1e-8).fit(standardised, labels)
    chances = segmentation._fit(tokens, F.one_hot(labels).float())(tokens).softmax(1)
    assert chances.numpy() == pytest.approx(peer.predict_proba(standardised), abs=2e-3)


def test_a_large_set_is_sampled(root, monkeypatch):
    monkeypatch.setattr(segmentation, "_MAX_IMAGES", 3)
    monkeypatch.setattr(segmentation, "_MAX_TOKENS", 30)
    shapes, fit = [], segmentation._fit
    monkeypatch.setattr(segmentation, "_fit", lambda x, y: shapes.append(x.shape) or fit(x, y))
    probe = probe_of(root)
    assert probe(Colours()) == probe(Colours()) and shapes == [(30, 3)] * 2
    assert probe.describe()["--probe_root val images"] == 3


@pytest.mark.parametrize("kind", ["grey", "palette", "16 bits", "turned"])
def test_a_mask_holds_numbers_and_some_are_ignored(root, kind):
    numbers = np.array([[0, 2], [255, 3]], np.uint8).repeat(16, 0).repeat(24, 1)
    mask, exif = Image.fromarray(numbers), Image.Exif()
    if kind == "palette":
        mask.putpalette(list(range(255, -1, -1)) * 3)
    elif kind == "16 bits":
        mask = Image.fromarray(np.where(numbers == 3, 257, numbers.astype(np.uint16)))
    elif kind == "turned":
        mask, exif[ExifTags.Base.Orientation] = mask.rotate(90, expand=True), 6
    mask.save(root / "val/masks/0.png", exif=exif)
    _, val = segmentation.read_splits(root, tiny())
    assert val.mask(0)[::128, ::128].tolist() == [[0, 2], [-1, -1]]

    (root / "classes.txt").unlink()
    _, val = segmentation.read_splits(root, tiny())
    assert val.mask(0)[-1, ::128].tolist() == [-1, 257 if kind == "16 bits" else 3]


def test_bad_masks_are_named(root):
    path, photo = root / "val/masks/1.png", root / "val/images/1.jpg"
    good = Image.open(path).copy()
    for mask, message in ((good.convert("RGB"), "holds colours"), (good.resize((9, 6)), "is 9x6")):
        mask.save(path)
        with pytest.raises(UserError, match=f"1.png {message}"):
            probe_of(root)

    good.save(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(photo).copy().save(photo, exif=exif)
    with pytest.raises(UserError, match=r"1\.jpg is 32x48 when upright"):
        probe_of(root)
    path.unlink()
    with pytest.raises(UserError, match=r"have no mask: .*1\.png"):
        probe_of(root)
    shutil.rmtree(root / "val")
    with pytest.raises(UserError, match=r"--probe_root: .*val/images does not exist"):
        probe_of(root)


def test_a_damaged_mask_is_named_and_left_out(root, capsys):
    (root / "train/masks/1.png").write_text("no picture")
    assert probe_of(root)(Colours())["miou"] > 0.9
    assert "masks/1.png" in capsys.readouterr().err


def test_too_few_or_too_many_classes_are_refused(root):
    (root / "classes.txt").write_text("red\n")
    with pytest.raises(UserError, match="1 of the classes"):
        probe_of(root)
    (root / "classes.txt").unlink()
    Image.fromarray(np.full((32, 48), 65535, np.uint16)).save(root / "val/masks/0.png")
    with pytest.raises(UserError, match="List the classes"):
        probe_of(root)


def test_masks_are_not_trained_on(root):
    with pytest.raises(UserError, match="holds the masks"):
        probe_of(root).check_apart_from(read_photos(root / "train"))
    with pytest.raises(UserError, match=r"--val_root .* holds the masks"):
        probe_of(root).check_apart_from(read_photos(root / "val"), "--val_root")


@pytest.mark.parametrize(
    ("changes", "warned"),
    [
        ({"miou": 0.51}, {}),
        ({"miou": 0.49, "correspondence": 0.6}, {}),
        ({"miou": 0.49}, {"correspondence": "the --init model"}),
        ({"miou": 0.47, "correspondence": 0.6}, {"miou": "made the features worse"}),
        ({"miou": 0.1, "correspondence": 0.6}, {"miou": "commonest class"}),
        ({"miou": 0.51, "knn": 0.1}, {"knn": "made the features worse"}),
        ({"miou": 0.51, "correspondence": 0.1}, {"correspondence": "own position"}),
    ],
)
def test_an_adapted_run_warns_of_harm_and_of_no_gain(tmp_path, changes, warned):
    args = SimpleNamespace(out_dir=tmp_path, seed=0, precision="fp32", init="a model")
    run, first = Run(args), {"correspondence": 0.5, "knn": 0.7, "miou": 0.5}
    baselines = {"correspondence_same_index": 0.2, "knn_majority": 0.1, "miou_position": 0.15}
    about = {"architecture": {"no_embed_class": False}, **probes.first_values(first)}
    probes.judge(run, first | baselines | changes, about)
    alerts = run._progress["alerts"]
    assert alerts.keys() == warned.keys() and all(warned[name] in alerts[name] for name in warned)
    assert [value for value, _ in run._progress["baselines"].values()].count(0.15) == 1
