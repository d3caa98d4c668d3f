"""The folders that name a split."""

import pytest

from common.data import split_folders
from common.data.split_folders import split_of


def test_names_of_splits():
    names = ["Training", "val2017", "dev", "Evaluation", "test_set", "valley", "my_val_clips"]
    assert list(map(split_of, names)) == ["train", "val", "val", "val", "test", None, None]
    assert split_of("my_val_clips", anywhere=True) == "val"
    assert split_of("medieval_device", anywhere=True) is None


def read(*folders):
    places = split_folders.read([f"{folder}/1.jpg" for folder in folders])
    return [f"{side} {label}".strip() for side, label in zip(*places, strict=True)]


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val"),
        ("Training", "VALIDATION", "Testing"),
        ("train2017", "val2017", "test2017"),
        ("seg_train", "seg_valid", "seg_test"),
        ("train", "eval", "holdout"),
        ("train", "dev", "test_hard"),
        ("train_photos", "val_imgs"),
        ("train.X1", "val.X"),
        ("train/train", "valid/valid"),
        ("train/images", "val/images"),
        ("images/train", "images/valid", "images/test_set"),
    ],
)
def test_splits_are_not_classes(folders):
    sides = ["train", "val", "test"][: len(folders)]
    found = read(*(f"{folder}/{label}" for folder in folders for label in ("cat", "dog")))
    assert found == [f"{side} {label}" for side in sides for label in ("cat", "dog")]


@pytest.mark.parametrize(
    "expected",
    [
        {name: f"train {name}" for name in ("bus", "train", "bullet_train", "test_tube", "valley")},
        {"bullet_train": "train bullet_train", "test_tube": "train test_tube"},
        {"cat/train": "train cat", "dog/train": "train dog", "cat/val": "val cat"},
        {"train/cat": "train cat", "train/cat/val": "val cat", "train/dog/x/test": "test dog"},
        {"train/test": "train test", "val/test": "val test", "val/train": "val train"},
        {"train/cat": "train cat", "val/cat": "val cat", "unlabeled": "train"},
        {"cat": "train cat", "dog": "train dog", "test": "test"},
        {"train/images": "train", "train/masks": "mask", "val/images": "val", "val/masks": "mask"},
        {"images": "train images", "annotations/deep": "mask"},
        {"valid": "train valid", "invalid": "train invalid"},
        {"set/train": "train set", "set/test_final": "test set"},
        {"gloves": "train gloves", "masks": "train masks"},
    ],
)
def test_sides_and_classes_at_any_depth(expected):
    assert dict(zip(expected, read(*expected), strict=True)) == expected
