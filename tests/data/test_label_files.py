"""Labels in the forms of public data sets and tools: read rightly, or with a word to the user."""

import json
import random
import unicodedata
from argparse import Namespace
from pathlib import Path

import pytest
from PIL import Image

from common.data import label_files
from common.errors import UserError
from tests.helpers import vector

TRUTH = [["sky", "red car"], ["sky"], []]
WORDS = [["sky", "tree"], ["sky"], []]
IDS = [["0", "2"], ["0"], []]
FACES = [";d", "|_|", "<o>_<o>", ":|", "(9)", "...", ">:(", "\\(^o^)/", "||_||", ";)", "(o)_(o)"]


def read_records(images, labels, known_tags=(), **given):
    flags = dict.fromkeys(["tag_separator", "path_column", "tag_column", "min_confidence"])
    flags |= {"sidecar_suffix": ".txt", "is_stored": False, "mode": "train", "given": {"label_val"}}
    args = Namespace(**flags | given)
    args._flags = Namespace(data={"label_val"}, training=args.mode == "train")
    return label_files.read_records(images, labels, args, known_tags=known_tags)


@pytest.fixture
def read(tmp_path):
    """Reads a table's text, or a list of sidecars' texts, for the images 1.png to 3.png."""

    def read(content, **options):
        for number in (1, 2, 3):
            (tmp_path / f"{number}.png").touch()
        if isinstance(content, str):
            (tmp_path / "labels").write_text(content)
            records = read_records(str(tmp_path), str(tmp_path / "labels"), **options)
        else:
            for number, text in enumerate(content, 1):
                (tmp_path / f"{number}{options.get('sidecar_suffix', '.txt')}").write_text(text)
            records = read_records(str(tmp_path), None, **options)
        assert [Path(record.path).stem for record in records] == ["1", "2", "3"][: len(records)]
        return [list(record.tags) for record in records]

    return read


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
    "one-hot": ("path,bottle,label\n1.png,1,0", [["bottle"]]),
    "escapes": (["\ufeffsaber\xa0\\(fate\\),\r\ntree", "", ""], [["saber (fate)", "tree"], [], []]),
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
    "image's score": ("id,score,tag_string\n1,0,a_1 b\n2,-1,b", [["a_1", "b"], ["b"]]),
    "boxes": ("filename,class,xmin\n1.png,sky,1\n1.png,red car,1\n2.png,sky,1", TRUTH[:2]),
    "faces": ("id,tag_string\n1,a_1 :| ;d\n2,sky", [["a_1", ":|", ";d"], ["sky"]]),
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
    assert read(content) == expected
    assert "warning" not in capsys.readouterr().err


CLEAN = "path,tags\na.png,sky;red car\ncafé.jpg,tree\nc.png,\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        "Labels, March\n" + CLEAN,
        "# made by hand, twice\n" + CLEAN,
        "#" + CLEAN,
        "# from example.com, March\n" + CLEAN,
        "#old.png,bad\n" + CLEAN.removeprefix("path,tags\n"),
        CLEAN.replace(",", ",\t"),
        CLEAN.replace("sky;red car", '"sky;\nred car" '),
        "#,path,tags\n1,a.png,sky;red car\n2,café.jpg,tree\n3,c.png,NA\n",
        "path,sky,red car,tree\na.png,TRUE,TRUE,FALSE\ncafé.jpg,FALSE,FALSE,TRUE\nc.png,,,\n",
        CLEAN.replace(",", "\t"),
        CLEAN.removeprefix("path,tags\n"),
        "c.png,\na.png,sky;red car\ncafé.jpg,tree\n",
        "path,label,label2\na.png,sky,red car;\ncafé.jpg,tree,\nc.png,,\n",
        "My photos,\n\n" + CLEAN + ",\n",
        "sep=;\nFile Name;Labels\na.png;sky, red car\ncafé.jpg;tree\nc.png;\n",
        'tags,id,image\n"sky|red car",1,images\\A.PNG\ntree,2,images\\café.jpg\n,3,images\\c.png\n',
        CLEAN.strip().replace("\n", "\nC:\\me\\images\\"),
        "x,y,z\na.png,\"['sky', 'red car']\",train\ncafé.jpg,[tree],val\nc.png,[],train\n",
        "path,sky,red car,tree\na.png,1,1,0\ncafé.jpg,0,0,1\nc.png,0,0,0\n",
        'path,tag\na.png,sky\na.png,"red car,"\ncafé.jpg,tree\nc.png,\n',
    ],
)
def test_csv_layouts(tmp_path, content):
    names = ["a.png", unicodedata.normalize("NFD", "café.jpg"), "c.png"]  # as macOS has it
    (images := tmp_path / "images").mkdir()
    for name in names:
        (images / name).touch()
    (tmp_path / "labels").write_bytes(content if isinstance(content, bytes) else content.encode())
    records = read_records(str(images), str(tmp_path / "labels"))
    tags = {Path(record.path).name: record.tags for record in records}
    assert [tags[name] for name in names] == [["sky", "red car"], ["tree"], []]


