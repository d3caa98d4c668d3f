"""Captions and prompts as data sets, pandas and JSON write them."""

import json
from pathlib import Path

import pytest
from PIL import Image

from common.errors import UserError
from common.methods.mmvid import data
from common.methods.mmvid.predict import read_prompts
from tests.methods.mmvid.test_data import parse
from tests.methods.mmvid.tools import add_frames, write

ROWS = [{"file_name": "1", "text": ["a dog", "a pup"]}, {"file_name": "2", "text": "rain"}]
PAIRS = [("1", "a dog"), ("2", "rain"), ("1", "a pup")]
SENTENCES = [{"caption": text, "video_id": name, "sen_id": 0} for name, text in PAIRS]
WEBVID = "videoid,contentUrl,duration,name\n" + "".join(
    f"{number},https://example.org/{number},{number}.5,clip {number}\n" for number in (1, 2)
)


def read(folder, text, flags=""):
    write(folder / "table", text)
    for number, name in enumerate(["a/1", "b/2", "b/3"]):
        if not (folder / "clips" / name).exists():
            add_frames(folder / "clips" / name, number, count=2)
    flags += f" --val_folder {folder}/clips --val_captions {folder}/table"
    return data.read_validation_data(parse(folder, flags)).captions


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("path,caption\nclips/a/1,\"['a dog', 'a pup']\"\nclips/b/2,['rain']\n", ""),
        ("\ufeffClips\r\nText;Video\r\na dog;A/1\r\na pup;a\\1\r\nrain;b/2/\r\n", ""),
        ("1\ta dog\n2\train\n1\ta pup\n", ""),
        ("id,video_id,caption1,caption2\n2,1,a dog,a pup\n1,2,rain,nan\n", ""),
        ("a dog,7,a/1\nrain,8,b/2\na pup,9,a/1\n", "--path_column 3 --caption_column 1"),
        ("\n".join(map(json.dumps, ROWS)), ""),
        (json.dumps(ROWS, indent=1), ""),
        (json.dumps({"1": ["a dog", None, "a pup"], "2": "rain"}, indent=1), ""),
        (json.dumps({"info": {}, "videos": [{"video_id": "1"}], "sentences": SENTENCES}), ""),
    ],
)
def test_forms_of_one_table(tmp_path, text, flags):
    assert read(tmp_path, text, flags) == [["a dog", "a pup"], ["rain"]]


@pytest.mark.parametrize(
    "content",
    [
        {"1": {"timestamps": [[0, 1]], "sentences": ["a"]}},
        {"images": [], "annotations": [{"id": 1, "caption": "a"}]},
        {"path": ["1", "2"], "caption": ["a", "b"]},
        ["a dog", "rain"],
    ],
)
def test_other_json_is_refused(tmp_path, content):
    with pytest.raises(UserError):
        read(tmp_path, json.dumps(content))


def test_a_flag_chooses_the_column_and_the_log_shows_the_captions(tmp_path, capsys):
    with pytest.raises(UserError, match="--caption_column"):
        read(tmp_path, other := WEBVID.replace("contentUrl", "source"))
    assert read(tmp_path, other, "--caption_column name") == [["clip 1"], ["clip 2"]]
    assert read(tmp_path, WEBVID) == [["clip 1"], ["clip 2"]]
    out, warnings = capsys.readouterr()
    assert "a/1: 'clip 1'" in out and not warnings


def test_videos_with_similar_names_keep_their_own_captions(tmp_path):
    for number, name in enumerate(["clips/ab", "clips/Ab"]):
        add_frames(tmp_path / name, 10 + number, count=2)
    assert read(tmp_path, "path,caption\nab,small\nAb,large\n") == [["large"], ["small"]]
    add_frames(tmp_path / "clips/a/3", 12, count=2)
    with pytest.raises(UserError, match="3 could be any of"):
        read(tmp_path, "path,caption\n3,which\n")


def prompts(folder, name, text=None, flags=""):
    if text:
        write(name := folder / name, text)
    args = parse(folder, flags)
    args.input = str(name)
    return [(words, [Path(x).name for x in files]) for words, files in read_prompts(args)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffone, two\r\n\r\nnull\r\n"),
        ("p.txt", '[\n "one, two",\n "null"\n]'),
        ("p.json", '{"prompts": ["one, two", "null"]}'),
        ("p.json", '{"first": "one, two", "second": "null"}'),
        ("p.jsonl", '{"prompt": "one, two"}\n{"prompt": null}\n{"prompt": "null"}'),
        ("p.csv", "prompt\none, two\nnan\nnull\n"),
        ("p.csv", 'prompt,\n"one, two",\nnull,\n'),
        ("p.csv", 'Prompt,Control 1\n"one, two",nan\nnull,\n'),
    ],
)
def test_files_of_prompts(tmp_path, name, text):
    assert prompts(tmp_path, name, text) == [("one, two", []), ("null", [])]


def test_prompts_with_controls(tmp_path):
    for name in "ab":
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
    assert prompts(tmp_path, "../A b/c.", flags=f"--control {tmp_path}/a.png") == [
        ("../A b/c.", ["a.png"])
    ]
    assert prompts(tmp_path, "x" * 5000) == [("x" * 5000, [])]
    table = "prompt,control2,control1\none,b.png,a.png\ntwo,,\n"
    assert prompts(tmp_path, "p.csv", table) == [("one", ["a.png", "b.png"]), ("two", [])]
    table, flags = "idea,still\na dog,a.png\n", "--caption_column idea --path_column still"
    assert prompts(tmp_path, "p.csv", table, flags) == [("a dog", ["a.png"])]
    for name, text, message in [
        ("p.csv", table, "--caption_column"),
        ("p.csv", "prompt,control1\none,\n,a.png\n", "line 3: the prompt is empty"),
        ("p.csv", "prompt,control1\none,gone.png\n", "gone.png"),
        ("typo.txt", None, "not a file"),
        (" ", None, "no prompt"),
    ]:
        with pytest.raises(UserError, match=message):
            prompts(tmp_path, name, text)


@pytest.mark.parametrize(
    "text",
    [
        "audiocap_id,youtube_id,start_time,caption\n7,1,30,a dog\n8,1,30,a pup\n9,2,0,rain\n",
        "what,source_file\na dog,1.mp4\na pup,1.mp4\nrain,2.mp4\n",
        "1.mp4 a dog\n1.mp4 a pup\n2.mp4 rain\n",
    ],
)
def test_tables_of_the_other_scripts(tmp_path, text):
    assert read(tmp_path, text) == [["a dog", "a pup"], ["rain"]]


def test_a_list_of_captions_alone_is_told_that_it_names_no_video(tmp_path):
    add_frames(tmp_path / "clips" / "001", 1, count=2)
    write(tmp_path / "prompt.txt", "A dog, running.\nRain, wind, hail.\n")
    with pytest.raises(UserError, match=r"prompt\.txt names none of the videos"):
        data.read_training_data(parse(tmp_path, f"--captions {tmp_path}/prompt.txt"))


@pytest.mark.parametrize("title", ["split", "subset"])
def test_a_split_is_no_caption(tmp_path, title):
    with pytest.raises(UserError, match="has splits, but no captions"):
        read(tmp_path, f"path,{title}\n1,val\n2,val\n")
