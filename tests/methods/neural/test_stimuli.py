"""Which stimulus each row belongs to: ids in lists and tables, and the user's own features."""

import numpy as np
import pytest
import scipy.io

from common.errors import UserError
from common.methods.neural.plain import ImageFolder, read_ids
from tests.methods.neural import files
from tests.methods.neural.helpers import read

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
    assert len(study.keys) == 12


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
    images = ImageFolder(str(tmp_path), [tmp_path / f"{number}.png" for number in (1, 2, 3)])
    path = tmp_path / "ids.csv"
    path.write_text("image_id,run\n1,1\n2,1\n3,2\n")
    assert read_ids(str(path), [3], images) == ["1", "2", "3"]
    path.write_text("id,picture,run\n1,3.png,1\n2,1.png,1\n3,2.png,2\n")
    with pytest.raises(UserError, match="Name the one that you mean"):
        read_ids(str(path), [3], images)


def test_ids_in_a_matlab_cell_array(study):
    names = np.array([f"img{number}" for number in SHOWN], object)
    scipy.io.savemat("lab.mat", {"betas": files.responses(SHOWN).T, "names": names})
    flags = ["--responses", "lab.mat", "--stimulus_ids", "lab.mat:names"]
    assert_paired(read(*study, "--images", "images", *flags))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cue,target\n" + "img1,img2\n" * 14, "columns cue, target. Name .*ids.txt:COLUMN"),
        ("img7\n" + "img1\n" * 14, "there are 15 stimulus ids"),
    ],
)
def test_unclear_ids_are_refused(study, tmp_path, text, message):
    (tmp_path / "ids.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read(*study, "--images", "images", "--stimulus_ids", "ids.txt")


def test_a_name_in_two_folders_is_refused(study, tmp_path):
    files.write_images(tmp_path / "images/third", [3])
    with pytest.raises(UserError, match=r"the id img3 may be .*first.*third"):
        read(*study, "--images", "images", "--stimulus_ids", "ids.txt")


def test_a_published_table_of_labels(real_data):
    ids = read_ids(f"{real_data}/published_formats/nifti/haxby_labels.txt:1", [1452], None)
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
    assert_paired(
        read(
            *study,
            *images,
            "--stimulus_ids",
            "ids.txt",
            "--features",
            "features",
            "--row_order",
            "natural",
        )
    )


def test_without_ids_equal_features_are_one_stimulus(study, capsys):
    np.save("features.npy", colours(SHOWN))
    assert_paired(read(*study, "--features", "features.npy"))
    assert "12 distinct values" in capsys.readouterr().err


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
    with pytest.raises(UserError, match=r"--row_order natural\|sorted\|trials, or save it as CSV"):
        read(*study, *flags)
    assert_paired(read(*study, *flags, "--row_order", "natural"))
    np.save("features.npy", colours(order))
    assert_paired(read(*study, *flags, "--row_order", "trials"))


@pytest.mark.parametrize(
    ("features", "flags", "message"),
    [
        (colours(range(5)), [], "each of the 12 stimuli or of the 14 trials"),
        (colours(range(14)), [], "rows 1 and 3 differ, but both are of img1"),
        (np.full((12, 3), np.nan), [], "NaN or infinity in the rows 0, 1"),
        (colours(range(12)), ["--folds", 7, "--solver", "ridge"], "take 6 at most"),
        (colours(range(12)), ["--folds", 3], "--folds needs --solver ridge"),
        (colours(range(12)), ["--val_responses", "betas.npy"], "needs --val_images or --val_feat"),
    ],
)
def test_features_that_do_not_fit_are_refused(study, features, flags, message):
    np.save("features.npy", features)
    with pytest.raises(UserError, match=message):
        read(*study, "--stimulus_ids", "ids.txt", "--features", "features.npy", *flags)


def test_scored_features_that_are_training_features_leave_training(study):
    np.save("features.npy", colours(SHOWN))
    np.save("val.npy", colours([20, 21, 4]))
    np.save("val_betas.npy", files.responses([20, 21, 4]))
    flags = ["--val_features", "val.npy", "--val_responses", "val_betas.npy"]
    (subject,) = read(*study, "--features", "features.npy", *flags).subjects
    assert (len(subject.train.images), len(subject.val.images)) == (11, 3)
