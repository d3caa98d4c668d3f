"""Folders and label files, in each published layout, as the sets of a stage."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.data.tables import write_csv
from common.data.video import write_video
from common.errors import UserError
from common.methods.xkd.data import read_labelled, read_rows, read_unlabelled, read_validation
from common.methods.xkd.report import describe
from tests.methods.xkd.helpers import parse_new_run, write_sound

NO_FLAGS = {"path_column": None, "label_column": None, "min_confidence": None}
NO_FLAGS |= {"mode": "", "resume_from": None}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes lists and files. Gives training and validation as {path: its labels, joined by +}."""
    monkeypatch.chdir(tmp_path)

    def read(names, lists, *flags):
        for name, text in ({f"data/{name}": name for name in names} | lists).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text.encode())
        args = parse_new_run("--mode=finetune", "--modality=audio", "--data_dir=data", *flags)
        train, val, test, *_, about = read_labelled(args)

        def listed(files):
            rows = [row.nonzero()[0] if row.ndim else [row] for row in files.labels]
            labels = ["+".join(about["classes"][number] for number in row) for row in rows]
            names = [str(path.relative_to(tmp_path / "data")) for path in files.paths]
            return dict(zip(names, labels, strict=True))

        read.test = test and listed(test)
        return listed(train), listed(val)

    return read


UCF = {
    "lists/classInd.txt": "1 Archery\r\n2 YoYo\r\n",
    "lists/trainlist01.txt": "Archery/v_1.avi 1\r\nYoYo/v_1.avi 2 \r\n",
    "lists/testlist01.txt": "Archery/v_2.avi\r\n",
    "lists/trainlist02.txt": "Archery/v_2.avi 1\r\nYoYo/v_1.avi 2\r\n",
    "lists/testlist02.txt": "Archery/v_1.avi\r\n",
}
UCF_FILES = ["UCF-101/Archery/v_1.avi", "UCF-101/Archery/v_2.mp4", "UCF-101/YoYo/v_1.avi"]


@pytest.mark.parametrize("flags", ["lists --fold 2", "lists/trainlist02.txt"])
def test_ucf101(read, flags):
    train, val = read(UCF_FILES, UCF, "--label_train", *flags.split())
    assert train == {UCF_FILES[1]: "Archery", UCF_FILES[2]: "YoYo"}
    assert val == {UCF_FILES[0]: "Archery"}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("lists", "Choose one, as in --fold 1"),
        ("lists --fold 3", "no list for it"),
        ("lists/trainlist01.txt --fold 2", "is not of --fold 2"),
        ("data --fold 1", "no list for it"),
    ],
)
def test_an_official_split_is_never_guessed(read, flags, message):
    with pytest.raises(UserError, match=message):
        read(UCF_FILES, UCF, "--label_train", *flags.split())


def test_an_empty_test_list_is_not_replaced_by_a_share_of_the_training_list(read):
    with pytest.raises(UserError, match=r"testlist01\.txt is empty"):
        read(UCF_FILES, UCF | {"lists/testlist01.txt": ""}, "--label_train", "lists", "--fold", 1)


def test_hmdb51_leaves_out_the_videos_tagged_0(read):
    lists = {
        "lists/brush_hair_test_split1.txt": "a_(1)_&.avi 1 \nb.avi 2 \nc.avi 0 \n",
        "lists/brush_hair_test_split2.txt": "a_(1)_&.avi 2 \nb.avi 1 \nc.avi 1 \n",
        "lists/run_test_split1.txt": "b.avi 1 \n",
    }
    files = ["brush_hair/a_(1)_&.avi", "brush_hair/b.avi", "brush_hair/c.avi", "run/b.avi"]
    train, val = read(files, lists, "--label_train", "lists", "--fold", 1)
    assert train == {files[0]: "brush_hair", files[3]: "run"} and val == {files[1]: "brush_hair"}


