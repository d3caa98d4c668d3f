"""Reading studies: which stimulus each row belongs to, the published layouts, and bad input."""

import numpy as np
import pytest
import scipy.io

from common import checkpoint
from common.errors import UserError
from common.methods.neural.data import Study
from common.methods.neural.layouts import Folder, read_ids, read_runs
from tests.methods.neural import files
from tests.methods.neural.helpers import parse, read

SHOWN = [3, 1, 4, 1, 5, 9, 2, 6, 8, 7, 0, 11, 10, 3]


def colours(stimuli):
    return np.array([files.colour(stimulus) for stimulus in stimuli], np.float32)


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write_images(tmp_path / "images/first", range(6))
    files.write_images(tmp_path / "images/second", range(6, 12))
    np.save("betas.npy", files.responses(SHOWN))
    (tmp_path / "ids.txt").write_text("".join(f"img{number}\n" for number in SHOWN))
    return ["--responses", "betas.npy", "--val_share", 0.25]


def assert_paired(study):
    for split in (study.subjects[0].train, study.subjects[0].val):
        if study.has_images:
            shown = np.array([study.stimuli.read(index).getpixel((0, 0)) for index in split.images])
            assert split.responses == pytest.approx(shown @ files.TUNING, abs=1e-5)
        if study.features is not None:
            given = study.features[split.images].numpy()
            assert split.responses == pytest.approx(given @ files.TUNING, abs=1e-5)
    assert len(study.stimuli) == 12


@pytest.mark.parametrize(
    ("header", "row", "column"),
    [
        ("73KID", "img{0}", ""),
        ("picture_shown", "IMG{0}.png", ""),
        ("RUN\tTRIAL\t73KID", "1\t{1}\timg{0}", ""),
        ("onset,duration,stim_file", "{1}.5,2,img{0}.png", ""),
        ("trial;seen;answer", "{1};img{0};yes", ""),
        ("id,image,rt", "{1},img{0},0.5", ""),
        ("cue,target", "img1,img{0}", ":target"),
        ("cue target", "img1 img{0}", ":target"),
    ],
)
def test_ids_in_a_table_name_files_in_sub_folders(study, tmp_path, header, row, column):
    lines = [row.format(number, trial) for trial, number in enumerate(SHOWN)]
    (tmp_path / "ids.csv").write_text("\n".join([header, *lines]))
    assert_paired(read(*study, "--images", "images", "--stimulus_ids", f"ids.csv{column}"))


def test_numbered_images_are_not_confused_with_numbered_rows(tmp_path):
    files.write_images(tmp_path / "a", [1, 2, 3], lambda row, _: f"{row}.png")
    images = Folder(str(tmp_path / "a"))
    path = tmp_path / "ids.csv"
    path.write_text("image_id,run\n1,1\n2,1\n3,2\n")
    assert read_ids(str(path), [3], images, is_older=False)[0] == ["1", "2", "3"]
    path.write_text("id,picture,run\n1,3.png,1\n2,1.png,1\n3,2.png,2\n")
    with pytest.raises(UserError, match=r"ids.csv:COLUMN"):
        read_ids(str(path), [3], images, is_older=False)


