"""Reading studies: the layouts, bad input, and the feature cache."""

import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import train_neural as script
from common.augment import shift
from common.errors import UserError
from common.loader import as_batch
from common.methods.neural.arrays import read_nifti, read_pickle, read_voxel_values
from common.methods.neural.data import read_study
from common.methods.neural.features import _STOCK_FLAGS
from common.methods.neural.matrices import read_matrix, read_text_column
from common.methods.neural.model import Tower
from common.methods.neural.report import compare_with_chance
from tests.methods.neural import files, helpers
from tests.methods.neural.helpers import read


def parse(*flags):
    return helpers.parse("--preset", "tiny", *flags)


def assert_rows_fit_images(study, columns=slice(None), subject=0):
    for split in (study.subjects[subject].train, study.subjects[subject].val):
        colours = np.array([study.stimuli.read(index).getpixel((0, 0)) for index in split.images])
        assert split.responses == pytest.approx((colours @ files.TUNING)[:, columns], abs=1e-5)


@pytest.fixture
def plain(tmp_path):
    return files.write_plain(tmp_path)


def test_rows_that_could_follow_two_orders_are_refused_until_one_is_named(plain, tmp_path):
    with pytest.raises(UserError, match=r"--row_order natural\|sorted, or give --stimulus_ids"):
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
        ("--responses", np.ones((49, 6)), r"\(49, 6\).*\(50, voxels\)\. Give one row"),
        ("--responses", np.ones((6, 50)), r"\(6, 50\).*\(50, voxels\).*transposed"),
        ("--responses", np.ones((50, 6)), "6 constant ones, and no others"),
        ("--responses", np.ones((50, 2, 3)), "expected a matrix"),
        ("--responses", np.array([{}] * 50), "not a NumPy array of numbers"),
        ("--val_responses", np.eye(11), "need the same voxels"),
        ("--regions", np.ones(5), "5 labels, for 6 voxels"),
        ("--noise_ceiling", np.full(6, 40.0), "Divide percentages"),
        ("--noise_ceiling", np.ones(7), "7 noise ceilings"),
        ("--stimulus_ids", np.arange(50), "50 ids name no image"),
        ("--algonauts", np.ones(1), "different layouts"),
    ],
)
def test_bad_input(plain, tmp_path, flag, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(UserError, match=message):
        read(*plain[0], *plain[1], flag, tmp_path / "bad.npy")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1.5,2,\n3,-4,5\n", None),
        ("v1;v2;v3\r\n1.5;2;NaN\r\n3;-4;5\r\n", None),
        (",0,1,2\n0,1.5,2,\n1,3,-4,5\n", None),
        ("0,1,2\n1.5,2,\n3,-4,5\n", None),
        (",a,b,c\n13,1.5,2,\n7,3,-4,5\n", ["13", "7"]),
        ("a.png,1.5,2,NA\nb.png,3,-4,5\n", ["a.png", "b.png"]),
        ("image_id,1,2,3\n007,1.5,2,nan\n8,3,-4,5\n", ["007", "8"]),
        ("v1,v2,v3,,\n1.5,2,,,\n3,-4,5,,\n", None),
        (",image,1,2,3\n,a,1.5,2,\n,b,3,-4,5\n", ["a", "b"]),
        (",nsdId,a,b,c\n0,13,1.5,2,\n1,7,3,-4,5\n", ["13", "7"]),
        ("image,a,b,c\nx,1.5,2,\ny,3,-4,5\nTotal,4.5,-2,5\n", ["x", "y"]),
        (",a,b,c\n0,1.5,2,\n1,3,-4,5\nTOTAL,4.5,-2,5\n", None),
        ("1,5;2,0;\n3;-4,0;5,0\n", None),
        ("v1\tv2\tv3\n1,500\t2\t\n3\t-0,4E+01\t5\n", None),
        ("a.png;1,5;2;\nb.png;3,0;-4;5\n", ["a.png", "b.png"]),
        ('"1,5",2,\n3,-4,5\n', None),
        ("a;1.png,1.5,2,\nb;2.png,3,-4,5\n", ["a;1.png", "b;2.png"]),
        ('image,a,b,c\n"1,2",1.5,2,\n"1,3",3,-4,5\n', ["1,2", "1,3"]),
    ],
)
def test_csv_responses(tmp_path, text, names):
    (tmp_path / "r.csv").write_text(text)
    matrix, found = read_matrix(tmp_path / "r.csv")
    np.testing.assert_array_equal(matrix, [[1.5, 2, np.nan], [3, -4, 5]])
    assert found == names


