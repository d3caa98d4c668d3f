"""Vocabularies, and each image's tags."""

import pytest
from PIL import Image

from common.errors import UserError
from common.methods.tagger.data import read_training_data, read_vocabulary
from tests.methods.tagger.test_script import flags


@pytest.fixture
def read(tmp_path):
    """The training labels of images with these sidecars: the vocabulary, and each one's places."""

    def read(sidecars, options=""):
        for number, text in enumerate(sidecars):
            Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"{number}.png")
            (tmp_path / f"{number}.txt").write_text(text)
        args = flags(f"--imgs_train {tmp_path} --imgs_val {tmp_path} --allow_overlap {options}")
        labels = read_training_data(args, None)[0]
        rows = map(labels.multi_hot, range(len(labels.paths)))
        return labels.tags, [row.nonzero()[0].tolist() for row in rows]

    return read


@pytest.mark.parametrize(
    ("options", "tags", "rows"),
    [
        ("", ["red_car", "sky", "tree"], [[0, 1], [0], [2]]),
        ("--min_count 2", ["red_car"], [[0], [0], []]),
        ("--num_classes 1", ["red_car"], [[0], [0], []]),
        ("--exclude_tags RED_CAR --num_classes 2", ["sky", "tree"], [[0], [], [1]]),
        ("--exclude_tags red_car --drop_untagged", ["sky", "tree"], [[0], [1]]),
    ],
)
def test_the_vocabulary(read, options, tags, rows):
    assert read(["red_car, sky", "Red Car, red_car", "tree"], options) == (tags, rows)


def test_numbers_are_places_in_a_class_map_and_count_excluded_tags(read, tmp_path):
    (classes := tmp_path / "classes.csv").write_text("id,name\n0,sky\n1,car\n2,tree\n")
    options = f"--class_map {classes} --exclude_tags sky"
    assert read(["0, 2", "1", "2"], options) == (["car", "tree"], [[1], [0], [1]])
    with pytest.raises(UserError, match="class 3, but there are only 3"):
        read(["0, 3", "1", "2"], options)
    classes.write_text("id,name\n1,sky\n2,car\n3,tree\n")
    with pytest.raises(UserError, match="read as places"):
        read(["1, 2", "1", "2"], options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class.json", '{"1": "a", "0": "b"}'),
        ("tags.txt", "b\n\na\n"),
        ("selected_tags.csv", "tag_id,name,category,count\n9,b,0,1\n3,a,0,1\n"),
    ],
)
def test_class_maps(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_vocabulary(tmp_path / name) == ["b", "a"]