def test_kinetics_is_matched_by_stem_and_its_missing_videos_are_counted(read, capsys):
    head = "label,youtube_id,time_start,time_end,split,is_cc\n"
    rows = "massaging person's head,-a_b,5,15,train,0\nyoga,c,120,130,train,0\nyoga,x,0,9,train,0"
    lists = {"train.csv": head + rows, "val.csv": head + "yoga,d,0.0,10.0,validate,0"}
    files = ["train/massaging_persons_head/-a_b_000005_000015.mp4", "train/c_000120_000130.avi"]
    files += ["val/d_000000_000010.mp4"]
    flags = ["--label_train", "train.csv", "--label_val", "val.csv"]
    with pytest.raises(
        UserError, match=r"1 of 3 files of the train set are missing .*x_000000_000009"
    ):
        read(files, lists, *flags)
    train, val = read(files, lists, *flags, "--max_bad_share", 0.5)
    assert train == {files[0]: "massaging person's head", files[1]: "yoga"}
    assert val == {files[2]: "yoga"} and "x_000000_000009" in capsys.readouterr().err


def test_kinetics_takes_its_replacements(read):
    head = "label,youtube_id,time_start,time_end,split\n"
    lists = {"train.csv": head + "a,x,0,10,train\nb,y,0,10,train", "val.csv": head + "a,z,0,10,val"}
    names = ["train/x", "train/y", "val/z", "replacement/for_k400/y", "replacement/for_k400/z"]
    files = [f"{name}_000000_000010.mp4" for name in names]
    sets = read(files, lists, "--label_train", "train.csv", "--label_val", "val.csv")
    assert sets == ({files[0]: "a", files[3]: "b"}, {files[4]: "a"})


def test_a_replacement_takes_the_side_and_class_of_its_namesake(read):
    files = ["train/a/x.mp4", "train/b/y.mp4", "val/a/z.mp4", "replacement/y.mp4"]
    sets = read([*files, "replacement/z.mp4"], {})
    assert sets == ({files[0]: "a", files[3]: "b"}, {"replacement/z.mp4": "a"})


def test_a_class_may_be_called_replacement(read):
    train, val = read([f"{name}/{n}.wav" for name in ("repair", "replacement") for n in "123"], {})
    assert len(train) + len(val) == 6


@pytest.mark.parametrize("form", ["{}", "Y{}", "{}_30.000_40.000", "{}_000030"])
def test_audioset(read, form):
    head = "# Segments, of 5 March\n# num_ytids=2, num_segs=2\n"
    head += "# YTID, start_seconds, end_seconds, positive_labels\n"
    rows = [f'-{n}_a, 30.000, 40.000, "{x}"\n' for n, x in enumerate(["/m/a,/t/b", "/t/b", "/m/a"])]
    files = [form.format(f"-{n}_a") + ".wav" for n in range(3)]
    lists = {"t.csv": head + rows[0] + rows[1], "v.csv": head + rows[2]}
    sets = read(files, lists, "--label_train", "t.csv", "--label_val", "v.csv")
    assert sets == ({files[0]: "/m/a+/t/b", files[1]: "/t/b"}, {files[2]: "/m/a"})


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("slice_file_name,fsID,fold,classID,class", "{0}.wav,7,{3},0,{1}", "--fold 2"),
        ("id,recording,label,subset", "9,{0}.wav,{1},{2}", ""),
        ("take,what,split", "{0},{1},{2}", "--path_column take --label_column what"),
        ("", "{1},9,{0}", "--path_column 3 --label_column 1"),
        ("", "{0}.wav {1}", ""),
        (",path,dog,rain,fold", "7,{0}.wav,{4},{5},{3}", "--fold 2"),
        ("path,dog,rain,split", "{0},{4},{5},{2}", "--multi_label false"),
    ],
)
def test_tables_with_other_columns(read, header, row, flags):
    cells = [("x", "dog", "train", 1), ("y", "rain", "train", 1), ("z", "dog", "val", 2)]
    cells = [(*each, int(each[1] == "dog"), int(each[1] == "rain")) for each in cells]
    files = ["x.wav", "y.wav", "fold2/z.wav" if header else "val/z.wav"]
    table = "\n".join([header, *(row.format(*each) for each in cells)])
    sets = read(files, {"t.csv": table}, "--label_train", "t.csv", *flags.split())
    assert sets == ({"x.wav": "dog", "y.wav": "rain"}, {files[2]: "dog"})


