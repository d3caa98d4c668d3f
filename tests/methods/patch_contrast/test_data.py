"""The hold-out, the kNN bank and the file of features."""

import numpy as np
import torch

from common.data.arrays import write_rows
from common.methods.patch_contrast.data import (
    knn_bank,
    read_photos,
    read_training_data,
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
