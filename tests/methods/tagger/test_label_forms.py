"""Labels in the forms of public data sets and tools: read rightly, or with a word to the user."""

import json
import random
from pathlib import Path

import pytest
import torch

import train_tagger
from common import report
from common.data.tags.label_files import read_records
from common.data.tags.plausibility import warn_if_implausible
from common.data.tags.tag_cells import Layout, Options, TagCells, with_spaces
from common.errors import UserError
from common.methods.tagger.data import read_training_data, read_validation_data, read_vocabulary

TRUTH = [["sky", "red car"], ["sky"], []]
WORDS = [["sky", "tree"], ["sky"], []]
IDS = [["0", "2"], ["0"], []]
FACES = [";d", "|_|", "<o>_<o>", ":|", "(9)", "...", ">:(", "\\(^o^)/", "||_||", ";)", "(o)_(o)"]


@pytest.fixture
def read(tmp_path):
    """Reads a table's text, or a list of sidecars' texts, for the images 1.png to 3.png."""

    def read(content, name="labels.csv", **options):
        for number in (1, 2, 3):
            (tmp_path / f"{number}.png").touch()
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
            records = read_records(str(tmp_path), str(tmp_path / name), **options)
        else:
            for number, text in enumerate(content, 1):
                (tmp_path / f"{number}{options.get('sidecar_suffix', '.txt')}").write_text(text)
            records = read_records(str(tmp_path), None, **options)
        assert [Path(record.path).stem for record in records] == ["1", "2", "3"][: len(records)]
        return [list(record.tags) for record in records]

    return read


def training_sets(argv):
    args = train_tagger.parse_args([*argv, "--allow_overlap"])
    args.resume_from = None
    return read_training_data(args, None)


def table(*cells, header="path\ttags"):
    return "\n".join([header, *(f"{n}.png\t{cell}" for n, cell in enumerate(cells, 1))])


def json_lines(*values, key="tags"):
    return "\n".join(json.dumps({"path": f"{n}.png", key: x}) for n, x in enumerate(values, 1))


def voc(*names):
    part = "<part><name>wheel</name></part>"
    objects = "".join(f"<object><name>{name}</name>{part}</object>" for name in names)
    return f"<annotation>{objects}</annotation>"


