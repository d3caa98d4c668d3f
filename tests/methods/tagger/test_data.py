"""Vocabularies, word vectors, the held-out part and buckets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.data.files import PathList
from common.data.label_files import Record
from common.errors import UserError
from common.methods.tagger.buckets import _area_size, build_buckets, fit, read_buckets
from common.methods.tagger.labels import (
    Labels,
    build_vocabulary,
    read_vocabulary,
    read_word_vectors,
)
from common.methods.tagger.splits import hold_out
from tests.helpers import vector


def test_vocabulary_and_indices(tmp_path):
    rows = [["red_car", "sky"], ["Red Car", "red_car"], ["tree"]]
    records = [Record("", tmp_path / f"{i}.png", tags) for i, tags in enumerate(rows)]
    assert build_vocabulary(records, 1, None) == ["red_car", "sky", "tree"]
    assert build_vocabulary(records, 2, None) == build_vocabulary(records, 1, 1) == ["red_car"]
    labels = Labels(records, ["sky", "red car"], "source")
    assert [labels[i].tolist() for i in range(3)] == [[0, 1], [1], []]
    with pytest.raises(UserError, match="class 2, but there are only 2"):
        Labels([Record("a", tmp_path, [2])], ["sky", "car"], "source")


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


def test_held_out_images_stay_held_out_as_the_set_grows(tmp_path):
    records = [Record("", tmp_path / f"{i}.png", []) for i in range(1000)]
    few, many = hold_out(records[:500], 0.1)[1], hold_out(records[::-1], 0.1)[1]
    assert 70 < len(many) < 130
    assert {r.path for r in few} == {r.path for r in many if int(r.path.stem) < 500}


def test_area_size_reference():
    inputs, expected, _ = vector("tagger", "area_resize")
    assert [list(_area_size(size, 448)) for size in inputs["sizes"]] == expected["integer_exact"]


@given(st.integers(1, 300), st.integers(1, 300))
def test_any_image_fits_any_bucket_without_a_border(width, height):
    fitted = fit(Image.new("RGB", (width, height), "white"), (56, 40), 48)
    assert fitted.size == (56, 40) and np.asarray(fitted).min() == 255


def test_buckets(tmp_path):
    sizes = [(640, 480), (640, 470), (480, 640), (480, 640), (900, 100)]
    paths = PathList(tmp_path / f"{i}.jpg" for i in range(5))
    for path, size in zip(paths, sizes, strict=True):
        Image.new("RGB", size).save(path)

    def plain(buckets):
        return {size: indices.tolist() for size, indices in buckets}

    assert plain(build_buckets(paths, 448))[768, 256] == [4]
    merged = plain(build_buckets(paths, 448, at_least=2))
    assert merged.pop((384, 512)) == [2, 3] and list(merged.values()) == [[0, 1, 4]]
    (tmp_path / "arb.json").write_text('{"wide": [0, 99], "tall": ["2.jpg", 3]}')
    listed = plain(read_buckets(tmp_path / "arb.json", paths, 448))
    assert listed == {(512, 384): [0], (384, 512): [2, 3]}


def test_a_record_without_a_path_shifts_no_tags():
    records = [Record("a", "a.png", ["sky"]), Record("b", None, ["car"]), Record("c", "c.png", [])]
    labels = Labels(records, ["sky", "car"], "source")
    assert [path.name for path in labels.paths] == ["a.png", "c.png"]
    assert [labels[i].tolist() for i in range(len(labels))] == [[0], []]