def test_a_column_of_weights_is_not_taken_for_a_class(read):
    table = (
        "path,dog,rain,weight,split\nx/1.wav,1,0,1,train\nx/2.wav,0,1,0,train\ny/3.wav,1,0,1,val"
    )
    with pytest.raises(UserError, match="the column weight may be a tag, or not"):
        read(FILES, {"t.csv": table}, "--label_train", "t.csv")
    train, _ = read(FILES, {"t.csv": table.replace("weight", "present")}, "--label_train", "t.csv")
    assert train == {"x/1.wav": "dog+present", "x/2.wav": "rain"}


def test_a_label_that_its_score_denies_is_absent(read):
    table = "path,labels,confidence\nx/1.wav,dog,1\nx/1.wav,rain,0\nx/2.wav,rain,0.9"
    lists = {"t.csv": table, "v.csv": "path,labels\ny/3.wav,dog"}
    flags = ["--label_train", "t.csv", "--label_val", "v.csv", "--multi_label", "true"]
    assert list(read(FILES, lists, *flags)[0].values()) == ["dog", "rain"]
    assert read(FILES, lists, *flags, "--min_confidence", "0")[0]["x/1.wav"] == "dog+rain"


def test_classes_that_look_the_same_are_one(read):
    table = "path,label\nx/1.wav,dog bark\nx/2.wav,dog\xa0bark\u200b\ny/2.wav,rain"
    lists = {"t.csv": table, "v.csv": "path,label\ny/3.wav,Dog_Bark"}
    train, val = read(FILES, lists, "--label_train", "t.csv", "--label_val", "v.csv")
    assert [*train.values(), *val.values()] == ["dog bark", "dog bark", "rain", "dog bark"]


def test_esc50_scores_one_fold_and_trains_on_the_others(read):
    table = """filename,fold,target,category,esc10,src_file,take
1-100032-A-0.wav,1,0,dog,True,100032,A
2-1-A-0.wav,2,0,dog,True,1,A
3-2-A-14.wav,3,14,chirping_birds,False,2,A"""
    files = ["1-100032-A-0.wav", "2-1-A-0.wav", "3-2-A-14.wav"]
    arguments = files, {"esc50.csv": table}, "--label_train", "esc50.csv"
    train, val = read(*arguments, "--fold", 1)
    assert train == {files[1]: "dog", files[2]: "chirping_birds"} and val == {files[0]: "dog"}
    for flags, message in (([], "has folds"), (["--fold", 6], "has 1, 2, 3")):
        with pytest.raises(UserError, match=message):
            read(*arguments, *flags)


def test_fsd50k_has_several_labels_a_file(read):
    dev = 'fname,labels,mids,split\n1,"Guitar,Music","/m/a,/m/b",train\n2,Bark,/m/c,train\n'
    lists = {"dev.csv": dev + "3,Music,/m/b,val", "eval.csv": 'fname,labels,mids\n4,"Bark,Music",x'}
    files = [f"FSD50K.dev_audio/{n}.wav" for n in (1, 2, 3)] + ["FSD50K.eval_audio/4.wav"]
    train, val = read(files, lists, "--label_train", "dev.csv")
    assert train == {files[0]: "Guitar+Music", files[1]: "Bark"} and val == {files[2]: "Music"}
    flags = ["--label_train", "dev.csv", "--label_val", "eval.csv"]
    assert read(files, lists, *flags) == (train, {files[3]: "Bark+Music"})


