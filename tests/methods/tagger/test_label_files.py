"""Label files, as people have them."""

import csv
import json
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.data.images import list_images
from common.data.tables import read_table, write_csv
from common.data.tags.label_files import read_records
from common.errors import UserError
from common.methods.tagger.data import read_training_data, read_vocabulary
from tests.helpers import vector
from tests.methods.tagger.test_script import flags

TRUTH = {"a.png": ["sky", "red car"], "café.jpg": ["tree"], "c.png": []}
CLEAN = "path,tags\na.png,sky;red car\ncafé.jpg,tree\nc.png,\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name in TRUTH:  # macOS decomposes accents
        Image.new("RGB", (4, 4)).save(tmp_path / "images" / unicodedata.normalize("NFD", name))
    return tmp_path


def read(folder, content, name="labels.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return as_dict(read_records(str(folder / "images"), str(folder / name), **options))


def as_dict(records):
    return {
        unicodedata.normalize("NFC", Path(r.path).name): list(r.tags) for r in records if r.path
    }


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
def test_csv_layouts(folder, content):
    assert read(folder, content) == TRUTH


def test_spaces_separate_tags_only_where_nothing_else_does(folder):
    assert read(folder, "image_name,tags\na,haze primary\n") == {"a.png": ["haze", "primary"]}
    single = "path,tags\na.png,red car\n"
    assert read(folder, single, separator=",") == {"a.png": ["red car"]}
    assert read(folder, single, known_tags=["red car"]) == {"a.png": ["red car"]}


def test_one_hot_columns_may_have_any_name(folder):
    assert read(folder, "path,bottle,label\na.png,1,0\n") == {"a.png": ["bottle"]}
    assert read(folder, "path,cat\na.png,1\nc.png,0\n") == {"a.png": ["cat"], "c.png": []}


def test_the_given_folder_wins_over_the_one_beside_the_labels(folder):
    (folder / "small").mkdir()
    (folder / "small/a.png").touch()
    (folder / "labels.csv").write_text("path,tags\nimages/a.png,x\nimages/c.png,y\n")
    records = read_records(str(folder / "small"), str(folder / "labels.csv"))
    assert [record.path for record in records] == [str(folder / "small/a.png"), None]


def test_names_that_differ_in_their_folders_are_never_one_image(tmp_path):
    for name in ("train", "test", "flat"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    (table := tmp_path / "labels.csv").write_text("path,tags\ntrain/1.png,x\ntest/1.png,y\n")
    records = read_records(str(tmp_path / "train"), str(table))
    assert [(r.path, r.tags) for r in records] == [
        (f"{tmp_path}/train/1.png", ["x"]),
        (None, ["y"]),
    ]
    with pytest.raises(UserError, match=r"train/1\.png and test/1\.png would both be"):
        read_records(str(tmp_path / "flat"), str(table))


def test_a_group_column_is_no_tag(folder):
    assert read(folder, "path,group,sky\na.png,7,1\nc.png,NA,0\n") == {
        "a.png": ["sky"],
        "c.png": [],
    }
    records = read_records(str(folder / "images"), str(folder / "labels.csv"))
    assert [record.group for record in records] == ["7", None]
    with pytest.raises(UserError, match=r"group may be a tag.*--tag_column"):
        read(folder, "path,group,sky\na.png,1,1\nc.png,0,0\n")
    assert read(folder, "path,group,sky\na.png,1,1\n", tag_columns=["sky"]) == {"a.png": ["sky"]}


def test_sidecars(folder):
    images = folder / "images"
    (images / "a.txt").write_text("\ufeffsky,  saber\xa0\\(fate\\),\r\ntree\r\n")
    (images / "c.txt").write_text("")
    (images / "._a.png").write_text("litter")
    records = read_records(str(images), None)
    assert as_dict(records) == {"a.png": ["sky", "saber (fate)", "tree"], "c.png": []}
    assert len(records) == 3  # the image with no sidecar is reported


def test_coco(folder):
    content = {
        "images": [{"id": 9 - i, "file_name": name} for i, name in enumerate(TRUTH)],
        "categories": [
            {"id": 7, "name": "tree"},
            {"id": 1, "name": "sky"},
            {"id": 3, "name": "red car"},
        ],
        "annotations": [{"image_id": i, "category_id": c} for i, c in [(9, 1), (9, 3), (8, 7)]],
    }
    assert read(folder, json.dumps(content), "coco.json") == TRUTH
    assert read_vocabulary(folder / "coco.json") == ["tree", "sky", "red car"]


@pytest.mark.parametrize("layout", ["published", "with_record_extension"])
def test_published_json(folder, layout):
    inputs, expected, _ = vector("tagger", "image_path")
    image = folder / "images" / expected[layout]
    image.parent.mkdir()
    Image.new("RGB", (4, 4)).save(image)
    assert read(folder, json.dumps([inputs["record"]]), "data.json") == {image.name: [0]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("l.csv", "a,sky\nc,tree\n", "line 1: expected a header"),
        ("l.csv", "", "l.csv is empty"),
        ("l.csv", "path,tags\n", "lists no images"),
        ("l.csv", "path,tags\na.png,sky\nc.png,sky,tree\n", "l.csv, line 3"),
        ("l.csv", 'path,tags\na.png,"sky\nc.png,tree\n', "l.csv, line 2"),
        ("l.csv", "path,tags\n\n,sky\n", "l.csv, line 3"),
        ("l.csv", "path,tags,split\na.png,sky,trian\n", "line 2: the split"),
        ("l.csv", "path,tags\nelsewhere.png,sky\n", "none of the 1 images"),
        ("l.json", '[\n[1, "png", [0]]\n[2]]', "l.json, line 3"),
        ("l.json", '[[1, "png", [0]], [2, "png", [-1]]]', "record 2"),
        ("l.json", '{"images": []}', "categories"),
        ("l.json", '{"images":[],"annotations":[],"categories":[{"id":1,"name":null}]}', "empty"),
        pytest.param("l.json", "[" * 100_000, "nested too deeply", id="nested"),
        ("l.xlsx", b"PK\3\4\0\0", "not a text file"),
    ],
)
def test_malformed_files_are_named(folder, name, content, message):
    with pytest.raises(UserError, match=message):
        read(folder, content, name)


cell = st.text("ab,;\"\n é'", min_size=1).map(lambda text: f"x{text}x")


@given(rows=st.lists(st.tuples(cell, cell), min_size=1, max_size=5), mark=st.sampled_from(",;\t"))
def test_tables_round_trip(tmp_path_factory, rows, mark):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=mark).writerows([("path", "tags"), *rows])
    assert [tuple(cells) for _, cells in read_table(path)[1:]] == rows


