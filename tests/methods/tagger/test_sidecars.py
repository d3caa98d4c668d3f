"""--sidecars harms no file."""

import pytest

from common.data.files import PathList
from common.errors import UserError
from common.methods.tagger.predict import check_sidecars, write_sidecar
from tests.methods.tagger.test_script import flags


def check(folder, options, names=("1.png", "2.png")):
    return check_sidecars(PathList(folder / name for name in names), flags(f"--sidecars {options}"))


def test_only_plain_text_of_one_image_is_replaced(tmp_path):
    def assert_refused(reason, *arguments):
        with pytest.raises(UserError, match=reason):
            check(tmp_path, *arguments)

    assert_refused("image", "overwrite --sidecar_suffix png")
    assert_refused("in use", f"new --sidecar_suffix json --output {tmp_path}/2.json")
    (tmp_path / "2.bin").write_bytes(b"\x01\x02 no text")
    assert_refused("is binary", "overwrite --sidecar_suffix bin")
    (tmp_path / "1.png.txt").write_text("sky")
    assert_refused("would share", "new", ["1.jpg", "1.png"])
    (tmp_path / "2.txt").symlink_to(tmp_path / "1.png.txt")
    assert_refused("link", "append")
    (tmp_path / "1.png.txt").chmod(0o444)
    assert_refused("read-only", "overwrite")
    assert check(tmp_path, "new") == {0, 1}


@pytest.mark.parametrize(
    "text",
    [
        "1girl long_hair",
        '[{"name": "sky"}]',
        '{"tags": "sky"}',
        "0 0.5 0.5 0.1 0.1",
        "sky;tree",
        "3 17",
    ]
    + ["sky\ttree", "('sky', 'tree')"],
)
def test_append_refuses_a_form_that_it_would_spoil(tmp_path, text):
    (tmp_path / "1.txt").write_text("sky")
    (tmp_path / "2.txt").write_text(text)
    with pytest.raises(UserError, match=r"2\.txt does not list"):
        check(tmp_path, "append")


@pytest.mark.parametrize("mark", [", ", "\n"])
def test_append_keeps_the_separator_and_may_be_repeated(tmp_path, mark):
    (tmp_path / "1.txt").write_text(f"red car{mark}long_hair\n")
    assert check(tmp_path, "append") == set()
    for _ in range(2):
        write_sidecar(tmp_path / "1.png", ["long hair", "dog"], flags("--sidecars append"))
        assert (tmp_path / "1.txt").read_text() == f"red car{mark}long_hair{mark}dog\n"


def test_append_knows_a_tag_with_escaped_brackets(tmp_path):
    (tmp_path / "1.txt").write_text(text := "saber \\(fate\\), sky\n")
    write_sidecar(tmp_path / "1.png", ["saber (fate)"], flags("--sidecars append"))
    assert (tmp_path / "1.txt").read_text() == text


def test_append_of_a_tag_with_a_comma_may_be_repeated(tmp_path):
    (tmp_path / "1.txt").write_text("sky, red car\n")
    for _ in range(2):
        assert check(tmp_path, "append") == set()
        write_sidecar(tmp_path / "1.png", ["tench, fish"], flags("--sidecars append"))
        assert (tmp_path / "1.txt").read_text() == '["sky", "red car", "tench, fish"]\n'
