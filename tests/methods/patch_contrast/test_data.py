"""The hold-out, the kNN bank and the file of features."""

import numpy as np
import torch

from common.data.files import write_rows
from common.methods.patch_contrast.data import knn_bank, read_sets
from tests.methods.patch_contrast.inputs import read_photos, tiny


def test_features_file_grows_batch_by_batch(tmp_path):
    features = torch.randn(1003, 2, 3)
    assert write_rows(tmp_path / "x.npy", features.split([3, 90, 910])) == (1003, 2, 3)
    assert np.array_equal(np.load(tmp_path / "x.npy"), features)


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def sets_of(root, *flags):
    args = tiny("--data_root", root, *flags)
    args.resume_from = None
    return read_sets(args)


def test_held_out_images_survive_a_move_and_leave_a_batch(tmp_path):
    def held_out(folder, *flags):
        root = touch(tmp_path / folder, [f"{number}.jpg" for number in range(50)])
        train, val, *_ = sets_of(root, *flags)
        return len(train), [path.name for path in val.paths], set(train.paths) & set(val.paths)

    size, names, both = held_out("here")
    assert (size, len(names), both) == (45, 5, set())
    assert held_out("there", "--seed", 1)[1] == names
    assert held_out("here", "--batch_size", 48)[0] == 48
    assert held_out("here", "--val_images", 0)[0] == 50


def test_knn_needs_class_folders(tmp_path):
    def photos(folder, *names):
        return read_photos(touch(tmp_path / folder, names))

    train = photos("train", "cat/1.jpg", "dog/deep/2.jpg", "dog/3.jpg")
    assert knn_bank(train, photos("val", "dog/4.jpg"), 9).classes.tolist() == ["cat", "dog", "dog"]
    assert len(knn_bank(train, photos("val"), 2)) == 2
    for val in (photos("flat", "4.jpg"), photos("other", "fox/4.jpg")):
        assert knn_bank(train, val, 9) is None


def test_splits_are_not_classes_and_masks_are_not_photos(tmp_path):
    folders = [f"{split}/{kind}" for split in ("train", "val") for kind in ("images", "masks")]
    names = [f"{folder}/{label}/1.png" for folder in folders for label in ("cat", "dog")]
    train, val, *_ = sets_of(touch(tmp_path, names))
    assert list(train.paths) == sorted(tmp_path.glob("train/images/*/*"))
    assert list(val.paths) == sorted(tmp_path.glob("val/images/*/*"))
    assert train.classes.tolist() == val.classes.tolist() == ["cat", "dog"]