COCO = {
    "images": [{"id": f"00{n}", "file_name": f"{n}.png"} for n in (1, 2, 3)],
    "categories": [{"id": 1, "name": "sky"}, {"id": "2", "name": "red car"}],
    "annotations": [{"image_id": i, "category_id": c} for i, c in [(1, "1"), (1.0, 2), ("2", 1)]],
}
CONFIDENCE = "ImageID,LabelName,Confidence\n1,sky,1\n1,red car,1\n2,sky,1\n2,red car,0\n3,sky,0"
GOOD = {
    "numpy": (table("['sky' 'red car']", "['sky']", "[]"), TRUTH),
    "tuples": (table("('sky', 'red car')", "('sky',)", "nan"), TRUTH),
    "comma": (table("['Paris, France', 'sky']", "['sky']"), [["Paris, France", "sky"], ["sky"]]),
    "missing": (table("sky;red car", "NULL", "None"), [TRUTH[0], [], []]),
    "postgres": (table("{sky,red car}", "{sky}", "{}"), TRUTH),
    "multi-hot": (table("[1, 0, 1]", "[1 0 0]", "[0. 0. 0.]"), [[0, 2], [0], []]),
    "ids": (table("0 2", "0", "", header="Id\tTarget"), IDS),
    "float ids": ("id,label\n1.0,0.0\n1.0,2.0\n2.0,0.0\n3.0,", IDS),
    "id and name": ("path,label,label_name\n1.png,0,red car\n2.png,1,sky", [["red car"], ["sky"]]),
    "json lines": (json_lines(*TRUTH, key="labels"), TRUTH),
    "predictions": (json_lines({"sky": 0.9, "red car": 0.1}, {"sky": 0.2}, {}), TRUTH),
    "one prediction": (json_lines({"label": 0.3}), [["label"]]),
    "objects": (json_lines({"bbox": [], "category": [0, 2]}, key="objects"), IDS[:1]),
    "pipeline": (json_lines([{"label": "a", "score": 1}, {"label": "b", "score": 0}]), [["a"]]),
    "mapping": (json.dumps({"1.png": TRUTH[0], "2.png": "sky", "3.png": None}), TRUTH),
    "coco": (json.dumps(COCO), TRUTH),
    "confidence": (CONFIDENCE, TRUTH),
    "score lists": (table("['a', 'b']\t[0.9, 0]", header="path\tlabels\tscores"), [["a"]]),
    "image's score": ("id,score,tag_string\n1,0,sky tree\n2,-1,sky\n3,1,", WORDS),
    "boxes": ("filename,class,xmin\n1.png,sky,1\n1.png,red car,1\n2.png,sky,1", TRUTH[:2]),
    "faces": ("id,tag_string\n1,sky\xa0:| ;d\n2,sky", [["sky", ":|", ";d"], ["sky"]]),
    "nih": ("Image Index,Finding Labels,Age\n1.png,sky|red car,5\n2.png,sky,6\n3.png,,7", TRUTH),
    "signs": ("image_id,sky,red car\n1.png,1,1\n2.png,1,-1\n3.png,-1,-1", TRUTH),
    "index": (",path,sky,red car\n0,1.png,1,1\n1,2.png,1,0\n2,3.png,0,0", TRUTH),
    "celeba": ("3\nsky tree \n1.png  1  1\n2.png  1 -1\n3.png -1 -1\n", WORDS),
    "list file": ("1.png 0 2\n2.png 0\n3.png\n", IDS),
    "yolo": (["0 0.5 0.5 0.1 0.1\n2 0.5 0.5 1 1\n", "0 .1 .2 .3 .4 .5 .6", ""], IDS),
    "semicolons": (["sky; red car", "sky", ""], TRUTH),
    "lists": (["['sky', 'red car']", '{"tags": ["sky"], "width": 3}', "[]"], TRUTH),
    "spaces": (["a_1 b", "b", "a_1"], [["a_1", "b"], ["b"], ["a_1"]]),
    "danbooru": (json_lines([{"id": "9", "name": "sky", "category": "3"}]), [["sky"]]),
    "rekognition": (json_lines([{"Name": "sky", "Categories": [{"Name": "Nature"}]}]), [["sky"]]),
    "named box": (json_lines([{"name": "box 1", "label": "sky"}]), [["sky"]]),
    "named id": (json_lines([{"label": 3, "name": "sky"}]), [["sky"]]),
    "id by file": (json.dumps({"1.png": {"label": 0}, "2.png": {"label": 3}}), [["0"], ["3"]]),
    "id in sidecars": (
        ['{"label": 3, "width": 64}', '{"label": 0, "width": 9}', "{}"],
        [["3"], ["0"], []],
    ),
    "a tag called label": (json_lines({"sky": 1, "label": 0}), [["sky"]]),
    "pairs": (table("[('sky', 1), ('dog', 0)]"), [["sky"]]),
    "sentiment": ("path,label,score\n1.png,a,1\n2.png,b,0\n3.png,c,-1", [["a"], ["b"], ["c"]]),
    "one tag each": (["red car", "blue sky", "boat"], [["red car"], ["blue sky"], ["boat"]]),
}


@pytest.mark.parametrize("form", GOOD)
def test_forms_are_read_without_a_warning(read, capsys, form):
    content, expected = GOOD[form]
    assert read(content, "labels.json" if "prediction" in form else "labels.csv") == expected
    assert "warning" not in capsys.readouterr().err


def test_voc_sidecars(read):
    assert read([voc(*tags) for tags in TRUTH], sidecar_suffix=".xml") == TRUTH


