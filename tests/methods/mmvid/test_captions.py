"""Captions and prompts as data sets, pandas and JSON write them."""

import csv
import json
import random

import pytest
from PIL import Image

from common import report
from common.errors import UserError
from common.methods.mmvid.caption_files import alternatives, match_captions, read_prompts
from common.methods.mmvid.layouts import read_videos
from tests.methods.mmvid.test_data import add_frames, parse, write

ROWS = [{"file_name": "1.mp4", "text": ["a dog", "a pup"]}, {"file_name": "2.mp4", "text": "rain"}]
PAIRS = [("1", "a dog"), ("2", "rain"), ("1", "a pup")]
SENTENCES = [{"caption": text, "video_id": name, "sen_id": 0} for name, text in PAIRS]
WEBVID = "videoid,contentUrl,duration,name\n" + "".join(
    f"{number},https://example.org/{number},{number}.5,clip {number}\n" for number in (1, 2, 3)
)


def read(folder, text, name="table", **columns):
    write(folder / name, text)
    return match_captions(folder / name, [folder / "1.mp4", folder / "2.mp4"], [], **columns)


@pytest.mark.parametrize(
    "text",
    [
        "path,caption\n1.mp4,\"['a dog', 'a pup']\"\n2.mp4,['rain']\n",
        "path,caption\n1.mp4,\"['a dog'\n 'a pup']\"\n2.mp4,\"('rain',)\"\n",
        "id,video_id,caption\n2,1,a dog\n1,2,rain\n3,1,a pup\n",
        "\n".join(map(json.dumps, ROWS)),
        json.dumps(ROWS, indent=1),
        json.dumps({"1": ["a dog", None, "a pup"], "2.mp4": "rain"}, indent=1),
        json.dumps({"info": {}, "videos": [{"video_id": "1"}], "sentences": SENTENCES}),
    ],
)
def test_forms_of_one_table(tmp_path, text):
    assert read(tmp_path, text)[:3] == ([["a dog", "a pup"], ["rain"]], 0, [])


def test_a_bare_name_matches_if_one_folder_has_it(tmp_path):
    videos = [tmp_path / name for name in ("a/1.mp4", "b/2.mp4", "a/3.mp4", "b/3.mp4")]
    write(tmp_path / "webvid.csv", WEBVID)
    reading = match_captions(tmp_path / "webvid.csv", videos, [], caption_column="name")
    assert reading[:3] == ([["clip 1"], ["clip 2"], [], []], 0, ["3 (in several folders)"])


def test_json_lines_with_one_row(tmp_path):
    assert read(tmp_path, json.dumps(ROWS[1])).captions == [[], ["rain"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"1": {"timestamps": [[0, 1]], "sentences": ["a"]}}, "JSON object of another form"),
        ({"images": [], "annotations": [{"id": 1, "caption": "a"}]}, "keys images, annotations"),
        ({"path": ["1", "2"], "caption": ["a", "b"]}, "JSON object of another form"),
        ([["1", "a"], ["2", "b"]], "JSON list of lists"),
        (["a dog", "rain"], "--path_column"),
        ([{"path": "1", "caption": [{"en": "a"}]}], "line 1: expected a text"),
    ],
)
def test_other_json_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, json.dumps(content))


@pytest.mark.parametrize(
    "text",
    ["[Music] a dog", "[Music]", '"Hi", he said', '("Hi")', "(2019)", "[1]", "['a'] b", "none"],
)
def test_brackets_and_quotes_stay_text(text):
    assert alternatives(text, "here") == [text]


