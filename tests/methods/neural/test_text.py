"""Matrices and lists as other tools write them."""

import numpy as np
import pytest

from common.errors import UserError
from common.methods.neural import matrices
from tests.methods.neural.files import voxel_values


def read_matrix(path):
    matrix = matrices.read_matrix(str(path))
    return matrix.values, matrix.ids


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
        ("v1,image_id,v2,v3\n1.5,13,2,\n3,7,-4,5\n", ["13", "7"]),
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
    with pytest.raises(UserError, match="decimals or thousands"):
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


def test_a_slip_in_the_first_row_does_not_make_it_a_header(tmp_path):
    (tmp_path / "r.csv").write_text("a.png,1.5,2x\nb.png,3,4\n")
    with pytest.raises(UserError, match="line 1: '2x' is not a number"):
        read_matrix(tmp_path / "r.csv")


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
        ("0.5,1.5\n2.5,\n", [0.5, 2.5]),
        (",0.5\n1.5,2.5\n", [np.nan, 1.5]),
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
    np.testing.assert_array_equal(read_matrix(tmp_path / "r.csv")[0][:, 0], first_voxel)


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
    ("text", "names"),
    [
        ('"V1" "V2"\n"1" 0.5 NA\n"2" 1.5 2\n"3" 3 4.5\n', None),
        ("# image_id v1 v2\n7 0.5 nan\n3 1.5 2\n9 3 4.5\n", ["7", "3", "9"]),
        ("image v1 v2\na 0.5 nan\nb 1.5 2\nc 3 4.5\nMade in March\n", ["a", "b", "c"]),
        ("image,v1,v2\na,0.5,\nb,1.5,2\nc,3,4.5\n\nSource: lab\nPage 1,,", ["a", "b", "c"]),
        ("0.5,\n1.5,2\n3,4.5\nEnd of report\n", None),
    ],
)
def test_spaces_and_footers(write, text, names):
    matrix, found = read_matrix(write(text))
    np.testing.assert_array_equal(matrix, [[0.5, np.nan], [1.5, 2], [3, 4.5]])
    assert found == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5 1.5\n1.5 2.5 3.5\n4.5 5.5 6.5\n", "line 1: 2 values"),
        ("image_id,v1\n,0.5\n,1.5\n", r"\(image_id\) is empty"),
        ("image_id,v1,v2\na,0.5,1\n,1.5,2\n", r"\(image_id\) is empty"),
        ("v1\n0,5\n-1,25\n", "if 0,5 means 0.5"),
        ("a,b;\n1,2;\n3,4;\n", "'2;' is not a number"),
        ("# nothing\n", "holds no numbers"),
    ],
)
def test_gaps_are_refused(write, text, message):
    with pytest.raises(UserError, match=message):
        read_matrix(write(text))


@pytest.mark.parametrize(
    "text",
    [
        '0\nV1\nV1\n""\nV4\n',
        'sep=,\n0,\nV1,\nV1,\n"",\nV4,\n',
        "roi\nV1\nV1\n\nV4\n",
        "# from the atlas\nV1\nV1\n\nV4\n",
        ",0\n0,V1\n1,V1\n2,\n3,V4\n",
        '"","x"\n"1","V1"\n"2","V1"\n"3",""\n"4","V4"\n',
        'area\nV1\nV1\n""\nV4\n',
        "roi,voxel\nV1,0.0\nV1,1.0\n,2.0\nV4,3.0\n",
        "Remarks;ROI name;area\nok;V1;0,5\n;V1;2\nno;;3\n;V4;1\n",
        "roi,voxel\n,3\nV1,1\nV1,2\nV4,4\n",
        "V1\t1\nV1\t2\n\t3\nV4\t4\n",
        "V1,V1,,V4\n",
        '["V1", "V1", null, "V4"]',
        '{"roi": "V1"}\n{"roi": "V1"}\n{}\n{"roi": "V4"}\n',
    ],
)
def test_each_label_keeps_its_place(write, text):
    assert voxel_values(write(text), 4) == ["V1", "V1", "", "V4"]


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("zone\nV1\nV1\nV4\n", "zone", "one too many.*table.txt:zone"),
        ("zone\nV1\n\nV4\n", "zone", "one too many"),
        ("0\nV1\n0\nV4\n", "0", "one too many"),
        ("depth,zone\n7,V1\n2,V1\n3,V4\n", "zone", "table.txt:COLUMN: depth, zone"),
        ("voxel zone\n0 V1\n1 V1\n2 V4\n", "zone", "one too many"),
        ("a,V1\nb,V1\nc,V4\n", "2", "table.txt:COLUMN: 1, 2"),
    ],
)
def test_what_has_two_readings_is_refused_until_its_column_is_named(write, text, column, message):
    with pytest.raises(UserError, match=message):
        voxel_values(write(text), 3)
    assert voxel_values(f"{write(text)}:{column}", 3)[::2] == ["V1", "V4"]


def test_a_stored_run_keeps_the_title_that_it_took(write):
    assert voxel_values(write("zone\nV1\nV1\nV4\n"), 3, is_older=True) == ["V1", "V1", "V4"]


def test_voxel_numbers_that_give_no_order_are_refused(write):
    with pytest.raises(UserError, match="out of order"):
        voxel_values(write("voxel,roi\n9,V1\n2,V1\n5,V4\n"), 3)


def test_a_first_row_that_counts_up_is_never_lost(write):
    with pytest.raises(UserError, match="titles or values"):
        read_matrix(write("0,1,2\n3,4,5\n1,0,2\n"))
    counts = np.arange(36).reshape(3, 12)  # so long a row is the header that pandas writes
    text = "\n".join(",".join(map(str, row)) for row in counts)
    np.testing.assert_array_equal(read_matrix(write(text))[0], counts[1:])


def test_a_stimulus_may_be_called_total(write):
    assert read_matrix(write("id,a,b\nx,0.5,1\ny,2,3.5\ntotal,1,1\n"))[1] == ["x", "y", "total"]


def test_one_row_with_spaces(tmp_path, write):
    np.savetxt(tmp_path / "r.txt", [[1, 1, 2, 2]])
    assert voxel_values(tmp_path / "r.txt", 4) == ["1", "1", "2", "2"]
    assert voxel_values(write('roi\nV1 "upper left"\n'), 2) == ["V1", "upper left"]
    assert voxel_values(write("upper left\n"), 1) == ["upper left"]
    for text in ("0 1\n1 1\n", "0,5\n0,25\n"):
        with pytest.raises(UserError, match=r"table.txt:COLUMN"):
            voxel_values(str(write(text)), 2)


def test_labels_from_savetxt(tmp_path):
    np.savetxt(tmp_path / "r.txt", [0, 12, -1, 0.5])
    assert voxel_values(tmp_path / "r.txt", 4)[:3] == ["0", "12", "-1"]


def test_labels_as_text_and_as_numbers(tmp_path, write):
    assert voxel_values(write("ROI\nV1\n0\nupper left\n"), 3) == ["V1", "0", "upper left"]
    np.save(tmp_path / "b.npy", np.array([[1.0], [0.0], [-1.0]]))
    assert voxel_values(str(tmp_path / "b.npy"), 3) == ["1", "0", "-1"]