CHEXPERT = "Path,Sex,Age,sky,tree\n1.png,M,50,1.0,1.0\n2.png,F,60,1.0,-1.0\n3.png,F,70,,0.0"
SCORES = "path,sky,tree\n1.png,0.9,0.4\n2.png,0.8,0.1\n3.png,0.2,0.0"
UNTITLED = "key,what,who\n1,sky;tree,me\n2,sky,me\n3,,me"


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CHEXPERT, "--tag_column sky tree", {"tag_columns": ["sky", "tree"]}),
        (SCORES, "--min_confidence", {"min_confidence": 0.3}),
        (UNTITLED.partition("\n")[2], "a header", {"path_column": "1", "tag_columns": ["2"]}),
        (UNTITLED, "--path_column: key, what", {"path_column": "key", "tag_columns": ["2"]}),
    ],
)
def test_a_refusal_names_the_flag_that_settles_it(read, content, message, options):
    with pytest.raises(UserError, match=message):
        read(content)
    assert read(content, **options) == WORDS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (["sky tree", "sky", "tree"], "--tag_separator ' '", {"separator": " "}),
        (table("sky/tree", "sky", "tree"), "--tag_separator '/'", {"separator": "/"}),
        (
            "path,tag,prob\n1.png,sky,0.9\n1.png,tree,0.4\n2.png,sky,0.8\n3.png,tree,0.4",
            "--min_confidence",
            {"min_confidence": 0.3},
        ),
    ],
)
def test_a_warning_names_the_flag_that_settles_it(read, capsys, content, message, options):
    read(content)
    assert message in capsys.readouterr().err
    assert read(content, **options) == [["sky", "tree"], ["sky"], ["tree"]]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([[f"id{n}"] for n in range(20)], "on one image only"),
        ([["['sky'", "'tree']"], ["sky"]], "stray brackets or quotes"),
        ([["sky:0.9", "tree:0.3"], ["sky:0.8"]], "hold numbers"),
        ([["sky", "tree"], ["boat", "sky"], ["sky;boat"]], "--tag_separator ';'"),
        ([["a dog that runs on a beach"], ["two cats asleep on a sofa"]], "whole lines"),
        ([["sky", "tree."], ["tree"]], "another tag than"),
        ([["photo"]] * 5, "the same tags"),
    ],
)
def test_implausible_tags(capsys, images, message):
    warn_if_implausible("labels.csv", images)
    (line,) = capsys.readouterr().err.splitlines()
    assert "warning: labels.csv" in line and message in line and "--" in line


def assert_round_trip(vocabulary, capsys):
    rng = random.Random(0)
    for separator in (" ", ",", ", ", "\n"):
        images = [rng.sample(vocabulary, rng.randint(1, 6)) for _ in range(300)]
        cells = TagCells("labels.csv", str, Options())
        assert cells.read([separator.join(tags) for tags in images], Layout.TAG_COLUMN) == images
        warn_if_implausible("labels.csv", images)
    warn_if_implausible("labels.csv", [[tag] for tag in vocabulary * 2])
    assert not capsys.readouterr().err


def test_faces_are_tags(capsys):
    assert_round_trip([*FACES, "long_hair", "star_(symbol)", "1girl", "t-34", "sky"], capsys)
    assert list(map(with_spaces, [*FACES, "o_o", "red_car"])) == [*FACES, "o_o", "red car"]


@pytest.mark.parametrize("name", ["class_excerpt.json", "selected_tags_excerpt.csv"])
def test_published_tag_lists_draw_no_warning(real_data, capsys, name):
    assert_round_trip(read_vocabulary(real_data / "published_formats/tags" / name), capsys)


@pytest.mark.parametrize("name", ["coco_mini", "ucm_tags"])
def test_real_sets_draw_no_warning(real_data, capsys, name):
    for part in ("train", "val"):
        assert read_records(None, str(real_data / name / f"{part}.csv"))
    assert not capsys.readouterr().err


def test_the_first_rows_and_the_blank_cells_are_shown(read, capsys):
    read(table("sky;red car", "sky", "NA"))
    for text in (capsys.readouterr().out, report._page("", "").replace("&#x27;", "'")):
        assert "1.png: 'sky', 'red car'" in text and "1 blank cells of tags in 3 rows" in text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"dog": 1, "sky": 0}'),
        ("config.json", '{"id2label": {"1": "dog", "0": "sky"}, "size": 3}'),
        ("data.yaml", "path: x\nnames:\n  0: sky\n  1: dog\n"),
    ],
)
def test_class_maps_name_class_ids(read, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    read(table("1", "0 1", "0"))
    labels = str(tmp_path / "labels.csv")
    argv = ["--label_train", labels, "--label_val", labels, "--class_map", str(tmp_path / name)]
    train = training_sets(argv).train
    assert train.tags == ["sky", "dog"]
    assert [train[i].tolist() for i in range(3)] == [[1], [0, 1], [0]]


def test_a_class_map_with_a_gap_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"sky": 1, "dog": 2}')
    with pytest.raises(UserError, match="each number from 0"):
        read_vocabulary(tmp_path / "a.json")


def test_column_flags_in_training_and_evaluation(read, tmp_path):
    read(table("sky;tree", "sky", ""), "plain.csv")
    (tmp_path / "odd.csv").write_text(UNTITLED)
    odd, plain = str(tmp_path / "odd.csv"), str(tmp_path / "plain.csv")
    columns = ["--path_column", "key", "--tag_column", "what"]
    sets = training_sets(["--label_train", odd, "--label_val", plain, *columns])
    assert sets.train.indices.tolist() == sets.val.indices.tolist() == [0, 1, 0]

    torch.save({"head.bias": torch.zeros(2)}, tmp_path / "model.ckpt")
    evaluate = ["--mode", "eval", "--ckpt", str(tmp_path / "model.ckpt"), *columns, "--label_val"]
    val = read_validation_data(train_tagger.parse_args([*evaluate, odd]), {"tags": sets.train.tags})
    assert val.indices.tolist() == [0, 1, 0]
    with pytest.raises(UserError, match="has no column 'key'"):
        read_validation_data(train_tagger.parse_args([*evaluate, plain]), {"tags": sets.train.tags})


