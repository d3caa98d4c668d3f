"""Folders of videos as the sets of pretraining."""

import numpy as np
import pytest

from common.data import video
from common.errors import UserError
from common.methods.xkd.splits import read_splits
from tests.methods.xkd.helpers import parse_new_run


def write_set(root, folders, count=3):
    rng = np.random.default_rng(0)
    for folder in folders.split():
        for number in range(count):
            frames = rng.integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
            video.write_video(root / folder / f"{number}.MP4", frames, 4, np.zeros(4000))


def read(root):
    args = parse_new_run("--data_dir", root, "--val_share", 0.25, "--workers", 0)
    return read_splits(root, args)[:3]


@pytest.mark.parametrize(
    ("folders", "sizes", "classes"),
    [
        (".", (1, 2, 0), ""),
        ("cat dog/2024 emu", (7, 2, 0), "cat dog emu"),
        (". cat dog", (7, 2, 0), ""),
        ("bus car plane train", (9, 3, 0), "bus car plane train"),
        ("train/cat train/dog val/dog test/cat", (6, 3, 3), "cat dog"),
        ("cat/train cat/test dog/train dog/val", (6, 3, 3), "cat dog"),
        ("train_256 val_256", (3, 3, 0), ""),
    ],
)
def test_folder_layouts(folders, sizes, classes, tmp_path):
    write_set(tmp_path, folders)
    sets = read(tmp_path)
    assert tuple(map(len, sets)) == sizes
    assert len({path for videos in sets for path in videos.paths}) == sum(sizes)
    for videos in sets:
        for path, label in zip(videos.paths, videos.records["label"], strict=True):
            assert classes.split()[label] in path.parts if classes else label == -1


@pytest.mark.parametrize(
    ("folders", "warning", "note"),
    [
        ("train/cat train/dog val/cat val/Dog", "the probes miss them: Dog.", "3 classes"),
        ("train/cat train/dog val/cat test", "", "2 classes"),
        ("train/cat train/dog val", "", "3 videos are in no class folder"),
        ("train/cat train/dog val/0 val/1", "", "no validation folder has the name"),
    ],
)
def test_doubtful_classes_are_named(folders, warning, note, tmp_path, capsys):
    write_set(tmp_path, folders)
    read(tmp_path)
    said = capsys.readouterr()
    assert warning in said.err if warning else not said.err
    assert note in said.out


def test_a_small_val_folder_may_not_lose_a_large_share(tmp_path):
    write_set(tmp_path, "train", 9)
    write_set(tmp_path, "val", 2)
    (tmp_path / "val/lost.mp4").write_text("lost")
    with pytest.raises(UserError, match=r"1 of 3 files of the val set .* --max_bad_share"):
        read(tmp_path)
