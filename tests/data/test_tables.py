"""Text in every encoding that we promise, tables in every format, and the files that they name."""

import csv
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from common.data.locate import locate
from common.data.tables import Table, as_seen, parse_cell, read_text, write_csv
from common.errors import UserError

LATIN = ["sky", "1girl", "^_^", ">_o", "\\n/", ";d", "niño", "é", "€5", "5°", "“CAFÉ”", "Â la"]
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


@settings(max_examples=50)
@given(sidecars(LATIN + OTHERS))
@example("")
def test_unicode(read, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(text.encode(encoding)) == text
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read(f"\ufeff{text}".encode(encoding)) == text


@settings(max_examples=50)
@given(sidecars(LATIN))
def test_windows_text(read, text):
    assert read(text.encode("cp1252")) == text


def test_text_may_begin_with_the_name_of_a_format(read):
    assert read(b"ARROW1.jpg,sign") == "ARROW1.jpg,sign"


def saved_by(save):
    save(file := io.BytesIO(), np.arange(3))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "called"),
    [
        ("a.xlsx", saved_by(np.savez), "a workbook"),
        ("renamed.csv", saved_by(np.savez), "a workbook"),
        ("a.parquet", b"PAR1\x15\x04\x15", "Parquet"),
        *[("a.pkl", pickle.dumps({"a.png": ["sky"]}, n), "a pickle") for n in (0, 2, 5)],
        ("a.npy", saved_by(np.save), "binary"),
        ("a.bin", bytes(range(255, 0, -7)), "binary"),
        ("a.txt", b"sky, tree\n" * 20 + b"\0", "binary"),
        ("a.txt", b"\xff\xfe\x00", "binary"),
        ("a.txt", b"{\\rtf1\\ansi path,tags}", "RTF"),
        ("a.xls", b"<html><table><tr><td>a.png, b</td></tr></table></html>", "HTML"),
        ("a.yaml", b"a.png: [sky]\nb.png: [sky, sea]\n", "ends in .yaml"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_told_so(tmp_path, name, data, called):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{called}.*a format that we do not read") as error:
        Table(tmp_path / name)
    assert not {"comma", "commas", "UTF-8.", "quotes"} & set(str(error.value).split())


@pytest.mark.parametrize(
    "name",
    [
        "cafe\u0301 d'or-2",
        "\ufeffcafé\xa0d\u2019or\u20112\u200b",
        "\u202acaf\xadé  d'or-\uff12\u202c ",
    ],
)
def test_names_that_look_the_same_are_the_same(tmp_path, name):
    plain = "café d'or-2"
    assert as_seen(name) == plain
    for on_disk, listed in [(plain, name), (name.strip(), plain)]:
        (file := tmp_path / f"{on_disk}.png").touch()
        assert locate([listed], [tmp_path], [".png"]) == [str(file)]
        file.unlink()


def test_a_table_is_written_as_text_that_no_spreadsheet_runs(tmp_path):
    rows = [["a.png", 'a "red", car\nin two lines'], ["niño.png", "=1+1"]]
    write_csv(tmp_path / "a.csv", ["path", "caption"], rows)
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1:] == [rows[0], ["niño.png", "'=1+1"]]


WORDS = st.text(st.sampled_from("ab ,:;'\"\\[](){}\n\xa0é猫😀."), max_size=6)


@settings(max_examples=60, derandomize=True)
@given(st.lists(WORDS, max_size=25))
def test_a_list_reads_back_however_it_was_printed(words):
    array = np.array(words, dtype=str)
    printed = [words, tuple(words), array, list(array), repr(array), repr(array.astype(object))]
    for text in [*map(str, printed), json.dumps(words)]:
        assert parse_cell(text) == words
    assert sorted(parse_cell(str(set(words)))) == sorted(set(words))
    scores = dict.fromkeys(words, 0.5)
    assert parse_cell(str(scores)) == parse_cell(json.dumps(scores)) == scores


def test_numbers_and_missing_values():
    assert parse_cell("[1 0 1]") == parse_cell("tensor([1., 0., 1.])") == [1, 0, 1]
    assert parse_cell("[ True False]") == parse_cell("[np.True_, np.False_]") == [True, False]
    assert parse_cell('["a", null]') == parse_cell("['a', nan]") == ["a", None]
    assert parse_cell("{'a': np.float32(1e-05)}") == {"a": 1e-5}


@pytest.mark.parametrize(
    "text",
    ["", "a, b", "(laughs) a dog", "[a, b]", "[1] [2]", "['a'", "[...]", "[2020-01-01]", "[" * 5000]
    + ["[open('a')]", "(^_^)", "(9)", "{'a': }", "[']"],
    ids=lambda text: text[:20],
)
def test_other_text_stays_text(text):
    assert parse_cell(text) == text


def test_a_list_that_numpy_cut_short_is_refused():
    with pytest.raises(UserError, match=r"a\.csv, line 2: NumPy cut a list short"):
        parse_cell(str(np.arange(2000)), "a.csv, line 2")


@given(rows=st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=5), mark=st.sampled_from(",;\t"))
def test_tables_round_trip(tmp_path_factory, rows, mark):
    rows = [[f"x{cell}x" for cell in row] for row in rows]
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=mark).writerows([("path", "tags"), *rows])
    assert [cells for _, cells in Table(path).rows] == rows


