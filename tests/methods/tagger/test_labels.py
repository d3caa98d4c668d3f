"""Vocabularies, word vectors and each image's tags."""

import numpy as np
import pytest

from common.data.tags.label_files import Record
from common.errors import UserError
from common.methods.tagger.labels import (
    Labels,
    build_vocabulary,
    read_vocabulary,
    read_word_vectors,
)


def test_vocabulary_and_indices(tmp_path):
    rows = [["red_car", "sky"], ["Red Car", "red_car"], ["tree"]]
    records = [Record("", tmp_path / f"{i}.png", tags) for i, tags in enumerate(rows)]
    assert build_vocabulary(records, 1, None) == ["red_car", "sky", "tree"]
    assert build_vocabulary(records, 2, None) == build_vocabulary(records, 1, 1) == ["red_car"]
    labels = Labels(records, np.arange(3), np.arange(3), ["sky", "red car"], "source")
    assert [labels[i].tolist() for i in range(3)] == [[0, 1], [1], []]
    with pytest.raises(UserError, match="class 2, but there are only 2"):
        Labels([Record("a", tmp_path, [2])], np.arange(1), np.arange(1), ["sky", "car"], "source")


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


def test_word_vectors(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text("3 2\nsky 1 2\nred car 3 4\n1984 5 6\n")
    assert read_word_vectors(path, None)[0] == ["sky", "red car", "1984"]
    assert read_word_vectors(path, ["red_car", "sky"])[1].tolist() == [[3, 4], [1, 2]]
    with pytest.raises(UserError, match="no vector for 1 tags: tree"):
        read_word_vectors(path, ["tree"])
