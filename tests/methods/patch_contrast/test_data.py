"""The hold-out, the kNN bank and the file of features."""

import numpy as np
import pytest
import torch

from common.data.arrays import write_rows
from common.errors import UserError
from common.methods.patch_contrast.data import (
    knn_bank,
    read_photos,
    read_training_data,
    read_validation_data,
)
from tests.methods.patch_contrast.inputs import tiny


def test_features_file_grows_batch_by_batch(tmp_path):
    features = torch.randn(1003, 2, 3)
    assert write_rows(tmp_path / "x.npy", features.split([3, 90, 910])) == (1003, 2, 3)
    assert np.array_equal(np.load(tmp_path / "x.npy"), features)


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_held_out_images_survive_a_move_and_leave_a_batch(tmp_path):
    def held_out(folder, *flags):
        root = touch(tmp_path / folder, [f"{number}.jpg" for number in range(50)])
        train, val = read_training_data(tiny("--data_root", root, *flags))
        return len(train), [path.name for path in val.paths], set(train.paths) & set(val.paths)

    size, names, both = held_out("here")
    assert (size, len(names), both) == (45, 5, set())
    assert held_out("there", "--seed", 1)[1] == names
    assert held_out("here", "--batch_size", 48)[0] == 48
    assert held_out("here", "--val_images", 0)[0] == 50


def test_knn_needs_class_folders_and_unseen_images(tmp_path):
    def photos(folder, *names):
        return read_photos(touch(tmp_path / folder, names), "--val_root")

    train = photos("train", "cat/1.jpg", "dog/deep/2.jpg", "dog/3.jpg")
    assert knn_bank(train, photos("val", "dog/4.jpg"), 9).classes.tolist() == ["cat", "dog", "dog"]
    assert len(knn_bank(train, photos("val"), 2)) == 2
    for val in (train, photos("flat", "4.jpg"), photos("other", "fox/4.jpg")):
        assert knn_bank(train, val, 9) is None


def write_splits(root, *folders):
    names = [f"{kind}/{number}.jpg" for kind in ("cat", "dog") for number in range(10)]
    return touch(root, [f"{folder}/{name}" for folder in folders for name in names])


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val"),
        ("Training", "VALIDATION", "Testing"),
        ("train2017", "val2017", "test2017"),
        ("seg_train", "seg_valid", "seg_test"),
        ("train", "eval", "holdout"),
        ("train", "dev"),
        ("train.X1", "val.X"),
        ("train/train", "valid/valid"),
        ("train/images", "val/images"),
        ("images/train", "images/valid", "images/test_set"),
    ],
)
def test_splits_are_not_classes(tmp_path, capsys, folders):
    train, val = read_training_data(tiny("--data_root", write_splits(tmp_path, *folders)))
    for photos, folder in zip((train, val), folders, strict=False):
        assert set(photos.paths) == set((tmp_path / folder).glob("*/*"))
        assert photos.classes.tolist() == ["cat"] * 10 + ["dog"] * 10
    assert set(knn_bank(train, val, 15).classes) == {"cat", "dog"}
    assert not capsys.readouterr().err


def test_test_photos_are_neither_trained_on_nor_probed(tmp_path):
    train, val = read_training_data(tiny("--data_root", write_splits(tmp_path, "train", "test")))
    assert len(val) == 2 and {*train.paths, *val.paths} == set(tmp_path.glob("train/*/*"))
    train, val = read_training_data(tiny("--data_root", tmp_path, "--val_root", tmp_path / "test"))
    assert len(train) == len(val) == 20 and not set(train.paths) & set(val.paths)
    with pytest.raises(UserError, match="only validation or test folders"):
        read_training_data(tiny("--data_root", write_splits(tmp_path / "other", "val")))


def test_splits_below_classes_and_classes_that_sound_like_splits(tmp_path, capsys):
    def splits(root, *folders):
        touch(tmp_path / root, [f"{folder}/1.jpg" for folder in folders])
        parts = read_photos(tmp_path / root, "--data_root").by_split()
        return {split: part.classes.tolist() for split, part in parts.items()}

    assert splits("a", "bus", "train", "bullet_train", "test_tube", "valley") == {}
    assert splits("b", "cat/train", "dog/train", "cat/val") == {
        "train": ["cat", "dog"],
        "val": ["cat"],
    }
    assert splits("c", "train/test", "val/train", "unlabeled") == {
        "train": ["test", ""],
        "val": ["train"],
    }
    assert not capsys.readouterr().err
    assert splits("d", "valid", "invalid") == {"train": ["invalid"], "val": [""]}
    assert "If they are classes, rename them" in capsys.readouterr().err


def test_a_run_that_trained_on_its_val_folder_keeps_its_data(tmp_path, capsys):
    root, path = write_splits(tmp_path / "photos", "train", "val"), tmp_path / "step.pt"
    whole, args = read_photos(root, "--data_root"), tiny("--data_root", root)
    for train, val in (read_training_data(args), (whole.without_pick(4), whole.pick(4))):
        described = train.describe("training") | val.describe("validation")
        torch.save({"data": described}, path)
        args.mode, args.resume_from = "train", path
        again, scored = read_training_data(args)
        assert again.describe("training") | scored.describe("validation") == described
        args.mode, args.checkpoint, args.resume_from = "eval", path, None
        assert list(read_validation_data(args)[0].paths) == list(val.paths)
        assert ("has trained on the val/" in capsys.readouterr().err) == (len(val) == 4)


@pytest.mark.parametrize("folders", [("train_photos", "val_imgs"), ("train", "val", "test_hard")])
def test_a_folder_that_may_be_held_out_is_named(tmp_path, capsys, folders):
    read_training_data(tiny("--data_root", write_splits(tmp_path, *folders)))
    assert f"{folders[-1]} may be meant as held out" in capsys.readouterr().err
