"""The mIoU probe: its masks, its fit, and its score."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import nn

from common import upgrade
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

    scores, table = probe_of(root)(Colours())
    assert (scores, table) == probe_of(root, "--batch_size", 3)(Colours())
    assert 0.9 < scores["miou_low"] < scores["miou"] < scores["miou_high"]
    assert [row["class"] for row in table] == ["red", "green", "blue"]
    assert np.mean([row["IoU"] for row in table]) == pytest.approx(scores["miou"])
    commonest = np.eye(3)[read_masks(root, "train")].sum(0).argmax(2)
    truth = read_masks(root, "val")
    guess = np.broadcast_to(commonest, truth.shape)
    expected = jaccard_score(truth.flatten(), guess.flatten(), average=None)
    assert [row["by position alone"] for row in table] == pytest.approx(expected)
    assert scores["miou_position"] == pytest.approx(expected.mean())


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


COLOURS = np.array([[0, 0, 0], [0, 0, 255], [128, 0, 0], [224, 224, 192]], np.uint8)


def with_palette(numbers, colours):
    mask = Image.fromarray(numbers)
    mask.putpalette(colours.tobytes())
    return mask


def own_palette(numbers):
    """As an optimiser leaves it: only the colours in use."""
    used, indices = np.unique(numbers, return_inverse=True)
    return with_palette(indices.astype(np.uint8), COLOURS[used])


def rewrite(root, change):
    """The masks as they were. Now they are what `change` makes of their numbers."""
    before = read_masks(root, "val")
    for path in root.glob("*/masks/*"):
        mask = change(np.asarray(Image.open(path)))
        (Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask).save(path)
    return before


def classes_of(root, *flags):
    return np.stack(probe_of(root, *flags).val.masks)


SPELLINGS = {
    "16 bits": lambda x: x.astype(np.uint16),
    "R = G = B": lambda x: np.dstack([x] * 3),
    "palette": lambda x: with_palette(x, COLOURS[::-1]),
    "a palette each": own_palette,
    "colours": lambda x: COLOURS[x],
    "spread greys": lambda x: 100 * x,
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_each_spelling_gives_the_same_classes(root, kind):
    expected = rewrite(root, SPELLINGS[kind])
    assert np.array_equal(classes_of(root), expected)
    (root / "classes.txt").unlink()
    assert np.array_equal(classes_of(root), expected)


def test_a_mask_is_turned_upright_and_255_is_ignored(root):
    numbers, exif = np.array([[0, 2], [255, 1]], np.uint8).repeat(16, 0).repeat(24, 1), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(numbers)).save(root / "val/masks/0.png", exif=exif)
    assert probe_of(root).val.labels(0)[::128, ::128].tolist() == [[0, 2], [-1, 1]]


def test_ignore_index_says_what_n_of_n_classes_is(root):
    before = rewrite(root, lambda x: x + 1).astype(int)
    with pytest.raises(UserError, match=r"--ignore_index 3 if .* or 0 if"):
        probe_of(root)
    assert np.array_equal(classes_of(root, "--ignore_index", 0), before)
    assert probe_of(root, "--ignore_index", 0).names == ["red", "green", "blue"]
    assert probe_of(root, "--ignore_index", 3).names == ["green", "blue"]
    assert np.array_equal(classes_of(root, "--ignore_index", 3), np.where(before < 2, before, -1))
    with pytest.raises(UserError, match="--ignore_index 7 is none of them"):
        probe_of(root, "--ignore_index", 7)


def test_the_unlabelled_one_of_several_greys_must_be_named(root):
    before = rewrite(root, lambda x: np.uint8([0, 128, 255])[x]).astype(int)
    (root / "classes.txt").write_text("road\nsky\n")
    with pytest.raises(UserError, match="give the unlabelled value"):
        probe_of(root)
    assert np.array_equal(classes_of(root, "--ignore_index", "0x000000"), before - 1)
    assert probe_of(root, "--ignore_index", 0).names == ["128", "255"]


def test_both_splits_have_one_white_level(root):
    for photo in list(root.glob("*/images/*")):
        level = 4000 if photo.parent.parent.name == "train" else 900
        photo.unlink()
        pixels = np.random.randint(level, size=(32, 48), dtype=np.uint16)
        Image.fromarray(pixels).save(photo.with_suffix(".png"))
    probe = probe_of(root)
    assert probe.train.loader.dataset.white == probe.val.loader.dataset.white == [0, 4095]


@pytest.mark.parametrize("is_soft", [False, True])
def test_black_and_white_are_two_classes(root, is_soft):
    def black_and_white(numbers):
        mask = Image.fromarray(np.uint8(255) * (numbers > 0))
        return mask.resize((24, 16)).resize(mask.size) if is_soft else mask

    before = rewrite(root, black_and_white)
    (root / "classes.txt").unlink()
    found = classes_of(root)
    assert set(found.flat) == {0, 1} and (found == (before > 0)).mean() > 0.99


def test_what_the_classes_do_not_explain_is_refused(root):
    path = root / "val/masks/0.png"
    Image.new("L", (48, 32), 9).save(path)
    with pytest.raises(UserError, match=r"up to 9, but classes\.txt lists 3"):
        probe_of(root)
    for flag in (9, "rest"):
        assert (classes_of(root, "--ignore_index", flag)[0] == -1).all()

    (root / "classes.txt").unlink()
    Image.new("RGB", (48, 32), "red").save(path)
    with pytest.raises(UserError, match="0xff0000"):
        probe_of(root)
    assert probe_of(root, "--ignore_index", "0xFF0000").classes == 3


UNCLEAR = {
    "soft edges": lambda x: Image.fromarray(100 * x).resize((24, 16)).resize((48, 32)),
    "up to 255, and not all": lambda x: np.uint8([0, 128, 255])[x],
    "some masks mark with 1": lambda x: np.uint8(255 if x[0, 0] else 1) * (x > 0),
}


@pytest.mark.parametrize("cause", UNCLEAR)
def test_unclear_masks_are_refused(root, cause):
    rewrite(root, UNCLEAR[cause])
    (root / "classes.txt").unlink()
    with pytest.raises(UserError, match=cause):
        probe_of(root)


def test_an_older_run_ignores_what_it_ignored(root):
    saved = upgrade.stored_file({"format": 1, "args": {"method": "patch_contrast"}})
    before = rewrite(root, lambda x: x + 1).astype(int)
    found = classes_of(root, "--ignore_index", saved["args"]["ignore_index"])
    assert np.array_equal(found, np.where(before < 2, before + 1, -1))


def test_bad_masks_are_named(root):
    path, photo = root / "val/masks/1.png", root / "val/images/1.jpg"
    good = Image.open(path).copy()
    good.resize((9, 6)).save(path)
    with pytest.raises(UserError, match=r"1.png is \(9, 6"):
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
    with pytest.raises(
        UserError, match=r"--probe_root: .*val is missing. It needs train/ and val/"
    ):
        probe_of(root)


def test_a_damaged_mask_is_named_and_left_out(root, capsys):
    (root / "train/masks/1.png").write_text("no picture")
    assert probe_of(root)(Colours())[0]["miou"] > 0.9
    assert "masks/1.png" in capsys.readouterr().err


def test_too_few_or_too_many_classes_are_refused(root):
    (root / "classes.txt").write_text("red\n")
    with pytest.raises(UserError, match="too few"):
        probe_of(root, "--ignore_index", "rest")
    (root / "classes.txt").unlink()
    Image.fromarray(np.full((32, 48), 65535, np.uint16)).save(root / "val/masks/0.png")
    with pytest.raises(UserError, match="over 1000"):
        probe_of(root, "--ignore_index", "rest")


def test_the_probe_is_not_fitted_to_a_copy_of_a_scored_photo(root):
    shutil.copy(root / "val/images/0.jpg", root / "train/images/0.jpg")
    assert len(probe_of(root).train.masks) == 11
    assert len(probe_of(root, "--allow_overlap").train.masks) == 12