def test_formulas_stay_text(tmp_path):
    write_csv(tmp_path / "t.csv", ["tag", "n"], [["=1+1", -2], ["@_@", 3]])
    assert (tmp_path / "t.csv").read_text() == "tag,n\n'=1+1,-2\n'@_@,3\n"


def test_coco_mini_csv_and_json_agree(real_data):
    root = real_data / "coco_mini"
    described = []
    for file in ("train.csv", "annotations/instances_train.json"):
        args = flags(f"--imgs_train {root / 'train'} --label_train {root / file}")
        described.append(read_training_data(args, None).describe())
    assert described[0] == described[1] and described[0]["the number of training images"] > 280


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode() + "d.png,crème\n".encode("cp1252"), "line 5: not UTF-8"),
        ('path\ttags\na.png\t"sky\ncafé.jpg\ttree\nc.png\t12" car\n', "line 2: a quotation mark"),
        ("path,sky,is_valid\na.png,1,True\nc.png,0,False\n", "line 1: name the column"),
        ("path,sky,tree\na.png,1,0\ncafé.jpg,n/a,1\nc.png,0,0\n", "line 3: expected 0 or 1"),
    ],
)
def test_ambiguous_tables_name_their_line(folder, content, message):
    with pytest.raises(UserError, match=message):
        read(folder, content)


def test_coco_images_with_one_id_are_refused(folder):
    images = [{"id": 1, "file_name": name} for name in TRUTH]
    content = json.dumps({"images": images, "categories": [], "annotations": []})
    with pytest.raises(UserError, match="one id"):
        read(folder, content, "labels.json")


def test_photos_in_formats_that_pillow_lacks_are_counted(folder, capsys):
    for name in ("IMG_1.HEIC", "IMG_2.HEIC", "$Recycle.Bin/old.png"):
        (folder / "images" / name).parent.mkdir(exist_ok=True)
        (folder / "images" / name).touch()
    assert len(list_images(folder / "images", "--photos")) == 3
    list_images(folder / "images", "--photos")
    assert capsys.readouterr().err.count("2 photos such as IMG_") == 1


def test_windows_text_that_is_partly_valid_utf_8_by_chance(folder):
    assert read(folder, "path,tag\na.png,“CAFÉ”\n".encode("cp1252")) == {"a.png": ["“CAFÉ”"]}
