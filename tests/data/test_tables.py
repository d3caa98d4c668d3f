"""Text in every encoding that we promise, however short, and the tables that we write."""

import csv

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from common.data.tables import read_text, write_csv
from common.errors import UserError

LATIN = [
    "sky",
    "1girl",
    "^_^",
    "@_@",
    ">_o",
    "\\n/",
    ";d",
    "niño",
    "é",
    "€5",
    "5°",
    "“CAFÉ”",
    "Â la",
]
OTHERS = ["猫", "女の子", "красный", "😀", "★", "하늘"]


def sidecars(words):
    tags = st.lists(st.sampled_from(words), min_size=1, max_size=4)
    return st.builds(lambda tags, end: ", ".join(tags) + end, tags, st.sampled_from(["", "\n"]))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "a.txt"

    def read(data):
        path.write_bytes(data)
        return read_text(path)

    return read


@settings(max_examples=200)
@given(sidecars(LATIN + OTHERS))
@example("")
def test_unicode_with_or_without_a_mark(read, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(text.encode(encoding)) == text
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read(f"a {text}".encode(encoding)) == f"a {text}"
        assert read(f"\ufeff{text}".encode(encoding)) == text


@settings(max_examples=200)
@given(sidecars(LATIN))
def test_windows_text(read, text):
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "data", [b"PK\3\4\x14\0\0\0", b"sky, tree\0", "猫、犬".encode("shift_jis")]
)
def test_other_bytes_are_refused(read, data):
    with pytest.raises(UserError, match=r"a\.txt is not a text file"):
        read(data)


def test_a_table_is_written_as_text_that_no_spreadsheet_runs(tmp_path):
    rows = [["a.png", 'a "red", car\nin two lines'], ["niño.png", "=1+1"]]
    write_csv(tmp_path / "a.csv", ["path", "caption"], rows)
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1:] == [rows[0], ["niño.png", "'=1+1"]]
