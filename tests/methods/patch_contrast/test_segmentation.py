"""The mIoU probe: its masks, its fit, and its score."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import nn

from common.errors import UserError
from common.methods.patch_contrast import segmentation
from tests.methods.patch_contrast.inputs import tiny, write_masked_photos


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
    assert probe.description["--probe_root val images"] == 3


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
    probe = probe_of(root)
    assert probe.val.labels(0, probe.classes)[::128, ::128].tolist() == [[0, 2], [-1, -1]]

    (root / "classes.txt").unlink()
    assert probe_of(root).classes == (258 if kind == "16 bits" else 4)


def test_bad_masks_are_named(root):
    path, photo = root / "val/masks/1.png", root / "val/images/1.jpg"
    good = Image.open(path).copy()
    for mask, message in (
        (good.convert("RGB"), "holds colours"),
        (good.resize((9, 6)), r"is \(9, 6"),
    ):
        mask.save(path)
        with pytest.raises(UserError, match=f"1.png {message}"):
            probe_of(root)

    good.save(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(photo).copy().save(photo, exif=exif)
    with pytest.raises(UserError, match=r"1\.jpg is \(32, 48\) when upright"):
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
    with pytest.raises(UserError, match="too few"):
        probe_of(root)
    (root / "classes.txt").unlink()
    Image.fromarray(np.full((32, 48), 65535, np.uint16)).save(root / "val/masks/0.png")
    with pytest.raises(UserError, match="over 1000"):
        probe_of(root)


def test_the_probe_is_not_fitted_to_a_copy_of_a_scored_photo(root):
    shutil.copy(root / "val/images/0.jpg", root / "train/images/0.jpg")
    assert len(probe_of(root).train.masks) == 11
    assert len(probe_of(root, "--allow_overlap").train.masks) == 12
