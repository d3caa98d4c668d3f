"""Listing files."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from common.data.files import PathList
from common.data.images import list_images


@given(st.lists(st.text("ab/é 1", min_size=1)))
def test_a_path_list_gives_its_paths_back(names):
    paths = PathList(names)
    assert list(paths) == [Path(name) for name in names] and len(paths) == len(names)
    assert not names or paths[-1] == Path(names[-1])


def test_files_are_listed_in_natural_order(tmp_path):
    for name in ("img10.JPG", "img2.png", ".hidden.png", "notes.txt", "__MACOSX/img1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path, "--x")] == ["img2.png", "img10.JPG"]