@pytest.mark.parametrize("blank", range(4))
@pytest.mark.parametrize("start", ["", "img{}.png,", "{},"])
def test_csv_voxels_keep_their_numbers(tmp_path, blank, start):
    """Neither a blank column nor one of row numbers moves them."""
    expected = np.arange(12).reshape(3, 4) + 0.5
    expected[:, blank] = np.nan
    lines = [start.format(i) + ",".join(map(str, row)) for i, row in enumerate(expected)]
    (tmp_path / "r.csv").write_text("\n".join(lines).replace("nan", ""))
    np.testing.assert_array_equal(read_matrix(tmp_path / "r.csv")[0], expected)


@pytest.mark.parametrize("text", ["1,500;2\n3;-14,250\n", "1,5;2\n3;4.5\n", '"1,500",2\n3,4\n'])
def test_a_comma_that_may_mark_thousands_is_refused(tmp_path, text):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(UserError, match=r"r.csv, line 1: the comma in '1,5.*decimals or thousands"):
        read_matrix(tmp_path / "r.csv")


@pytest.mark.parametrize("seed", range(20))
def test_decimal_commas_give_the_matrix_that_points_do(tmp_path, seed):
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=rng.integers(2, 6, 2)).round(2).astype(np.float32)
    expected[1:, 1:][rng.random(expected[1:, 1:].shape) < 0.2] = np.nan
    separator = rng.choice([";", "\t"])
    text = "\r\n".join(separator.join(f"{value:.2f}" for value in row) for row in expected)
    (tmp_path / "r.csv").write_text(text.replace(".", ",").replace("nan", ""))
    np.testing.assert_array_equal(read_matrix(tmp_path / "r.csv")[0], expected)


def test_commas_that_may_be_separators_are_never_taken_in_silence(tmp_path, capsys):
    (path := tmp_path / "r.csv").write_text("v1\n0,5\n-1,25\n")
    assert read_matrix(path)[0].tolist() == [[0, 5], [-1, 25]]
    assert "If 0,5 means 0.5" in capsys.readouterr().err
    with pytest.raises(UserError, match="If 0,5 means"):
        read_text_column(path)
    path.write_text("a,b;\n1,2;\n3,4;\n")
    with pytest.raises(UserError, match="'2;' is not a number"):
        read_matrix(path)


def test_a_first_row_with_one_number_is_no_title(tmp_path):
    (tmp_path / "r.csv").write_text(",0.5\n1.5,2.5\n")
    np.testing.assert_array_equal(read_matrix(tmp_path / "r.csv")[0], [[np.nan, 0.5], [1.5, 2.5]])


def test_a_slip_in_the_first_row_does_not_make_it_a_header(tmp_path):
    (tmp_path / "r.csv").write_text("a.png,1.5,2x\nb.png,3,4\n")
    with pytest.raises(UserError, match="line 1: '2x' is not a number"):
        read_matrix(tmp_path / "r.csv")


def test_val_share_beside_a_scored_set_is_reported(plain, capsys):
    read(*plain[0], *plain[1], "--val_share", 0.3)
    assert "--val_share has no effect" in capsys.readouterr().err


def test_labels_as_text_and_as_numbers(tmp_path):
    (tmp_path / "a.txt").write_text("ROI\nV1\n0\nupper left\n")
    np.save(tmp_path / "b.npy", np.array([[1.0], [0.0], [-1.0]]))
    assert read_text_column(tmp_path / "a.txt") == ["V1", "0", "upper left"]
    assert read_voxel_values(tmp_path / "b.npy", 3, None) == ["1", "0", "-1"]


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


@pytest.mark.parametrize("order", "<>")
def test_nifti(tmp_path, order):
    volume = np.arange(24).reshape(2, 3, 4) - 1
    files.write_nifti(tmp_path / "v.nii.gz", volume, order)
    np.testing.assert_array_equal(read_nifti(tmp_path / "v.nii.gz"), volume)


@given(
    arrays.arrays(st.sampled_from(["?", "<i8", ">f4"]), arrays.array_shapes()), st.integers(2, 5)
)
def test_pickled_arrays(tmp_path_factory, array, protocol):
    path = tmp_path_factory.getbasetemp() / "arrays.pkl"
    path.write_bytes(pickle.dumps({np.int64(3): [array, array.T], "name": "V1"}, protocol))
    loaded = read_pickle(path)
    np.testing.assert_array_equal(loaded[3][0], array)
    np.testing.assert_array_equal(loaded[3][1], array.T)
    assert loaded["name"] == "V1"