OBJECTS = [{"path": "a.mp4", "caption": ["x, y", "z"]}, {"caption": None, "path": "b"}]


@pytest.mark.parametrize(
    "text",
    [
        "My clips\n\nFile Name;Caption\na.mp4;['x, y', 'z']\nb;NA\n",
        "a.mp4\t['x, y' 'z']\nb\n",
        "\n\n".join(map(json.dumps, OBJECTS)),
        json.dumps(OBJECTS, indent=1),
        json.dumps({"a.mp4": ["x, y", "z"], "b": ""}),
    ],
)
def test_every_format_is_one_table(tmp_path, text):
    (tmp_path / "table").write_text(text)
    table = Table(tmp_path / "table", [".mp4"])
    path = table.choose("--path_column", None, "path|filename")
    assert table.names(path) == ["a.mp4", "b"]
    assert table.lists(table.choose("--column", None, besides=[path])) == [["x, y", "z"], []]


def test_a_flag_names_a_column_by_title_or_number():
    table = Table("a.csv", rows=[(1, ["File Name", "Tags", "tags"])])
    assert [table.choose("--flag", name) for name in ("file_name", "tags", "2")] == [0, 2, 1]
    with pytest.raises(UserError, match=r"a\.csv has no column 'x'.*--flag.*File Name, Tags"):
        table.choose("--flag", "x")


def test_listed_files_are_found_by_the_end_of_their_path(tmp_path):
    files = [tmp_path / name for name in ("dog/a.mp4", "dog/b.mp4", "cat/b.mp4")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    found = locate(["A.avi", "dog\\b", "cat/b.mp4", "cat/a"], [tmp_path], [".mp4", ".avi"], files)
    assert found == [*map(str, files), None]
    with pytest.raises(UserError, match="b could be any of"):
        locate(["b"], [tmp_path], [".mp4"], files)


def test_names_that_differ_in_their_folders_are_never_one_file(tmp_path):
    for name in ("train", "flat"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    names = ["train/1.png", "test/1.png"]
    assert locate(names, [tmp_path / "train"], [".png"]) == [f"{tmp_path}/train/1.png", None]
    with pytest.raises(UserError, match=r"train/1\.png and test/1\.png would both be"):
        locate(names, [tmp_path / "flat"], [".png"])


def test_a_group_that_became_a_float_is_the_same_group():
    table = Table("a.csv", rows=list(enumerate([["group"], ["3"], ["3.0"], ["3.5"], ["nan"]])))
    assert table.optional("group") == ["3", "3", "3.5", None]
