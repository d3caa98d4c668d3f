"""Folders of frames that hold other images too."""

import random
from pathlib import Path

import pytest
from PIL import Image

from common.errors import UserError
from common.methods.mmvid import data
from common.methods.mmvid.footage import one_series
from tests.methods.mmvid.test_data import parse


def named(template, numbers=range(1, 5)):
    return [Path(template.format(number)) for number in numbers]


@pytest.mark.parametrize(
    ("frames", "others"),
    [
        ("img_{:05}.jpg", ["flow_x_{:05}.jpg", "flow_y_{:05}.jpg"]),
        ("img_{:05}.jpg", ["x_{:05}.jpg", "y_{:05}.jpg"]),
        ("frame-{:06}.color.png", ["frame-{:06}.depth.png"]),
        ("{:04}.png", ["{:04}_mask.png", "{:04}_edges.png"]),
        ("{:04}.jpg", ["{:04}.png"]),
        ("rgb_100{}.png", ["depth_200{}.png"]),
        ("left_{}.png", ["right_{}.png"]),
        ("cam0_{}.png", ["cam1_{}.png"]),
        ("mask_{}.png", ["cover.png"]),
        ("flow_of_water_{}.png", ["flow_of_water_{}_depth.png"]),
        ("{:04}.png", ["thumbnail.jpg", "poster_1080.jpg", "folder.jpg", "0002 (1).png"]),
    ],
)
def test_one_series_is_kept(frames, others):
    images = {*named(frames), *(image for other in others for image in named(other))}
    assert one_series(sorted(images)) == named(frames)


def test_ordinary_folders_keep_every_image():
    rng = random.Random(0)
    for images in [
        named("{}.png", "abcd"),
        named("{}.png") + named("{}.JPG", [5, 6]),
        named("intro_{}.png") + named("take2_{}.png", [5, 6, 7]),
        named("view_{}.png", range(300)),
        named("12-00-{:02}.png") + named("12-01-{:02}.png"),
        *(named("{:032x}.png", [rng.getrandbits(128) for _ in range(n)]) for n in range(1, 30)),
    ]:
        assert one_series(images) == images


def test_the_user_is_told_once_and_can_choose(tmp_path, capsys):
    for video in "ab":
        (tmp_path / video).mkdir()
        for series, reds in {"img": [10, 20, 30], "flow_x": [1, 2, 3, 4]}.items():
            for red in reds:
                file = tmp_path / video / f"{series}_{red}.png"
                Image.new("RGB", (8, 8), (red, 0, 0)).save(file)

    def reds(flags=""):
        args = parse(tmp_path, f"--val_folder {tmp_path} --video_only {flags}")
        footage = data.read_validation_data(args).main_footage
        return footage.read(1, range(footage.lengths[1]))[:, 0, 0, 0].tolist()

    assert reds() == [10, 20, 30]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "2 folders" in warning and "flow_x_1.png" in warning and "--frame_pattern" in warning
    assert reds("--frame_pattern flow_*") == [1, 2, 3, 4] and not capsys.readouterr().err
    with pytest.raises(UserError, match="--frame_pattern"):
        reds("--frame_pattern rgb_*")
