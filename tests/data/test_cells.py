"""Cells that hold lists, and tables in JSON."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.data.cells import find_column, parse_cell, read_rows
from common.errors import UserError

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
    + ["[open('a')]", "[1_000]", "(^_^)", "(9)", "{'a': }", "[']"],
    ids=lambda text: text[:20],
)
def test_other_text_stays_text(text):
    assert parse_cell(text) == text


def test_a_list_that_numpy_cut_short_is_refused():
    with pytest.raises(UserError, match=r"a\.csv, line 2: NumPy cut a list short"):
        parse_cell(str(np.arange(2000)), "a.csv, line 2")


def test_json_tables_are_known_by_content(tmp_path):
    path = tmp_path / "table.txt"
    objects = [{"path": "a", "tags": ["x, y"]}, {"tags": None, "path": "b", "size": 3}]
    cells = [["path", "tags", "size"], ["a", '["x, y"]', ""], ["b", "", "3"]]
    path.write_text("\n\n".join(map(json.dumps, objects)))
    assert read_rows(path) == list(zip([1, 1, 3], cells, strict=True))
    path.write_text(json.dumps(objects, indent=1))
    assert read_rows(path) == list(zip([1, 2, 8], cells, strict=True))
    path.write_text("path,tags\na,x\n")
    assert read_rows(path) == [(1, ["path", "tags"]), (2, ["a", "x"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": ', "line 2: not valid JSON"),
        ('[{"a": 1},', "never closed"),
        ('["a"]', "line 1: expected an object"),
        ("[]", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\nsize 3\n", "it is a Git LFS pointer"),
        ("\n<!DOCTYPE html><p>a,b", "it is a web page"),
        ("PAR1\x15\0\0", "it is a Parquet table"),
    ],
)
def test_a_refusal_says_what_the_file_is(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path / "a.csv")


def test_a_flag_names_a_column_by_title_or_number():
    header = ["File Name", "Tags", "tags"]
    found = [find_column(header, name, "--flag", "a.csv") for name in ("file_name", "tags", "2")]
    assert found == [0, 2, 1]
    with pytest.raises(UserError, match=r"--flag: a\.csv has no column 'x'.*File Name, Tags"):
        find_column(header, "x", "--flag", "a.csv")
