"""Label files, images and buckets, as people have them."""

import csv
import json
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.data.buckets import _area_size, build_buckets, fit, read_buckets
from common.data.files import PathList
from common.data.images import list_images, read_image, read_size
from common.data.label_files import Record, _read_records
from common.data.labels import (
    Labels,
    _build_vocabulary,
    _hold_out,
    read_vocabulary,
    read_word_vectors,
)
from common.data.tables import read_table, write_csv
from common.errors import Unreadable, UserError
from tests.helpers import vector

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
    return as_dict(_read_records(str(folder / "images"), str(folder / name), **options))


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
    records = _read_records(str(folder / "small"), str(folder / "labels.csv"))
    assert [record.path for record in records] == [str(folder / "small/a.png"), None]


def test_sidecars(folder):
    images = folder / "images"
    (images / "a.txt").write_text("\ufeffsky,  saber\xa0\\(fate\\),\r\ntree\r\n")
    (images / "c.txt").write_text("")
    (images / "._a.png").write_text("litter")
    records = _read_records(str(images), None)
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


def test_vocabulary_and_indices(tmp_path):
    rows = [["red_car", "sky"], ["Red Car", "red_car"], ["tree"]]
    records = [Record("", tmp_path / f"{i}.png", tags) for i, tags in enumerate(rows)]
    assert _build_vocabulary(records, 1, None) == ["red_car", "sky", "tree"]
    assert _build_vocabulary(records, 2, None) == _build_vocabulary(records, 1, 1) == ["red_car"]
    labels = Labels(records, ["sky", "red car"], "source")
    assert [labels[i].tolist() for i in range(3)] == [[0, 1], [1], []]
    with pytest.raises(UserError, match="class 2, but there are only 2"):
        Labels([Record("a", tmp_path, [2])], ["sky", "car"], "source")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class.json", '{"1": "a", "0": "b"}'),
        ("tags.txt", "b\n\na\n"),
        ("selected_tags.csv", "tag_id,name,category,count\n9,b,0,1\n3,a,0,1\n"),
    ],
)
def test_class_maps(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_vocabulary(tmp_path / name) == ["b", "a"]


def test_word_vectors(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text("3 2\nsky 1 2\nred car 3 4\n1984 5 6\n")
    assert read_word_vectors(path, None)[0] == ["sky", "red car", "1984"]
    assert read_word_vectors(path, ["red_car", "sky"])[1].tolist() == [[3, 4], [1, 2]]
    with pytest.raises(UserError, match="no vector for 1 tags: tree"):
        read_word_vectors(path, ["tree"])


def test_held_out_images_stay_held_out_as_the_set_grows(tmp_path):
    records = [Record("", tmp_path / f"{i}.png", []) for i in range(1000)]
    few, many = _hold_out(records[:500], 0.1)[1], _hold_out(records[::-1], 0.1)[1]
    assert 70 < len(many) < 130
    assert {r.path for r in few} == {r.path for r in many if int(r.path.stem) < 500}


def test_coco_mini_csv_and_json_agree(real_data):
    root = real_data / "coco_mini"
    described = []
    for file in ("train.csv", "annotations/instances_train.json"):
        records = _read_records(str(root / "train"), str(root / file))
        labels = Labels(records, _build_vocabulary(records, 1, None), file)
        described.append(labels.describe("training"))
    assert described[0] == described[1] and len(labels) == 325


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


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_rotation(tmp_path, suffix):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = read_image(path)
    assert upright.size == read_size(path) == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > upright.getpixel((8, 28))[0]


def test_sloppy_exif_beside_the_orientation(tmp_path):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.new("RGB", (32, 16)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").size == (16, 32)


def test_alpha_sixteen_bits_and_truncation(tmp_path):
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:1000])
    with pytest.raises(Unreadable, match=r"cut\.jpg"):
        read_image(cut)


def test_real_image_formats_match_their_references(real_data):
    folder = real_data / "image_formats"
    for path in list_images(folder, "--x"):
        name = f"{path.stem[:-1]}1.jpg" if path.name.startswith("exif") else "cat_reference.png"
        image, reference = read_image(path), read_image(folder / name)
        if "animated" in path.name:  # these pan over the photo
            reference = reference.crop((0, 10, 150, 160))
        assert image.size == reference.size == read_size(path), path
        small = [np.asarray(i.convert("L").resize((12, 12)), float) for i in (image, reference)]
        opaque = small[0] < 235 if "alpha" in path.name else np.ones((12, 12), bool)
        assert np.median(abs(small[0] - small[1])[opaque]) < 4, path


def test_area_size_reference():
    inputs, expected, _ = vector("tagger", "area_resize")
    assert [list(_area_size(size, 448)) for size in inputs["sizes"]] == expected["integer_exact"]


@given(st.integers(1, 300), st.integers(1, 300))
def test_any_image_fits_any_bucket_without_a_border(width, height):
    fitted = fit(Image.new("RGB", (width, height), "white"), (56, 40), 48)
    assert fitted.size == (56, 40) and np.asarray(fitted).min() == 255


def test_buckets(tmp_path):
    sizes = [(640, 480), (640, 470), (480, 640), (480, 640), (900, 100)]
    paths = PathList(tmp_path / f"{i}.jpg" for i in range(5))
    for path, size in zip(paths, sizes, strict=True):
        Image.new("RGB", size).save(path)

    def plain(buckets):
        return {size: indices.tolist() for size, indices in buckets}

    assert plain(build_buckets(paths, 448))[768, 256] == [4]
    merged = plain(build_buckets(paths, 448, at_least=2))
    assert merged.pop((384, 512)) == [2, 3] and list(merged.values()) == [[0, 1, 4]]
    (tmp_path / "arb.json").write_text('{"wide": [0, 99], "tall": ["2.jpg", 3]}')
    listed = plain(read_buckets(tmp_path / "arb.json", paths, 448))
    assert listed == {(512, 384): [0], (384, 512): [2, 3]}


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


@pytest.mark.parametrize(("dtype", "white"), [("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 65535)])
def test_32_bit_tiffs_fill_the_range(tmp_path, dtype, white):
    Image.fromarray(np.array([[0, white * 0.4, white]], dtype)).save(tmp_path / "a.tif")
    assert np.asarray(read_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 102, 255]


def test_photos_in_formats_that_pillow_lacks_are_counted(folder, capsys):
    for name in ("IMG_1.HEIC", "IMG_2.HEIC", "$Recycle.Bin/old.png"):
        (folder / "images" / name).parent.mkdir(exist_ok=True)
        (folder / "images" / name).touch()
    assert len(list_images(folder / "images", "--photos")) == 3
    list_images(folder / "images", "--photos")
    assert capsys.readouterr().err.count("2 photos such as IMG_") == 1


def test_windows_text_that_is_partly_valid_utf_8_by_chance(folder):
    assert read(folder, "path,tag\na.png,“CAFÉ”\n".encode("cp1252")) == {"a.png": ["“CAFÉ”"]}