def test_ids_in_a_matlab_cell_array(study):
    names = np.array([f"img{number}" for number in SHOWN], object)
    scipy.io.savemat("lab.mat", {"betas": files.responses(SHOWN).T, "names": names})
    flags = ["--responses", "lab.mat", "--stimulus_ids", "lab.mat:names"]
    assert_paired(read(*study, "--images", "images", *flags))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cue,target\n" + "img1,img2\n" * 14, "ids.txt:COLUMN: cue, target"),
        ("img7\n" + "img1\n" * 14, "15 lines, one too many"),
        ("img1\n" * 15, "15 stimulus ids"),
        ("trial,image_id\n" + "1,\n" * 14, "line 2: the column of ids is blank"),
    ],
)
def test_unclear_ids_are_refused(study, tmp_path, text, message):
    (tmp_path / "ids.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read(*study, "--images", "images", "--stimulus_ids", "ids.txt")


def test_a_name_in_two_folders_is_refused(study, tmp_path):
    files.write_images(tmp_path / "images/third", [3])
    with pytest.raises(UserError, match=r"img3 .*first.*third"):
        read(*study, "--images", "images", "--stimulus_ids", "ids.txt")


def test_a_published_table_of_labels(real_data):
    ids, _ = read_ids(
        f"{real_data}/published_formats/nifti/haxby_labels.txt:1", [1452], Folder(), is_older=False
    )
    assert len(ids) == 1452 and ids.count("face") == 108


@pytest.mark.parametrize("images", [[], ["--images", "images"]])
@pytest.mark.parametrize("rows", ["stimuli", "trials", "named"])
def test_features_find_their_stimuli(study, tmp_path, images, rows):
    with (tmp_path / "features").open("wb") as file:
        if rows == "named":
            lines = [f"img{n},{','.join(map(str, files.colour(n)))}" for n in range(11, -1, -1)]
            file.write("\n".join(["image_id,r,g,b", *lines]).encode())
        else:
            np.save(file, colours(range(12) if rows == "stimuli" else SHOWN))
    flags = ["--stimulus_ids", "ids.txt", "--features", "features", "--row_order", "natural"]
    assert_paired(read(*study, *images, *flags))


def test_without_ids_equal_features_are_one_stimulus(study):
    np.save("features.npy", colours(SHOWN))
    assert_paired(read(*study, "--features", "features.npy"))


def test_other_features_hold_out_the_same_stimuli(study):
    held_out = []
    for features in (colours(SHOWN), colours(SHOWN)[:, :2] ** 2):
        np.save("features.npy", features)
        held_out.append(read(*study, "--features", "features.npy").subjects[0].val.responses)
    np.testing.assert_array_equal(*held_out)


def test_two_possible_orders_of_features_are_never_settled_in_silence(study, tmp_path):
    order = list(dict.fromkeys(SHOWN))
    np.save("betas.npy", files.responses(order))
    (tmp_path / "ids.txt").write_text("".join(f"img{number}\n" for number in order))
    np.save("features.npy", colours(range(12)))
    flags = ["--images", "images", "--stimulus_ids", "ids.txt", "--features", "features.npy"]
    with pytest.raises(UserError, match=r"--row_order natural\|trials\|sorted"):
        read(*study, *flags)
    assert_paired(read(*study, *flags, "--row_order", "natural"))
    np.save("features.npy", colours(order))
    assert_paired(read(*study, *flags, "--row_order", "trials"))


@pytest.mark.parametrize(
    ("features", "flags", "message"),
    [
        (colours(range(5)), [], "12 stimuli, or of 14 trials"),
        (colours(range(14)), [], "rows differ, but both are of img1"),
        (np.full((12, 3), np.nan), [], "NaN or infinity"),
        (colours(range(12)), ["--folds", 7, "--solver", "ridge"], "take 6 at most"),
        (colours(range(12)), ["--folds", 3, "--solver", "adamw"], "--folds needs --solver ridge"),
        (colours(range(12)), ["--val_responses", "betas.npy"], "--val_features"),
    ],
)
def test_features_that_do_not_fit_are_refused(study, features, flags, message):
    np.save("features.npy", features)
    with pytest.raises(UserError, match=message):
        read(*study, "--stimulus_ids", "ids.txt", "--features", "features.npy", *flags)


@pytest.mark.parametrize("ids", [[], ["--stimulus_ids=ids.txt"], ["--val_stimulus_ids=val.txt"]])
def test_scored_features_that_are_training_features_leave_training(study, tmp_path, ids):
    np.save("features.npy", colours(SHOWN))
    np.save("val.npy", colours([20, 21, 4]))
    np.save("val_betas.npy", files.responses([20, 21, 4]))
    (tmp_path / "val.txt").write_text("a\nb\nc\n")
    flags = ["--val_features", "val.npy", "--val_responses", "val_betas.npy", *ids]
    (subject,) = read(*study, "--features", "features.npy", *flags).subjects
    assert (len(subject.train.images), len(subject.val.images)) == (11, 3)


def assert_rows_fit_images(study, columns=slice(None), subject=0):
    for split in (study.subjects[subject].train, study.subjects[subject].val):
        colours = np.array([study.stimuli.read(index).getpixel((0, 0)) for index in split.images])
        assert split.responses == pytest.approx((colours @ files.TUNING)[:, columns], abs=1e-5)


@pytest.fixture
def plain(tmp_path):
    return files.write_plain(tmp_path)


def test_rows_that_could_follow_two_orders_are_refused_until_one_is_named(plain, tmp_path):
    with pytest.raises(UserError, match=r"--row_order natural\|sorted"):
        read(*plain[0][:4])
    assert_rows_fit_images(read(*plain[0], *plain[1]))
    np.save(tmp_path / "responses.npy", files.responses(sorted(range(50), key=str)))
    assert_rows_fit_images(read(*plain[0], "--row_order", "sorted"))


def test_repeats_are_averaged_and_never_split(plain, tmp_path):
    shown = np.random.default_rng(0).permutation([*range(50), *range(20), *range(10)])
    np.save(tmp_path / "responses.npy", files.responses(shown))
    (tmp_path / "ids.txt").write_text("stimulus_id\n" + "".join(f"img{i}\n" for i in shown))
    study = read(*plain[0], "--stimulus_ids", tmp_path / "ids.txt", "--val_share", 0.2)
    train, val = study.subjects[0].train, study.subjects[0].val
    assert_rows_fit_images(study)
    assert len(val.images) == 10 and sorted([*train.images, *val.images]) == list(range(50))
    assert np.bincount([*train.repeats, *val.repeats]).tolist() == [0, 30, 10, 10]


@pytest.mark.parametrize(
    ("flag", "array", "message"),
    [
        ("--responses", np.ones((49, 6)), r"\(49, 6\).* 50 stimuli"),
        ("--responses", np.ones((6, 50)), "transposed"),
        ("--responses", np.ones((50, 6)), "and no others"),
        ("--responses", np.ones((50, 2, 3)), "expected a matrix"),
        ("--responses", np.array([{}] * 50), "holds no array"),
        ("--val_responses", np.eye(11), "need the same voxels"),
        ("--regions", np.ones(5), "5 values, for 6 voxels"),
        ("--noise_ceiling", np.full(6, 40.0), "Divide percentages"),
        ("--noise_ceiling", np.ones(7), "7 values, for 6"),
        ("--stimulus_ids", np.arange(50), "50 ids name no image"),
        ("--algonauts", np.ones(1), "different layouts"),
    ],
)
def test_bad_input(plain, tmp_path, flag, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(UserError, match=message):
        read(*plain[0], *plain[1], flag, tmp_path / "bad.npy")


def test_algonauts(tmp_path):
    files.write_algonauts(tmp_path)
    study = read("--algonauts", tmp_path, "--val_share", 0.3)
    first, second = study.subjects
    assert_rows_fit_images(study)
    assert_rows_fit_images(study, slice(5), subject=1)
    assert len(study.stimuli) == 60 + 7  # the 20 images that both saw count once
    assert (first.hemispheres, second.hemispheres) == ([2, 4], [2, 3])
    assert first.regions == {"OFA": [0, 2], "FFA": [3]}
    assert first.ceiling.tolist() == [0.9] * 6 and second.ceiling is None
    next(tmp_path.glob("subj01/*/*/train-0003*")).unlink()
    with pytest.raises(UserError, match="expected the image of row 3"):
        read("--algonauts", tmp_path / "subj01")


def test_published_hdf5(tmp_path, capsys):
    flags = files.write_hdf5(tmp_path)
    study = read(*flags, "--subject_id", "1,3")
    for number, subject in enumerate(study.subjects):
        assert_rows_fit_images(study, [0, 3, 4, 5], number)
        assert (len(subject.train.images), len(subject.val.images)) == (30, 12)
    (tmp_path / "cortex_subj_8.npy").unlink()
    assert len(read(*flags).subjects[0].val.images) == 4
    assert "all eight subjects" in capsys.readouterr().err


def test_missing_values_are_no_regions(plain, tmp_path):
    (tmp_path / "regions.txt").write_text("V1\nNA\nn/a\n<NA>\n0\nV1\n")
    study = read(*plain[0], "--regions", tmp_path / "regions.txt")
    assert study.subjects[0].regions == {"V1": [0, 5]}


@pytest.mark.parametrize(
    "text",
    ["[1, 2, 2, 1, 2, 2]", *(f"{x},roi\n0,1\n3,1\n1,2\n2,2\n4,2\n5,2\n" for x in ("", "id"))],
)
def test_regions_as_a_printed_list_or_sorted_with_their_index(plain, tmp_path, text):
    (tmp_path / "regions.txt").write_text(text)
    study = read(*plain[0], "--regions", tmp_path / "regions.txt")
    assert study.subjects[0].regions == {"1": [0, 3], "2": [1, 2, 4, 5]}


def test_regions_that_look_the_same_are_one(plain, tmp_path):
    (tmp_path / "regions.txt").write_text(3 * "left V1\nleft\N{NO-BREAK SPACE}V1\u200b\n")
    study = read(*plain[0], "--regions", tmp_path / "regions.txt")
    assert study.subjects[0].regions == {"left V1": list(range(6))}


def test_ids_and_runs_that_look_the_same_are_one(study, tmp_path):
    marks = 7 * [""] + 7 * ["\N{ZERO WIDTH SPACE}"]
    lines = [f"s{number}{mark},a{mark}" for number, mark in zip(SHOWN, marks, strict=True)]
    (tmp_path / "ids.csv").write_text("\n".join(["image_id,run", *lines]))
    np.save("features.npy", colours(SHOWN))
    assert_paired(read(*study, "--features", "features.npy", "--stimulus_ids", "ids.csv"))


@pytest.mark.parametrize("title", ["group", "group_id"])
def test_a_column_of_groups_is_read(study, tmp_path, title):
    groups = [f"g{number // 2}" for number in SHOWN]
    lines = [f"img{number},{group}" for number, group in zip(SHOWN, groups, strict=True)]
    (tmp_path / "ids.csv").write_text("\n".join([f"image,{title}", *lines]))
    args = parse(*study, "--images", "images", "--stimulus_ids", "ids.csv")
    assert Study(args).recordings[0].train.groups == read_runs("ids.csv", len(SHOWN)) == groups


def test_freesurfers_hemispheres_are_not_mixed(plain):
    with pytest.raises(UserError, match="two hemispheres"):
        read(*plain[0], "--responses", "lh.betas.mgz", "--regions", "rh.aparc.annot")


def test_an_older_run_keeps_its_reading_of_matlabs_files(study, tmp_path):
    square = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float32)
    scipy.io.savemat("lab.mat", {"betas": square, "mask": np.ones((2, 2, 3))})
    args = parse("--images", "images", "--responses", "lab.mat", "--mask", "lab.mat")
    args.row_order, args.resume_from = "natural", tmp_path / "older.pt"
    checkpoint.save(args.resume_from, {"format": 1, "args": {}})
    (recording,) = Study(args).recordings
    assert recording.train.responses.tolist() == square.tolist() and recording.space.order == "C"


def test_a_published_model_is_not_scored_on_a_hold_out_of_ours(tmp_path):
    files.write_algonauts(tmp_path)
    published = {"subj02": {"voxels": 5, "regions": {}}}
    with pytest.raises(UserError, match="does not list its training images"):
        Study(parse("--algonauts", tmp_path)).keep_fitted(published)
    study = Study(parse("--algonauts", tmp_path, "--allow_overlap"))
    study.keep_fitted(published)
    assert [each.name for each in study.recordings] == ["subj02"]