def test_scores_in_coco_annotations_and_results(read):
    scores = {1: 0.9, 2: 0.3, 3: 0.1}
    found = [{"image_id": n, "category_id": 7, "score": score} for n, score in scores.items()]
    images = [{"id": n, "file_name": f"{n}.png"} for n in scores]
    coco = {"images": images, "annotations": found, "categories": [{"id": 7, "name": "sky"}]}
    for content, tag in ((coco, "sky"), (found, "7")):
        assert read(json.dumps(content), "a.json") == [[tag], [], []]
        assert read(json.dumps(content), "a.json", min_confidence=0.2) == [[tag], [tag], []]


def test_numbers_are_refused_if_the_class_map_has_other_ids(read, tmp_path):
    read(table("0", "1", "1"))
    labels, class_map = str(tmp_path / "labels.csv"), tmp_path / "classes.csv"
    flags = ["--label_train", labels, "--label_val", labels, "--class_map", str(class_map)]
    class_map.write_text("id,name\n0,sky\n1,tree\n")
    train = training_sets(flags).train
    assert train.indices.tolist() == [0, 1, 1]
    class_map.write_text("id,name\n1,sky\n0,tree\n")
    with pytest.raises(UserError, match="line 2: its id is 1"):
        training_sets(flags)


@pytest.mark.parametrize(
    "cell",
    [
        [{"name": "dog", "confidence": 3.5}, {"name": "sky", "confidence": 99.1}],
        [{"name": "dog", "score": "0.035"}, {"name": "sky", "score": "0.9"}],
        {"dog": 3.5, "sky": 99.1},
        {"labels": ["dog", "sky"], "scores": [0.035, 0.9]},
        [["dog", 4], ["sky", 99]],
    ],
)
def test_scores_inside_cells(read, capsys, cell):
    assert read(json_lines(cell)) == [["sky"]]
    assert "--min_confidence" in capsys.readouterr().err
    assert read(json_lines(cell), min_confidence=0.02) == [["dog", "sky"]]


@pytest.mark.parametrize(
    "column", ["confidence 1 3 5", "confidence high low high", "score 1 0 1", "score 90 3 60"]
)
def test_a_column_that_may_be_no_confidence_drops_no_tag(read, capsys, column):
    title, *values = column.split()
    cells = [f"{tag}\t{value}" for tag, value in zip("abc", values, strict=True)]
    content = table(*cells, header=f"path\tlabel\t{title}")
    assert read(content) == [["a"], ["b"], ["c"]]
    assert "--min_confidence 0" in capsys.readouterr().err
    assert read(content, min_confidence=0) == [["a"], ["b"], ["c"]]
    assert not capsys.readouterr().err


def test_a_word_among_confidences_is_refused(read):
    content = "path,label,confidence\n1.png,a,0.1\n2.png,b,sure"
    with pytest.raises(UserError, match=r"line 3: .*--min_confidence 0"):
        read(content)
    assert read(content, min_confidence=0) == [["a"], ["b"]]


def test_a_coarse_category_does_not_replace_class_ids(read, capsys):
    content = "path,label,category\n1.png,3,animal\n2.png,7,animal\n3.png,4,vehicle"
    assert read(content) == [["3", "animal"], ["7", "animal"], ["4", "vehicle"]]
    assert "Choose with --tag_column" in capsys.readouterr().err
    assert read(content, tag_columns=["label"]) == [["3"], ["7"], ["4"]]


@pytest.mark.parametrize("others", [["touhou"], ["steins;gate", "k-on"], ["gate", "sky"] * 15])
def test_a_mark_in_one_name_separates_nothing(others):
    texts = ["steins;gate", *others]
    rows = TagCells("photos", str, Options()).read(texts, Layout.SIDECARS)
    assert rows == [[text] for text in texts]


def test_spaced_sidecars_among_others_draw_a_warning(read, capsys):
    read(["solo, sky", "solo long_hair", "sky, smile"])
    assert "whole lines such as 'solo long_hair'" in capsys.readouterr().err