def test_the_given_folder_wins_over_the_one_beside_the_labels(tmp_path):
    for name in ("images/a.png", "images/c.png", "small/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "labels.csv").write_text("path,tags\nimages/a.png,x\nimages/c.png,y\n")
    records = read_records(str(tmp_path / "small"), str(tmp_path / "labels.csv"))
    assert [record.path for record in records] == [str(tmp_path / "small/a.png"), None]


def test_splits_and_groups_are_no_tags(read, tmp_path):
    assert read("path,group,Set,sky\n1.png,7,dev,1\n2.png,NA,train,0") == [["sky"], []]
    records = read_records(None, str(tmp_path / "labels"))
    assert [(each.split, each.group) for each in records] == [("val", "7"), ("train", None)]


def test_published_json(tmp_path):
    inputs, expected, _ = vector("tagger", "image_path")
    (image := tmp_path / expected["published"]).parent.mkdir()
    Image.new("RGB", (4, 4)).save(image)
    (tmp_path / "data.json").write_text(json.dumps([inputs["record"]]))
    (record,) = read_records(str(tmp_path), str(tmp_path / "data.json"))
    assert (record.path, record.tags) == (str(image), [0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,tags\n", "no rows"),
        ("path,tags\n1.png,sky\n2.png,sky,tree\n", "line 3"),
        ('path,tags\n1.png,"sky\n2.png,tree\n', "line 2"),
        ("path,tags\n\n,sky\n", "line 3"),
        ("path,tags,split\n1.png,sky,trian\n", "line 2: the split"),
        ("path,tags,split\n1.png,sky,train\n1.png,tree,val", "two splits"),
        ("path,tags\nelsewhere.png,sky\n", "none of the 1 images"),
        ("path,sky,is_valid\n1.png,1,True\n2.png,0,False\n", "--tag_column"),
        ("path,group,sky\n1.png,1,1\n2.png,0,0\n", "group may be a tag"),
        ('[[1, "png", [0]], [2, "png", [-1]]]', "record 2"),
        (json.dumps(COCO | {"images": [{"id": 1, "file_name": x} for x in "ab"]}), "one id"),
        (json.dumps(COCO | {"categories": []}), "not COCO"),
    ],
)
def test_malformed_and_ambiguous_files_are_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_voc_sidecars(read):
    assert read([voc(*tags) for tags in TRUTH], sidecar_suffix=".xml") == TRUTH


CHEXPERT = "Path,Sex,Age,sky,tree\n1.png,M,50,1.0,1.0\n2.png,F,60,1.0,-1.0\n3.png,F,70,,0.0"
SCORES = "path,sky,tree\n1.png,0.9,0.4\n2.png,0.8,0.1\n3.png,0.2,0.0"
UNTITLED = "key,what,who\n1,sky;tree,me\n2,sky,me\n3,,me"


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CHEXPERT, "--tag_column", {"tag_column": ["sky", "tree"]}),
        (SCORES, "--min_confidence", {"min_confidence": 0.3}),
        (UNTITLED.partition("\n")[2], "--path_column", {"path_column": "1", "tag_column": ["2"]}),
        (UNTITLED, "--path_column: key, what", {"path_column": "key", "tag_column": ["2"]}),
    ],
)
def test_a_refusal_names_the_flag_that_settles_it(read, content, message, options):
    with pytest.raises(UserError, match=message):
        read(content)
    assert read(content, **options) == WORDS


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        (["sky tree", "sky", "tree"], " "),
        (table("sky tree", "sky", "tree"), " "),
        (table("sky/tree", "sky", "tree"), "/"),
    ],
)
def test_a_doubtful_separator_is_refused_but_in_a_stored_run(read, capsys, content, separator):
    for options in ({}, {"is_stored": True, "mode": "eval"}):
        with pytest.raises(UserError, match="--tag_separator"):
            read(content, **options)
    assert read(content, tag_separator=separator) == [["sky", "tree"], ["sky"], ["tree"]]
    assert not capsys.readouterr().err
    assert read(content, is_stored=True)[1:] == [["sky"], ["tree"]]
    assert "warning" in capsys.readouterr().err


