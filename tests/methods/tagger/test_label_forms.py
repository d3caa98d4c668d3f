"""Class maps, and the flags for label files, through the tagger's command line."""

import pytest
import torch

import train_tagger
from common.errors import UserError
from common.methods.tagger.data import read_training_data, read_validation_data, read_vocabulary
from tests.data.test_label_files import UNTITLED, table


@pytest.fixture
def write(tmp_path):
    """Writes a label file for the images 1.png to 3.png."""
    for number in (1, 2, 3):
        (tmp_path / f"{number}.png").touch()
    return lambda content, name="labels.csv": (tmp_path / name).write_text(content)


def training_sets(argv):
    args = train_tagger.parse_args([*argv, "--allow_overlap"])
    args.resume_from = None
    return read_training_data(args, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"dog": 1, "sky": 0}'),
        ("config.json", '{"id2label": {"1": "dog", "0": "sky"}, "size": 3}'),
        ("a.csv", "index,mid,display_name\n0,/m/a,sky\n1,/m/b,dog\n"),
        ("data.yaml", "path: x\nnames:\n  0: sky\n  1: dog\n"),
    ],
)
def test_class_maps_name_class_ids(write, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    write(table("1", "0 1", "0"))
    labels = str(tmp_path / "labels.csv")
    argv = ["--label_train", labels, "--label_val", labels, "--class_map", str(tmp_path / name)]
    train = training_sets(argv)[0]
    assert train.tags == ["sky", "dog"]
    assert [train.multi_hot(i).nonzero()[0].tolist() for i in range(3)] == [[1], [0, 1], [0]]


def test_a_class_map_with_a_gap_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"sky": 1, "dog": 2}')
    with pytest.raises(UserError, match="each number from 0"):
        read_vocabulary(tmp_path / "a.json")


def test_column_flags_in_training_and_evaluation(write, tmp_path):
    write(table("sky;tree", "sky", ""), "plain.csv")
    (tmp_path / "odd.csv").write_text(UNTITLED)
    odd, plain = str(tmp_path / "odd.csv"), str(tmp_path / "plain.csv")
    columns = ["--path_column", "key", "--tag_column", "what"]
    train, val, *_ = training_sets(["--label_train", odd, "--label_val", plain, *columns])
    assert train.indices.tolist() == val.indices.tolist() == [0, 1, 0]

    torch.save({"head.bias": torch.zeros(2)}, tmp_path / "model.ckpt")
    evaluate = ["--mode", "eval", "--ckpt", str(tmp_path / "model.ckpt"), *columns, "--label_val"]
    val = read_validation_data(train_tagger.parse_args([*evaluate, odd]), {"tags": train.tags})
    assert val.indices.tolist() == [0, 1, 0]
    with pytest.raises(UserError, match="has no column 'key'"):
        read_validation_data(train_tagger.parse_args([*evaluate, plain]), {"tags": train.tags})


def test_numbers_are_refused_if_the_class_map_has_other_ids(write, tmp_path):
    write(table("0", "1", "1"))
    labels, class_map = str(tmp_path / "labels.csv"), tmp_path / "classes.csv"
    flags = ["--label_train", labels, "--label_val", labels, "--class_map", str(class_map)]
    class_map.write_text("id,name\n0,sky\n1,tree\n")
    train = training_sets(flags)[0]
    assert train.indices.tolist() == [0, 1, 1]
    class_map.write_text("id,name\n1,sky\n0,tree\n")
    with pytest.raises(UserError, match="counts otherwise"):
        training_sets(flags)


def test_tags_that_look_the_same_are_one(write, tmp_path):
    write(table("red car;d'or", "red\xa0car\u200b;d\u2019or", "red car;d'or;sky"))
    labels = str(tmp_path / "labels.csv")
    train = training_sets(["--label_train", labels, "--label_val", labels])[0]
    assert train.tags == ["d'or", "red car", "sky"] and train.counts().tolist() == [3, 3, 1]


def test_a_run_of_an_older_release_keeps_its_tags(write, tmp_path, monkeypatch):
    monkeypatch.setattr("common.data.splits.is_older", lambda args: True)
    write(table("me ||| sky,d'or", "d\u2019or", "d'or"))
    labels = str(tmp_path / "labels.csv")
    train = training_sets(["--label_train", labels, "--label_val", labels])[0]
    assert train.tags == ["d'or", "d\u2019or", "me ||| sky"]