def test_class_folders_and_a_few_files_of_each(read):
    files = [f"train/{name}/{number}.wav" for name in "ab" for number in range(9)]
    train, val = read([*files, "val/b/0.flac"], {})
    assert train == {name: name[6] for name in files} and val == {"val/b/0.flac": "b"}
    few, others = (read([], {}, "--files_per_class", 2, "--seed", seed)[0] for seed in (0, 1))
    assert list(few.values()) == list(others.values()) == [*"aabb"] and few != others


def test_without_a_split_the_same_files_are_held_out_in_any_order_of_rows(read):
    files = [f"{number}.wav" for number in range(30)]
    rows = [f"{name},{'ab'[number % 2]}" for number, name in enumerate(files)]  # and no header
    first = read(files, {"t.csv": "\n".join(rows)}, "--label_train", "t.csv")
    assert [len(split) for split in first] == [27, 3]
    assert read([], {"t.csv": "\n".join(rows[::-1])}, "--label_train", "t.csv") == first


def test_a_video_and_its_extracted_sound_are_held_out_together(read):
    files = [f"{'ab'[n % 2]}/{n}.{suffix}" for n in range(20) for suffix in ("mp4", "wav")]
    train, val = read(files, {})
    assert len(val) == 4 and {name[:-4] for name in val}.isdisjoint(name[:-4] for name in train)
    assert read([], {}, "--label_train", "data") == (train, val)


def test_a_file_that_is_listed_on_both_sides_leaves_training(read, capsys):
    table = TABLE + "y/3.wav,a,train\ny/3.wav,a,val"
    train, val = read(FILES, {"t.csv": table}, "--label_train", "t.csv")
    assert list(train) == FILES[:2] and val == {"y/3.wav": "a"}
    assert "1 files leave training" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row, test", [("y/3.wav,b", {"y/3.wav": "b"}), ("y/3.wav,", None), ("absent.wav,b", None)]
)
def test_test_rows_are_a_third_set_if_they_have_files_and_labels(read, row, test):
    table = f"{TABLE}y/2.wav,a,val\n{row},test"
    train, val = read(FILES, {"t.csv": table}, "--label_train", "t.csv")
    assert (list(train), list(val), read.test) == (FILES[:2], ["y/2.wav"], test)


def test_a_table_without_splits_never_trains_on_a_test_folder(read):
    files = [f"{side}/{name}.wav" for side in ("train", "val", "test") for name in "ab"]
    table = "\n".join(f"{name},{name[-5]}" for name in files)
    train, val = read(files, {"t.csv": table}, "--label_train", "t.csv")
    assert (list(train), list(val), list(read.test)) == (files[:2], files[2:4], files[4:])


def test_a_class_may_be_called_train_and_files_in_no_class_are_left_out(read):
    classes = ["bus", "car", "plane", "train"]
    train, val = read([f"{name}/{n}.wav" for name in classes for n in range(3)] + ["x.wav"], {})
    assert sorted(val.values()) == classes and len(train) == 8


def test_videos_that_no_row_lists_are_not_opened(read, capsys):
    for name in ("a", "b", "c"):
        write_video(f"data/{name}.mp4", np.full((2, 16, 16, 3), 2 * ord(name), np.uint8), 4)
    table = {"t.csv": "path,label,split\na,x,train\nb,y,train\nc,x,val"}
    read(["broken.mp4"], table, "--label_train", "t.csv", "--modality", "video", "--workers", 0)
    assert "broken" not in capsys.readouterr().err


@pytest.mark.slow
def test_pieces_of_one_recording_are_held_out_in_a_stretch(read):
    times = np.arange(8000) / 8000
    for label, lowest in (("a", 200), ("b", 2000)):
        for number in range(20):
            wave = np.sin(2 * np.pi * (lowest + 40 * number) * times) / 2
            write_sound(Path(f"data/{label}/{number}.wav"), wave, 8000)
    _, val = read([], {}, "--val_share", 0.25)
    for label in "ab":
        numbers = [int(Path(name).stem) for name in val if val[name] == label]
        assert 5 <= len(numbers) <= 10 and numbers == list(range(20 - len(numbers), 20))