def test_any_list_of_texts_comes_back(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        texts = ["x" + "".join(rng.choices("ab,;'\"[](){}\\é男:", k=8)) for _ in range(4)]
        with open(tmp_path / "t.csv", "w", encoding="utf-8", newline="") as file:
            cell = rng.choice([repr, json.dumps])(texts[1:])
            csv.writer(file).writerows([["path", "caption"], ["1", texts[0]], ["1", cell]])
        assert match_captions(tmp_path / "t.csv", [tmp_path / "1"], []).captions == [texts]


def test_blank_cells_are_counted(tmp_path):
    cells = ["", "nan", "None", "NULL", "[]", "[nan]", "Nan waves"]
    text = "path,caption\n" + "".join(f"1,{cell}\n" for cell in cells)
    assert read(tmp_path, text)[:3] == ([["Nan waves"], []], 6, [])


def test_flags_choose_the_columns(tmp_path):
    with pytest.raises(UserError, match="duration, name with --caption_column"):
        read(tmp_path, WEBVID)
    with pytest.raises(UserError, match=r"--caption_column: .* no column 'title'"):
        read(tmp_path, WEBVID, caption_column="title")
    assert read(tmp_path, WEBVID, caption_column="name").captions == [["clip 1"], ["clip 2"]]
    headless = "a dog,7,1.mp4\nrain,8,2.mp4\n"
    reading = read(tmp_path, headless, path_column="3", caption_column="1")
    assert reading.captions == [["a dog"], ["rain"]]


def test_every_layout_is_shown_and_checked(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "_readings", {})
    for number in (1, 2, 3):
        add_frames(tmp_path / str(number), number, count=2)
        write(tmp_path / f"{number}.txt", '[\n "same"\n]' if number == 1 else "same\nnan\n")
    table = tmp_path / "t.csv"
    write(table, WEBVID)
    args = parse(tmp_path)

    def said(file, column=None):
        args.caption_column = column
        read_videos(args, tmp_path, file, "--image_text_folder", need_captions=True)
        return capsys.readouterr()

    out, warnings = said(str(table), "name")
    assert f"{tmp_path / '1'}: 'clip 1'" in out and "blank cells: 0" in out and not warnings
    assert "clip 1" in report._page("", "")
    for column, kind in {"duration": "numbers", "contentUrl": "URLs"}.items():
        warnings = said(str(table), column).err
        assert f"{table} are {kind}" in warnings and "--caption_column" in warnings
    out, warnings = said(None)
    assert "3: 'same'" in out and "blank lines: 2" in out and "all the same" in warnings
    args.video_only = True
    out, warnings = said(None)
    assert "3: 'a video'" in out and not warnings


def test_files_of_prompts(tmp_path):
    args = parse(tmp_path, "--visual")
    args.output = tmp_path / "out"
    args.caption_column = "of the training table"

    def prompts(name, text):
        write(tmp_path / name, text)
        args.input = str(tmp_path / name)
        return [(prompt.text, len(prompt.files)) for prompt in read_prompts(args)]

    for name, text in [
        ("p.json", '[\n "a dog",\n "null"\n]'),
        ("p.txt", '[\n "a dog",\n "null"\n]'),
        ("p.json", '{"prompts": ["a dog", "null"]}'),
        ("p.json", '{"first": "a dog", "second": "null"}'),
        ("p.jsonl", '{"prompt": "a dog"}\n{"prompt": null}\n{"prompt": "null"}'),
        ("p.csv", "prompt\n\"['a dog', 'null']\"\nnan\n"),
        ("p.csv", "prompt,\na dog,\nnull,\n"),
        ("p.csv", "prompt,control1\na dog,nan\nnull,\n"),
    ]:
        assert prompts(name, text) == [("a dog", 0), ("null", 0)], text
    assert prompts("p.txt", '["Hi"] she said\n') == [('["Hi"] she said', 0)]
    with pytest.raises(UserError, match="JSON object of another form"):
        prompts("p.json", '{"description": "a set", "data": [{"prompt": "a dog"}]}')
    with pytest.raises(UserError, match="not valid JSON"):
        prompts("p.json", '[\n "a dog",\n')

    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="--caption_column"):
        prompts("p.csv", "idea,still\na dog,a.png\n")
    args.caption_column, args.path_column = "idea", "still"
    args.given |= {"caption_column", "path_column"}
    assert prompts("p.csv", "idea,still\na dog,a.png\n") == [("a dog", 1)]