@pytest.mark.parametrize("header", ["image_name\ttags", "path\ttag_string"])
def test_kaggle_and_danbooru_cut_at_spaces(read, header):
    assert read(table("sky tree", "sky", "", header=header)) == WORDS


def test_one_mark_in_a_tag_string_is_part_of_a_name(read):
    cells = ["a b c d e", "a b", "a steins;gate"]
    assert read(table(*cells, header="path\ttag_string")) == [cell.split() for cell in cells]


def test_the_log_counts_the_tags_below_the_confidence(read, capsys):
    content = "path,tag,prob\n1.png,sky,0.9\n1.png,tree,0.4\n2.png,sky,0.8\n3.png,tree,0.4"
    assert read(content) == [["sky"], ["sky"], []] and "2 tags score" in capsys.readouterr().out
    assert read(content, min_confidence=0.3) == [["sky", "tree"], ["sky"], ["tree"]]


def test_known_tags_settle_the_spaces(read):
    assert read(table("red car"), known_tags=["red car"]) == [["red car"]]


def test_a_mark_in_one_name_separates_nothing(tmp_path):
    texts = ["steins;gate", *["gate", "sky", "tree", "car"] * 4]
    assert read_sidecars(tmp_path, texts) == [[text] for text in texts]


def read_sidecars(folder, texts):
    for number, text in enumerate(texts):
        (folder / f"{number:03d}.png").touch()
        (folder / f"{number:03d}.txt").write_text(text)
    return [record.tags for record in read_records(str(folder), None)]


def assert_round_trip(vocabulary, folder):
    rng = random.Random(0)
    for separator in (" ", ", ", "\n"):
        images = [rng.sample(vocabulary, rng.randint(1, 6)) for _ in range(200)]
        assert read_sidecars(folder, map(separator.join, images)) == images


def test_faces_are_tags(tmp_path, capsys):
    assert_round_trip([*FACES, "long_hair", "star_(symbol)", "1girl", "t-34", "sky"], tmp_path)
    assert not capsys.readouterr().err
    assert list(map(label_files.with_spaces, [*FACES, "red_car"])) == [*FACES, "red car"]


def test_coco_mini_csv_and_json_agree(real_data, capsys):
    root = real_data / "coco_mini"
    found = []
    for file in ("train.csv", "annotations/instances_train.json"):
        records = read_records(str(root / "train"), str(root / file))
        found.append({record.path: set(record.tags) for record in records})
    assert found[0] == found[1] and len(found[0]) > 280 and not capsys.readouterr().err


def test_scores_in_coco_annotations_and_results(read):
    scores = {1: 0.9, 2: 0.3, 3: 0.1}
    found = [{"image_id": n, "category_id": 7, "score": score} for n, score in scores.items()]
    images = [{"id": n, "file_name": f"{n}.png"} for n in scores]
    coco = {"images": images, "annotations": found, "categories": [{"id": 7, "name": "sky"}]}
    for content, tag in ((coco, "sky"), (found, "7")):
        assert read(json.dumps(content)) == [[tag], [], []]
        assert read(json.dumps(content), min_confidence=0.2) == [[tag], [tag], []]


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
    assert "--min_confidence" in capsys.readouterr().out
    assert read(json_lines(cell), min_confidence=0.02) == [["dog", "sky"]]