def test_a_fold_never_trains_on_test_rows(read):
    table = {"t.csv": "path,label,split,fold\nx/1.wav,a,train,1\nx/2.wav,b,test,2"}
    with pytest.raises(UserError, match="would train on the test rows"):
        read(FILES, table, "--label_train", "t.csv", "--fold", 1)


FILES = ["x/1.wav", "x/2.wav", "y/2.wav", "y/3.wav"]
TABLE = "path,label,split\nx/1.wav,a,train\nx/2.wav,b,train\n"


@pytest.mark.parametrize("name", ["3", "Y/3.WAV", "./y/3.mp3"])
def test_ways_to_name_a_file(read, name):
    _, val = read(FILES, {"t.csv": f"{TABLE}{name},a,test"}, "--label_train", "t.csv")
    assert val == {"y/3.wav": "a"}


@pytest.mark.parametrize(
    "row, message",
    [
        ("2.wav,a,val", "could be any of"),
        ("y/1.wav,a,val", "missing"),  # and not taken for x/1.wav
        ("y/3.wav,,val", "line 4: y/3.wav has no label"),
        ("y/3.wav,,test", "line 4: y/3.wav has no label"),
        ("y/3.wav,nan,val", "line 4: y/3.wav has no label. If 'nan' is a class"),
        ("y/3.wav,[1 0 1],val", "line 4: .* marks classes by position"),
        ("y/3.wav,{'a': 0.9},val", "line 4: expected a text or a list"),
        ("y/3.wav,a;b,val", "line 4: .* Give --multi_label"),
        ("y/3.wav,a,val\ny/3.wav,b,val", "with one label"),
        ("y/3.wav,a,later", "line 4: the split is"),
        ("y/3.wav,c,val", "no validation file has a class that is trained on"),
    ],
)
def test_rows_in_doubt_are_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read(FILES, {"t.csv": TABLE + row}, "--label_train", "t.csv")


def test_a_flag_settles_whether_a_cell_is_a_list(read):
    arguments = FILES, {"t.csv": TABLE + "y/2.wav,a,val\ny/3.wav,a;b,val"}, "--label_train", "t.csv"
    assert read(*arguments, "--multi_label", "true")[1]["y/3.wav"] == "a+b"
    assert read(*arguments, "--multi_label", "false")[1]["y/3.wav"] == "a;b"


@pytest.mark.parametrize(
    "cell, labels",
    [
        ("('rain', 'cry, sob')", ("rain", "cry, sob")),
        ("('rain',)", ("rain",)),
        ("['rain' 'wind']", ("rain", "wind")),
        ("[rain, wind]", ("rain", "wind")),
        ("[0, 17]", ("0", "17")),
        ("hurling (sport)|wind", ("hurling (sport)", "wind")),
        *[(blank, ()) for blank in ("", "()", "nan", "None", "N/A", "[nan]")],
    ],
)
def test_lists_as_python_and_pandas_write_them(tmp_path, cell, labels):
    write_csv(tmp_path / "t.csv", ["path", "labels"], [["0.wav", "dog"], ["1.wav", cell]])
    rows = read_rows(tmp_path / "t.csv", [], Namespace(**NO_FLAGS, multi_label=None), None)
    assert rows[1].labels == labels


