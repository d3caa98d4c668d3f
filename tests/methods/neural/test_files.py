"""Matrices and columns as other tools write them, files that are refused, and the bank's crop."""

import zipfile

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

import train_neural as script
from common.errors import UserError
from common.methods.neural.matrices import read_matrix, read_text_column
from common.methods.neural.plain import _read_regions
from common.methods.neural.published import read_clip
from common.methods.neural.stimuli import Stimuli


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "table.txt").write_text(text)
        return tmp_path / "table.txt"

    return write


@pytest.mark.parametrize("seed", range(24))
def test_what_savetxt_writes_is_read_back(tmp_path, capsys, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=rng.integers(1, 6, 2)).astype(np.float32)
    options = {
        "fmt": str(rng.choice(["%.18e", "%16.9e", "%.12f"])),
        "delimiter": str(rng.choice([" ", "  ", ",", "\t"])),
        "header": str(rng.choice(["", "betas of subject 1", "v1 v2 v3\nz-scored"])),
        "footer": str(rng.choice(["", "the end"])),
    }
    np.savetxt(tmp_path / "r.txt", matrix, **options)
    np.testing.assert_allclose(read_matrix(tmp_path / "r.txt")[0], matrix, rtol=1e-6)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "names", "warns"),
    [
        ('"V1" "V2"\n"1" 0.5 NA\n"2" 1.5 2\n"3" 3 4.5\n', None, False),
        ("# image_id v1 v2\n7 0.5 nan\n3 1.5 2\n9 3 4.5\n", ["7", "3", "9"], False),
        ("image v1 v2\na 0.5 nan\nb 1.5 2\nc 3 4.5\nMade in March\n", ["a", "b", "c"], True),
        ("image,v1,v2\na,0.5,\nb,1.5,2\nc,3,4.5\n\nSource: lab\nPage 1,,", ["a", "b", "c"], True),
        ("0.5,\n1.5,2\n3,4.5\nEnd of report\n", None, True),
    ],
)
def test_spaces_and_footers(write, capsys, text, names, warns):
    matrix, found = read_matrix(write(text))
    np.testing.assert_array_equal(matrix, [[0.5, np.nan], [1.5, 2], [3, 4.5]])
    assert found == names and ("is left out" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5 1.5\n1.5 2.5 3.5\n4.5 5.5 6.5\n", "line 1: 2 values between spaces"),
        ("image_id,v1\n,0.5\n,1.5\n", r"column 1 \(image_id\) is empty"),
        ("image_id,v1,v2\na,0.5,1\n,1.5,2\n", r"column 1 \(image_id\) has no name in line 3"),
        ("# nothing\n", "holds no numbers"),
    ],
)
def test_gaps_are_refused(write, text, message):
    with pytest.raises(UserError, match=message):
        read_matrix(write(text))


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ('0\nV1\nV1\n""\nV4\n', False),
        ('sep=,\n0,\nV1,\nV1,\n"",\nV4,\n', False),
        ("roi\nV1\nV1\n\nV4\n", False),
        ("# from the atlas\nV1\nV1\n\nV4\n", False),
        (",0\n0,V1\n1,V1\n2,\n3,V4\n", False),
        ('"","x"\n"1","V1"\n"2","V1"\n"3",""\n"4","V4"\n', False),
        ('area\nV1\nV1\n""\nV4\n', True),
    ],
)
def test_a_blank_label_keeps_its_place(write, capsys, text, warns):
    assert read_text_column(write(text), 4) == ["V1", "V1", "", "V4"]
    assert bool(capsys.readouterr().err) == warns


def test_a_heading_and_an_empty_line_never_cancel_in_silence(write, capsys):
    assert read_text_column(write("area\nV1\n\nV4\n"), 3) == ["area", "V1", "V4"]
    assert "If they are a heading and a blank value" in capsys.readouterr().err


def test_one_row_with_spaces(tmp_path, write):
    np.savetxt(tmp_path / "r.txt", [[1, 1, 2, 2]])
    assert read_text_column(tmp_path / "r.txt", 4) == ["1", "1", "2", "2"]
    assert read_text_column(write('roi\nV1 "upper left"\n'), 2) == ["V1", "upper left"]
    assert read_text_column(write("upper left\n"), 1) == ["upper left"]
    with pytest.raises(UserError, match="one column or one row"):
        read_text_column(write("0 1\n1 1\n"), 2)


def test_missing_values_are_no_regions(write):
    path = write("V1\nNA\nn/a\n<NA>\nNULL\nV1\n")
    assert _read_regions(path, 6) == {"V1": [0, 5]}


def test_labels_from_savetxt(tmp_path):
    np.savetxt(tmp_path / "r.txt", [0, 12, -1, 0.5])
    assert read_text_column(tmp_path / "r.txt", 4)[:3] == ["0", "12", "-1"]


def test_torchscript_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "ViT-B-32.pt", "w") as archive:
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl"):
            archive.writestr(f"ViT-B-32/{name}", "")
    with pytest.raises(UserError, match=r"is a TorchScript archive.*state_dict"):
        read_clip(tmp_path / "ViT-B-32.pt", None)


@pytest.mark.parametrize("seed", range(12))
def test_the_bank_is_cropped_as_by_torchvision(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(256, size=(*rng.integers(20, 150, 2), 3), dtype=np.uint8))
    image.save(tmp_path / "a.bmp")
    args = script.Namespace(image_size=48)
    ours = script.Images(Stimuli([tmp_path / "a.bmp"]), args, crop=True).load(0, rng)["image"]
    resized = transforms.Resize(48, transforms.InterpolationMode.BICUBIC)(image)
    assert np.array_equal(ours.permute(1, 2, 0), transforms.CenterCrop(48)(resized))