@pytest.mark.parametrize("column", ["confidence 1 3 5", "score 1 0 1", "score 90 3 60"])
def test_a_column_that_may_be_no_confidence_drops_no_tag(read, column):
    title, *values = column.split()
    cells = [f"{tag}\t{value}" for tag, value in zip("abc", values, strict=True)]
    assert read(table(*cells, header=f"path\tlabel\t{title}")) == [["a"], ["b"], ["c"]]


def test_a_word_among_confidences_is_refused(read):
    content = "path,label,confidence\n1.png,a,0.1\n2.png,b,sure"
    with pytest.raises(UserError, match=r"line 3: .*--min_confidence 0"):
        read(content)
    assert read(content, min_confidence=0) == [["a"], ["b"]]


def test_a_coarse_category_does_not_replace_class_ids(read):
    content = "path,label,category\n1.png,3,animal\n2.png,7,animal"
    assert read(content) == [["3", "animal"], ["7", "animal"]]
    assert read(content, tag_column=["label"]) == [["3"], ["7"]]


@pytest.mark.parametrize(
    "texts",
    [
        ["my char ||| sky, red car", "my char|||sky", "my char |||"],
        ["my char, ||| sky ||| red car", "my char ||| sky", "my char"],
    ],
)
def test_three_bars_separate_tags(read, texts):
    expected = [["my char", *tags] for tags in TRUTH]
    assert read(texts) == read(texts, tag_separator=",") == read(table(*texts)) == expected


def test_three_bars_stay_in_a_tag_that_the_model_knows(read):
    assert read(["me ||| sky, tree"] * 3, known_tags=["me ||| sky"])[0] == ["me ||| sky", "tree"]


@pytest.mark.parametrize(
    "tag", ["tench, Tinca tinca", "a\N{FULLWIDTH COMMA}b", "steins;gate", "None", "[x]", *FACES]
)
@pytest.mark.parametrize("others", [[], ["sky", "red car"]])
def test_any_tag_survives_its_sidecar(read, tag, others):
    whole = label_files.sidecar_text([*others, tag])
    appended = label_files.sidecar_text([tag], label_files.sidecar_text(others))
    assert whole == appended == label_files.sidecar_text([tag, *others], whole)
    assert read([whole] * 3, known_tags=["steins;gate", "[x]"]) == [[*others, tag]] * 3


def test_a_sidecar_is_plain_text_wherever_it_can_be():
    assert label_files.sidecar_text(["steins;gate", ";d"]) == "steins;gate, ;d\n"
    assert label_files.sidecar_text(["sky", "dog"], "me ||| sky\n") == "me ||| sky, dog\n"
    assert label_files.sidecar_text([]) == "\n"


@pytest.mark.parametrize("title", ["weight", "Sample Weight", "fold", "is_valid"])
def test_a_column_of_0_and_1_may_be_no_tag(read, title):
    text = table("1\t1\t1", "1\t0\t1", "0\t0\t0", header=f"path\tsky\ttree\t{title}")
    with pytest.raises(UserError, match=f"{title} may be a tag.*--tag_column"):
        read(text)
    assert read(text, tag_column=["sky", "tree"]) == WORDS
    assert read(text, is_stored=True)[1] == ["sky", title]


def test_images_outside_the_folder_that_was_typed_are_not_taken(read, tmp_path):
    read(table("sky", "tree"))
    (tmp_path / "resized").mkdir()
    with pytest.raises(UserError, match=r"lie elsewhere\. Leave out --imgs_train"):
        read_records(str(tmp_path / "resized"), str(tmp_path / "labels"), given={"imgs_train"})


def test_marks_as_r_and_numpy_write_them(read):
    marks = table("1.00e+00\t1", "1\tNA", "0.00e+00\tnan", header="path\tsky\ttree")
    assert read(marks) == WORDS