@given(st.lists(st.text("az09é ,;'()", max_size=8).map("é{}z".format), min_size=1, max_size=20))
def test_any_labels_come_back_as_they_were_written(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    write_csv(path, ["path", "label"], [[f"{n}.wav", label] for n, label in enumerate(labels)])
    rows = read_rows(path, [], Namespace(**NO_FLAGS, multi_label=False), fold=None)
    assert [row.labels for row in rows] == [(label,) for label in labels]


@pytest.mark.slow
def test_the_real_tables(real_data):
    def sizes(folder, *flags):
        flags = ["--modality=audio", "--data_dir", real_data / folder, *flags]
        train, val, *_, about = read_labelled(parse_new_run("--mode=finetune", *flags))
        return len(train.paths), len(val.paths), len(about["classes"])

    digits = ["spoken_digits", "--label_train", real_data / "spoken_digits/pairs.csv"]
    assert sizes(*digits, "--label_column", "digit") == (500, 100, 10)
    with pytest.raises(UserError, match="--label_column: path, digit, speaker"):
        sizes(*digits)
    lists = [f"--label_{split}={real_data}/grid_av/{split}.csv" for split in ("train", "val")]
    assert sizes("grid_av", *lists, "--label_column", "colour") == (300, 60, 4)


def pretraining_sets(root, folders):
    """Of three videos in each folder."""
    rng = np.random.default_rng(0)
    for folder in folders.split():
        for number in range(3):
            frames = rng.integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
            write_video(root / folder / f"{number}.MP4", frames, 4, np.zeros(4000))
    args = parse_new_run("--data_dir", root, "--val_share", 0.25, "--workers", 0)
    return read_unlabelled(args)


@pytest.mark.parametrize(
    ("folders", "sizes", "classes"),
    [
        (".", (1, 2, 0), ""),
        ("cat dog/2024 emu", (7, 2, 0), "cat dog emu"),
        (". cat dog", (7, 2, 0), ""),
        ("train/cat train/dog val/dog test/cat", (6, 3, 3), "cat dog"),
        ("train/cat train/dog val/0 val/1", (6, 6, 0), ""),
    ],
)
def test_folder_layouts(folders, sizes, classes, tmp_path):
    sets = pretraining_sets(tmp_path, folders)[:3]
    assert tuple(map(len, sets)) == sizes
    assert len({path for videos in sets for path in videos.paths}) == sum(sizes)
    for videos in sets:
        for path, label in zip(videos.paths, videos.labels, strict=True):
            assert classes.split()[label] in path.parts if classes else label == -1


def test_a_class_without_a_training_video_is_named(tmp_path, capsys):
    sets = pretraining_sets(tmp_path, "train/cat train/dog val/Dog val/emu")
    describe(Namespace(args=sets.train.args, describe=print), torch.nn.Identity(), sets)
    assert "no training file: emu\n" in capsys.readouterr().err


def test_a_small_val_folder_may_not_lose_a_large_share(tmp_path):
    (tmp_path / "val").mkdir()
    (tmp_path / "val/lost.mp4").write_text("lost")
    with pytest.raises(UserError, match=r"1 of 4 files of the val set .* --max_bad_share"):
        pretraining_sets(tmp_path, "train/a train/b train/c val")


def test_lists_of_one_label_are_read_alike_in_training_and_evaluation(read):
    table = "path,labels,split\nx/1.wav,['a'],train\nx/2.wav,['b'],train\ny/3.wav,['a'],val"
    assert read(FILES, {"t.csv": table}, "--label_train", "t.csv")[1] == {"y/3.wav": "a"}
    flags = ["--mode=finetune", "--modality=audio", "--data_dir=data", "--label_train=t.csv"]
    about = {"classes": ["a", "b"], "multi_label": False}
    args = parse_new_run(*flags)
    args.mode = "eval"
    assert read_validation(args, about).labels.tolist() == [0]


def test_a_folder_without_sound_is_refused(tmp_path):
    write_video(tmp_path / "silent.mp4", np.zeros((2, 16, 16, 3), np.uint8), 4)
    with pytest.raises(UserError, match=r"1 of 1 files .* have no sound: .*silent\.mp4"):
        read_unlabelled(parse_new_run("--data_dir", tmp_path, "--workers", 0))