def test_a_pickle_cannot_call_anything(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.save(tmp_path / "mapping.npy", {1: Call()})
    with pytest.raises(UserError, match="not a pickle of arrays and plain values"):
        read_pickle(tmp_path / "mapping.npy")
    assert not (tmp_path / "made").exists()


def test_augmentation_has_the_published_ranges(plain):
    args = parse(*plain[0], "--shift", 4)
    samples = script.Samples(read(*plain[0]), args)
    drawn = [samples.load(0, np.random.default_rng(seed)) for seed in range(100)]
    gains = [sample["gain"] for sample in drawn]
    assert 0.95 <= min(gains) < 0.96 and 1.04 < max(gains) <= 1.05
    assert set(np.ravel([sample["offset"] for sample in drawn])) == set(range(-4, 5))

    batch, tower = as_batch(drawn), Tower(args)
    assert batch["image"].dtype == torch.uint8 and batch["noise"].dtype == torch.int8
    unrounded = samples.images.load(samples.shown[0], None)["image"]
    plain = tower.normalise(unrounded * batch["gain"].view(-1, 1, 1, 1))
    noise = script.augmented(batch, tower, args) - shift(plain, batch["offset"])
    assert noise.std() == pytest.approx(0.05, rel=0.01) and noise.mean().abs() < 1e-3


def test_the_cache_goes_by_content_and_survives_damage(plain, tmp_path, capsys):
    args = parse(*plain[0], "--cache_dir", tmp_path / "cache")
    tower = Tower(args)

    def extract():
        features = script.extract(tower, read_study(args), args)
        return features, "".join(capsys.readouterr())

    first, said = extract()
    assert "0 of 50 rows" in said
    (tmp_path / "images/img0.png").rename(tmp_path / "images/img00.png")
    renamed, said = extract()
    assert "50 of 50 rows" in said and torch.equal(renamed, first)
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(b"flip" + path.read_bytes()[4:-99])
    repaired, said = extract()
    assert "31 of 50 rows" in said  # without the first row, and the batch that was cut
    torch.testing.assert_close(repaired, first)
    shutil.copy(tmp_path / "val_images/img100.png", tmp_path / "images/img1.png")
    edited, _ = extract()
    assert (edited != first).any(1).nonzero().tolist() == [[1]]


def test_numeric_ids_never_become_a_voxel(tmp_path):
    table, path = np.array([[25, 0.5, 1.5], [11, 2.5, 3.5], [7, 4.5, 5.5]]), tmp_path / "r.csv"
    np.savetxt(path, table, ["%d", "%f", "%f"], ",", header="image,v1,v2")
    matrix, names = read_matrix(path)
    assert names == ["25", "11", "7"] and matrix.tolist() == table[:, 1:].tolist()
    np.savetxt(path, table, ["%d", "%f", "%f"], ",", header="picture,v1,v2", comments="")
    with pytest.raises(UserError, match="title it image_id"):
        read_matrix(path)


@pytest.mark.parametrize(
    ("text", "first_voxel"),
    [
        ("0.5,,\n1.5,2.5,3.5\n", [0.5, 1.5]),
        ("\N{MINUS SIGN}0,5;;\n1,5;2,5;3,5\n", [-0.5, 1.5]),
        ("3,,\n1.5,2.5,3.5\n", [3, 1.5]),
        ("0,5;,5\n1,5;2,5\n", [0.5, 1.5]),
        ("0,5;1,5\n7;3\n4;5\n", [0.5, 7, 4]),
        ("0.5,\t1.5\n2.5,\t3.5\n", [0.5, 2.5]),
        ("#0.1,0.2\n0.5,1.5\n2.5,3.5\n", [0.5, 2.5]),
        ("# subject, 1\n0.5,1.5\n2.5,3.5\n", [0.5, 2.5]),
        ("3,0,NA\n7,NA,2\n5,2,3\n", [3, 7, 5]),
    ],
)
def test_no_row_or_voxel_is_lost_or_gained(tmp_path, text, first_voxel):
    (tmp_path / "r.csv").write_text(text)
    assert read_matrix(tmp_path / "r.csv")[0][:, 0].tolist() == first_voxel


def test_no_flag_of_the_stock_script_counts_as_added():
    assert {*vars(parse()), "global_batch"} == set(_STOCK_FLAGS)


@pytest.mark.parametrize("r2, is_enough", [(0.04, True), (-0.04, False)])
def test_a_small_r_counts_as_learned_if_most_voxels_beat_their_mean(r2, is_enough):
    passed = []
    run = SimpleNamespace(
        draw_baseline=lambda *_: None,
        compare=lambda name, value, baseline, _: passed.append(value > baseline),
    )
    scores = {"r": np.linspace(0.1, 0.3, 2000), "r2": np.full(2000, r2)}
    compare_with_chance(run, {"subj01": scores}, images=50)
    assert all(passed) == is_enough
