"""Aspect-ratio buckets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.data.files import PathList
from common.methods.tagger.buckets import _area_size, build_buckets, fit, read_buckets
from tests.helpers import vector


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
