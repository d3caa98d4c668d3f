"""Folders of videos as training and validation sets."""

import shutil

import numpy as np
import pytest

from common.data import video
from common.methods.xkd.splits import read_splits
from tests.methods.xkd.helpers import settings


@pytest.mark.parametrize(
    ("folders", "sizes", "classes"),
    [
        ([""], (3, 2), 0),
        (["cat", "dog/2024"], (8, 2), 2),
        (["", "cat", "dog"], (11, 4), 0),
        (["train/cat", "train/dog", "val/dog", "test/cat"], (10, 5), 2),
        (["Train", "Validation"], (5, 5), 0),
        (["training/cat", "training/dog", "valid/cat", "testing/cat"], (10, 5), 2),
    ],
)
def test_folder_layouts(folders, sizes, classes, tmp_path):
    video.write_video(tmp_path / "a.mp4", np.zeros((2, 16, 16, 3), np.uint8), 4, np.zeros(8000))
    for folder in folders:
        (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
        for number in range(5):
            shutil.copy(tmp_path / "a.mp4", tmp_path / "set" / folder / f"{number}.MP4")
    train, val = read_splits(tmp_path / "set", settings(tmp_path))
    assert (len(train), len(val)) == sizes and not set(train.paths) & set(val.paths)
    for split in (train, val):
        expected = [int("dog" in path.parts) if classes else -1 for path in split.paths]
        assert split.records["label"].tolist() == expected


def test_videos_beside_a_train_folder_are_named(tmp_path, capsys):
    root = tmp_path / "set"
    for name in ("train/a.mp4", "train/b.mp4", "train/c.mp4", "car/a.mp4", "loose.mp4"):
        video.write_video(root / name, np.zeros((2, 16, 16, 3), np.uint8), 4, np.zeros(8000))
    (root / "labels.csv").touch()
    read_splits(root, settings(tmp_path))
    assert "these are not read: car, loose.mp4\n" in capsys.readouterr().err
    (root / "train").rename(root / "tram")
    assert sum(map(len, read_splits(root, settings(tmp_path)))) == 5
    assert "not read" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folders", "warning", "note"),
    [
        ("training testing", "trained on: testing.", ""),
        ("train_256 val_256", "trained on: val_256.", ""),
        ("TrainSet TestSet", "trained on: TestSet.", ""),
        ("balanced_train_segments eval_segments", "trained on: eval_segments.", ""),
        ("videos/train videos/val", "trained on: videos/val.", "fewer than two subfolders"),
        ("cat/train cat/test dog/train dog/val", "trained on: cat/test, dog/val.", ""),
        ("cat dog test", "trained on: test.", ""),
        ("train/cat train/dog val/cat val/Dog", "probes therefore miss: Dog.", "3 classes"),
        ("train/cat train/dog val", "", "2 videos are in no class folder"),
        ("train/cat train/dog val/0 val/1", "", "no validation folder has the name"),
        ("training contest festival", "", "evaluate: contest, festival, training"),
        ("test_drive parking", "", "2 classes"),
    ],
)
def test_doubtful_layouts_are_named(folders, warning, note, tmp_path, capsys):
    video.write_video(tmp_path / "a.mp4", np.zeros((2, 16, 16, 3), np.uint8), 4, np.zeros(8000))
    for folder in folders.split():
        (tmp_path / "set" / folder).mkdir(parents=True)
        for name in ("a.mp4", "b.mp4") if "/" in folders else ("a.mp4", "b.mp4", "c.mp4"):
            shutil.copy(tmp_path / "a.mp4", tmp_path / "set" / folder / name)
    read_splits(tmp_path / "set", settings(tmp_path))
    said = capsys.readouterr()
    assert warning in said.err if warning else not said.err
    assert note in said.out
