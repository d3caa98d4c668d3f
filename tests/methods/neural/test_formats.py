"""Volumes, surfaces, and files of several arrays: in, and scores back out."""

import gzip
import os
import pickle
import re
import struct
import time
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from nibabel import cifti2, freesurfer, gifti

from common.errors import UserError
from common.methods.neural import report
from common.methods.neural.matrices import read_pickle
from common.methods.neural.spaces import write_map
from tests.methods.neural.files import read_responses, voxel_values

AFFINE = np.array([[-2, 0, 0, 9], [0, 3, 0, -8], [0, 0, 4, 7], [0, 0, 0, 1.0]])
TRIALS = 6
# Each value spells its own place: 1203 is at x = 1, y = 2, z = 0 in trial 3.
VOLUME = np.fromfunction(lambda x, y, z, t: 1000 * x + 100 * y + 10 * z + t, (2, 3, 4, TRIALS))
MATRIX = np.array([[VOLUME[place][t] for place in np.ndindex(2, 3, 4)] for t in range(TRIALS)])


def nifti(path, values, affine=AFFINE, kind=nibabel.Nifti1Image):
    nibabel.save(kind(np.asarray(values, np.float32), affine), path)
    return str(path)


def hdf5(path, is_matlab=False, **arrays):
    """MATLAB 7.3 reverses the axes, and puts its own header before HDF5's."""
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w", userblock_size=512 * is_matlab) as file:
        for name, values in arrays.items():
            file[name] = values.T if is_matlab else values
    if is_matlab:
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def scaled_nifti(path):
    image = nibabel.Nifti1Image((2 * VOLUME - 20).astype(">i2"), AFFINE)
    image.header.set_slope_inter(0.5, 10)
    nibabel.save(image, path)


def surface(path, values, hemisphere="CortexLeft"):
    arrays = [gifti.GiftiDataArray(np.float32(row)) for row in values]
    meta = gifti.GiftiMetaData(AnatomicalStructurePrimary=hemisphere)
    nibabel.save(gifti.GiftiImage(darrays=arrays, meta=meta), path)
    return str(path)


def brain_models(vertices):
    return cifti2.BrainModelAxis.from_surface(np.array(vertices), 30, "cortex_left")


def dense_series(path):
    mask = np.arange(24).reshape(2, 3, 4) < 4
    places = brain_models(range(5, 25)) + cifti2.BrainModelAxis.from_mask(
        mask, "thalamus_left", AFFINE
    )
    series = cifti2.SeriesAxis(0, 1, TRIALS)
    nibabel.save(nibabel.Cifti2Image(np.float32(MATRIX), (series, places)), path)


def afni(path):
    """Short integers, with a factor for each sub-brick."""
    attributes = {
        "DATASET_RANK": [3, TRIALS],
        "DATASET_DIMENSIONS": [2, 3, 4],
        "BRICK_TYPES": [1] * TRIALS,
        "BRICK_FLOAT_FACS": [0.5] * TRIALS,
        "DELTA": [2.0, 3.0, 4.0],
        "IJK_TO_DICOM_REAL": (AFFINE[:3] * [[-1], [-1], [1]]).ravel().tolist(),
    }
    blocks = ["type = string-attribute\nname = BYTEORDER_STRING\ncount = 10\n'LSB_FIRST~"]
    for name, values in attributes.items():
        kind = "integer" if isinstance(values[0], int) else "float"
        numbers = " ".join(map(str, values))
        blocks.append(f"type = {kind}-attribute\nname = {name}\ncount = {len(values)}\n{numbers}")
    path.with_name("a+orig.HEAD").write_text("\n\n".join(blocks))
    data = (2 * VOLUME).astype("<i2").tobytes("F")
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


OTHERS = {"R2": VOLUME[..., 0], "R2run": VOLUME[..., :2]}
WRITERS = {
    "one.nii": lambda path: nifti(path, VOLUME),
    "two.nii.gz": lambda path: nifti(path, VOLUME, kind=nibabel.Nifti2Image),
    "scaled.nii.gz": scaled_nifti,
    "pair.img": lambda path: nifti(path, VOLUME, kind=nibabel.Nifti1Pair),
    "a+orig.BRIK.gz": afni,
    "volume.mgz": lambda path: nifti(path, VOLUME, kind=nibabel.MGHImage),
    "surface.mgh": lambda path: nifti(path, MATRIX.T[:, None, None], kind=nibabel.MGHImage),
    "left.func.gii": lambda path: surface(path, MATRIX),
    "left.func.gii.gz": lambda path: surface(path, MATRIX),
    "dense.dtseries.nii": dense_series,
    "glmsingle.npy": lambda path: np.save(path, {"betasmd": VOLUME, "pcnum": 3, **OTHERS}),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VOLUME)),
    "flat.npy": lambda path: np.save(path, {"betasmd": MATRIX.T[:, None, None]}),
    "glmsingle.hdf5": lambda path: hdf5(path, betasmd=VOLUME, **OTHERS),
    "nsd.hdf5": lambda path: hdf5(path, betas=VOLUME.astype(np.int16).T),
    "glmsingle73.mat": lambda path: hdf5(path, True, modelmd=VOLUME, **OTHERS),
    "matrix73.mat": lambda path: hdf5(path, True, data=MATRIX, tr=np.ones((1, 1))),
    "glmsingle5.mat": lambda path: scipy.io.savemat(path, {"modelmd": VOLUME, **OTHERS}),
    "struct.mat": lambda path: scipy.io.savemat(path, {"s": {"y": MATRIX, "name": "a"}}),
    "four.mat": lambda path: scipy.io.savemat(path, {"y": MATRIX.T}, format="4"),
    "ascii.mat": lambda path: np.savetxt(path, MATRIX + 0.0),
    "several.npz": lambda path: np.savez(path, y=MATRIX, run=np.arange(TRIALS)),
    "dict.pkl": lambda path: path.write_bytes(pickle.dumps({"y": MATRIX, "ids": ["a", "b"]})),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_c_order_and_takes_its_scores_back(tmp_path, name):
    WRITERS[name](tmp_path / name)
    matrix = read_responses(str(tmp_path / name))
    np.testing.assert_array_equal(matrix.with_rows(TRIALS, "trials"), MATRIX)
    if not matrix.space:
        return
    write_map(tmp_path / "r", MATRIX[0], matrix.space)
    path = tmp_path / f"r{matrix.space.suffix}"
    if path.suffix == ".npy":
        return np.testing.assert_array_equal(np.load(path), VOLUME[..., 0])
    written, source = nibabel.load(path), nibabel.load(tmp_path / name)
    if ".gii" in name:
        assert written.agg_data().tolist() == MATRIX[0].tolist() and written.meta == source.meta
    elif "dtseries" in name:
        assert written.get_fdata().tolist() == [MATRIX[0].tolist()]
        assert written.header.get_axis(1) == source.header.get_axis(1)
    else:
        np.testing.assert_array_equal(written.get_fdata(), source.get_fdata()[..., 0])
        np.testing.assert_allclose(written.affine, AFFINE)


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_keeps_its_voxels_and_their_places(tmp_path, seed):
    mask = np.random.default_rng(seed).random((2, 3, 4)) < 0.6
    mask_file = nifti(tmp_path / "mask.nii.gz", np.where(mask, 2, [0, -1, np.nan][seed % 3]))
    stored = [VOLUME, MATRIX, MATRIX[:, mask.ravel()], MATRIX.T[:, None, None]][seed % 4]
    np.save(tmp_path / "betas.npy", stored)
    matrix = read_responses(str(tmp_path / "betas.npy"), mask_file)
    assert (matrix.space.places() @ [1000, 100, 10]).tolist() == matrix.values[0].tolist()

    write_map(tmp_path / "r", matrix.values[0], matrix.space)
    written = nibabel.load(tmp_path / "r.nii.gz").get_fdata()
    np.testing.assert_array_equal(written, np.where(mask, VOLUME[..., 0], np.nan))
    labels = voxel_values(nifti(tmp_path / "atlas.nii", VOLUME[..., 0]), mask.sum(), matrix.space)
    assert labels == [str(int(value)) for value in matrix.values[0]]


def test_masks_of_other_spaces_are_refused(tmp_path):
    betas = nifti(tmp_path / "betas.nii", VOLUME)
    flipped = AFFINE @ np.diag([-1, 1, 1, 1])
    for values, affine, message in [
        (np.ones((4, 3, 2)), AFFINE, r"mask.nii has shape \(4, 3, 2\)"),
        (np.ones((2, 3, 4)), flipped, "mask.nii has another affine"),
        (np.zeros((2, 3, 4)), AFFINE, "no value above 0"),
        (VOLUME, AFFINE, "holds 6 maps"),
    ]:
        with pytest.raises(UserError, match=message):
            read_responses(betas, nifti(tmp_path / "mask.nii", values, affine))
    right = surface(tmp_path / "right.gii", np.ones((1, 24)), "CortexRight")
    with pytest.raises(UserError, match=r"another hemisphere"):
        read_responses(surface(tmp_path / "left.gii", MATRIX), right)


def test_a_cifti_atlas_is_matched_by_vertex(tmp_path, capsys):
    dense_series(tmp_path / "a.dtseries.nii")
    space = read_responses(str(tmp_path / "a.dtseries.nii")).space
    colour = (0, 0, 0, 1)
    names = cifti2.LabelAxis(["atlas"], [{0: ("Background", colour), 1: ("V1", colour)}])
    labels = np.float32([np.arange(30) < 7])
    atlas = nibabel.Cifti2Image(labels, (names, brain_models(range(30))))
    nibabel.save(atlas, tmp_path / "atlas.dlabel.nii")
    found = voxel_values(str(tmp_path / "atlas.dlabel.nii"), 24, space)
    assert found == 2 * ["V1"] + 18 * ["0"] + 4 * ["nan"]
    assert "leaves out 4 of" in "".join(capsys.readouterr())


def test_several_candidates_are_listed_and_a_name_chooses(tmp_path):
    path = tmp_path / "a:b.mat"
    scipy.io.savemat(path, {"left": MATRIX, "s": {"right": -MATRIX}})
    with pytest.raises(UserError, match=r"left \(6, 24\), s/right \(6, 24\).*a:b.mat:NAME"):
        read_responses(str(path))
    with pytest.raises(UserError, match=r"holds left"):
        read_responses(f"{path}:up")
    assert read_responses(f"{path}:s/right").values.tolist() == (-MATRIX).tolist()


def test_cells_and_sparse_matrices_are_candidates_too(tmp_path):
    runs = np.empty(2, object)
    runs[:] = [MATRIX, -MATRIX]
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"runs": runs, "x": scipy.sparse.eye(3), "design": np.eye(6)})
    with pytest.raises(UserError, match=r"runs/1 \(6, 24\), runs/2 \(6, 24\), x \(3, 3\)"):
        read_responses(str(path))
    assert read_responses(f"{path}:runs/2").values.tolist() == (-MATRIX).tolist()
    assert read_responses(f"{path}:x").values.tolist() == np.eye(3).tolist()
    np.save(tmp_path / "a.npy", {"betasmd": VOLUME, "ragged": [[1], [2, [3]], None]})
    assert read_responses(str(tmp_path / "a.npy")).values.tolist() == MATRIX.tolist()


def test_text_in_matlab_and_hdf5_files(tmp_path):
    h5py = pytest.importorskip("h5py")
    names = ["Vé", "0", "FFA"]
    scipy.io.savemat(tmp_path / "5.mat", {"padded": names})
    hdf5(tmp_path / "73.mat", True, run=np.ones((3, 1)))
    with h5py.File(tmp_path / "73.mat", "r+") as file:

        def add(name, values, kind):
            file[name] = np.array(values).T
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
            return file[name].ref

        add("padded", [[ord(x) for x in name.ljust(3)] for name in names], "char")
        cells = [add(f"#refs#/{name}", [list(map(ord, name))], "char") for name in names]
        add("cells", np.array([cells], h5py.ref_dtype), "cell")
        file["utf8"] = names
    for source in ("5.mat", "73.mat:padded", "73.mat:cells", "73.mat:utf8"):
        assert voxel_values(str(tmp_path / source), 3) == names
    with pytest.raises(UserError, match="Choose one"):
        voxel_values(str(tmp_path / "73.mat"), 3)


def test_a_list_of_objects_may_have_blanks(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"roi": np.array(["V1", "", "V4"], object)})
    assert voxel_values(tmp_path / "a.mat", 3) == ["V1", "", "V4"]
    np.save(tmp_path / "a.npy", ["V1", None, "V4"])
    assert voxel_values(tmp_path / "a.npy", 3) == ["V1", "None", "V4"]


def test_flat_values_beside_a_volume_need_their_order(tmp_path):
    space = read_responses(nifti(tmp_path / "a.nii", VOLUME)).space
    for values, own_space in ((MATRIX[0], space), (VOLUME[..., 0], None)):
        scipy.io.savemat(tmp_path / "roi.mat", {"roi": values})
        with pytest.raises(UserError, match="--voxel_order"):
            voxel_values(tmp_path / "roi.mat", 24, own_space)
        assert voxel_values(tmp_path / "roi.mat", 24, own_space, voxel_order="C")[1] == "10"


@pytest.mark.parametrize("is_whole", [False, True])
def test_matlabs_order_of_voxels(tmp_path, is_whole):
    mask = np.random.default_rng(0).random((2, 3, 4)) < 0.6
    mask_file, path = nifti(tmp_path / "mask.nii", mask), str(tmp_path / "a.mat")
    scipy.io.savemat(path, {"y": VOLUME.T[:, mask.T | is_whole]})
    with pytest.raises(UserError, match="--voxel_order"):
        read_responses(path, mask_file)
    matrix = read_responses(path, mask_file, voxel_order="F")
    first = matrix.values[0]
    assert first.tolist() == VOLUME.T[0, mask.T].tolist()
    np.testing.assert_array_equal(matrix.space.spread(first)[mask], VOLUME[mask, 0])
    labels = voxel_values(nifti(tmp_path / "atlas.nii", VOLUME[..., 0]), len(first), matrix.space)
    assert labels == [str(int(value)) for value in first]


def test_a_square_matlab_matrix_needs_its_way_round(tmp_path):
    path, square = str(tmp_path / "a.mat"), MATRIX[:, :TRIALS]
    scipy.io.savemat(path, {"y": square})
    with pytest.raises(UserError, match="--transposed"):
        read_responses(path)
    assert read_responses(path, transposed=False).values.tolist() == square.tolist()
    assert read_responses(path, transposed=True).values.tolist() == square.T.tolist()


@pytest.mark.parametrize(("dtype", "top"), [("i2", 7), ("i2", 14175), ("u1", 116), ("f4", 7)])
def test_a_rescaled_atlas_keeps_its_labels(tmp_path, dtype, top):
    labels = np.resize([-1, 0, 4, top], (2, 3, 4))
    path = tmp_path / "atlas.nii"
    image = nibabel.Nifti1Image(labels.astype(float), AFFINE, dtype=dtype.replace("f4", "i2"))
    nibabel.save(image, path)
    read = nibabel.load(path).get_fdata().copy()
    assert (read != labels).any()
    if dtype == "f4":
        nifti(path, read)
    matrix = read_responses(nifti(tmp_path / "a.nii", VOLUME), str(path))
    assert (matrix.space.kept == (labels > 0)).all()
    whole = read_responses(str(tmp_path / "a.nii")).space
    assert voxel_values(path, 24, whole) == list(map(str, labels.flat))


def test_small_probabilities_are_above_zero(tmp_path):
    mask = nifti(tmp_path / "mask.nii", np.resize([0, 1e-6, 0.4, 1], (2, 3, 4)))
    assert read_responses(nifti(tmp_path / "a.nii", VOLUME), mask).values.shape[1] == 18


def test_freesurfers_regions(tmp_path):
    betas = nifti(tmp_path / "lh.mgh", MATRIX.T[:, None, None], kind=nibabel.MGHImage)
    space, annot, label = (
        read_responses(betas).space,
        tmp_path / "a.annot",
        tmp_path / "lh.V1.label",
    )
    colours = np.array([[25, 5, 25, 0], [200, 0, 0, 0], [0, 9, 255, 0]])
    freesurfer.write_annot(annot, np.resize([0, 1, 2, -1], 24), colours, ["unknown", "V1", "V2"])
    assert voxel_values(annot, 24, space) == 6 * ["0", "V1", "V2", "0"]
    assert read_responses(betas, str(annot)).values.shape[1] == 12

    label.write_text("#!ascii label\n2\n5 0.1 0.2 0.3 0\n1 0.1 0.2 0.3 0\n")
    np.save(tmp_path / "flat.npy", MATRIX)
    for source in (betas, str(tmp_path / "flat.npy")):
        matrix = read_responses(source, str(label))
        assert matrix.values.tolist() == MATRIX[:, [1, 5]].tolist()
    assert voxel_values(label, 2, matrix.space) == ["V1", "V1"]
    with pytest.raises(UserError, match="surface of 4 vertices"):
        voxel_values(label, 4)


def test_objects_in_an_npz_file_hinder_no_other_array(tmp_path):
    path, names = tmp_path / "d.npz", np.array(["V1", "V2"], object)
    np.savez(path, betas=MATRIX, names=names, notes={"made by": Path()})
    assert read_responses(f"{path}:betas").values.tolist() == MATRIX.tolist()
    assert voxel_values(f"{path}:names", 2) == ["V1", "V2"]


def test_a_workbook_is_called_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(UserError, match="is a workbook"):
        read_responses(str(tmp_path / "a.xlsx"))


def header_alone(path, side):
    """A header that promises float32 (side, side, side, 10)."""
    shape = (side, side, side, 10)
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive, archive.open("y.npy", "w") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            return np.lib.format.write_array_header_1_0(file, header)
    if path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            return file.create_dataset("y", shape, "f4")
    if path.suffix == ".mat":
        scipy.io.savemat(path, {"y": np.float32(VOLUME)})
        sides = (struct.pack("4i", *each) for each in (VOLUME.shape, shape))
        return path.write_bytes(path.read_bytes().replace(*sides))
    header = nibabel.Nifti1Header() if ".nii" in path.name else freesurfer.mghformat.MGHHeader()
    header.set_data_shape(shape)
    data = header.binaryblock + bytes(400)
    path.write_bytes(gzip.compress(data) if path.suffix.endswith("gz") else data)


@pytest.mark.parametrize(
    ("name", "side", "message"),
    [
        *((name, 2000, "limit is 8,000,") for name in ("a.nii", "a.mgh", "a.npz", "a.h5", "a.mat")),
        *((name, 300, "limit is 1,000,") for name in ("a.nii.gz", "a.mgz")),
        *((name, 280, "ends before") for name in ("a.nii", "a.mgh", "a.nii.gz", "a.mgz")),
    ],
)
def test_too_much_is_refused_from_the_header(tmp_path, name, side, message):
    header_alone(tmp_path / name, side)
    start = time.process_time()
    with pytest.raises(UserError, match=message):
        read_responses(str(tmp_path / name))
    assert time.process_time() - start < 1


def test_a_pickle_runs_nothing(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.save(tmp_path / "a.npy", {"betasmd": VOLUME, "note": Maker()})
    with pytest.raises(UserError, match=r"a.npy: it asks for .*mkdir"):
        read_responses(str(tmp_path / "a.npy"))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "ascii.mat"])
def test_a_cut_file_is_refused_by_its_name(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=re.escape(name)):
        read_responses(str(path))


def test_a_changed_bit_in_a_gzipped_volume_is_noticed(tmp_path):
    plain = Path(nifti(tmp_path / "a.nii", np.tile(VOLUME, 100)))
    packed = bytearray(gzip.compress(plain.read_bytes(), 0))
    packed[-20] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(packed)
    with pytest.raises(UserError, match=r"a.nii.gz.*CRC"):
        read_responses(str(tmp_path / "a.nii.gz"))


@pytest.mark.slow
def test_the_glass_brain_shows_the_head_the_same_way_however_it_is_stored(tmp_path):
    r = np.zeros((2, 3, 4, 2))
    r[0, 2, 1] = 1  # by AFFINE, on the right and at the front
    turned = nibabel.Nifti1Image(r, AFFINE).as_reoriented([[2, 1], [0, -1], [1, 1]])
    pictures = []
    for values, affine in ((r, AFFINE), (turned.get_fdata(), turned.affine)):
        matrix = read_responses(nifti(tmp_path / "a.nii", values, affine))
        pictures.append(np.asarray(report._brain(matrix.values[0], matrix.space).image))
    np.testing.assert_array_equal(*pictures)
    rows, columns = np.nonzero((pictures[0] == (253, 231, 36)).all(2)[:, 440:630])
    assert rows.mean() < 80 and columns.mean() > 95  # from above, it is at the top right


# ----------------------------------------------------------------------------------- real files


@pytest.mark.parametrize("version", ["4.2c_SOL2", "6.1_SOL2", "6.5.1_GLNX86", "7.4_GLNX86"])
def test_files_that_matlab_wrote(version):
    folder = Path(scipy.io.matlab.__file__).parent / "tests/data"
    if not folder.is_dir():
        pytest.skip("this SciPy comes without its test data")
    expected = [[1, 2, 3, 4, 5], [2, 0, 0, 0, 0], [3, 0, 0, 0, 0]]
    assert read_responses(str(folder / f"testmatrix_{version}.mat")).values.tolist() == expected
    pytest.importorskip("h5py")
    angles = read_responses(str(folder / "testhdf5_7.4_GLNX86.mat")).values
    np.testing.assert_allclose(angles, [np.pi / 4 * np.arange(9)], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("nifti/functional.nii", (20, 17 * 21 * 3)),
        ("nifti/example_nifti2.nii.gz", (2, 32 * 20 * 12)),
        ("nifti/haxby_bold.nii.gz", (1452, 800)),
        ("surface/row_major.dconn.nii", (10, 10)),
    ],
)
def test_published_images(real_data, tmp_path, name, shape):
    path = real_data / "published_formats" / name
    matrix = read_responses(str(path))
    assert matrix.values.shape == shape
    write_map(tmp_path / "r", matrix.values[1], matrix.space)
    source, written = nibabel.load(path), nibabel.load(tmp_path / f"r{matrix.space.suffix}")
    second = source.get_fdata()[1:2] if "dconn" in name else source.get_fdata()[..., 1]
    np.testing.assert_allclose(written.get_fdata(), second, rtol=1e-6)
    if "dconn" not in name:
        np.testing.assert_allclose(written.affine, source.affine)
        assert written.header["sform_code"] == source.header["sform_code"]


def test_published_surfaces(real_data):
    folder = real_data / "published_formats/surface"
    matrix = read_responses(str(folder / "task.func.gii"))
    np.testing.assert_array_equal(
        matrix.values.T, nibabel.load(folder / "task.func.gii").agg_data()
    )
    vertices = len(nibabel.load(folder / "rh.aparc.annot.gii").agg_data())
    labels = set(voxel_values(str(folder / "rh.aparc.annot.gii"), vertices))
    assert {"0", "cuneus", "pericalcarine"} < labels and "unknown" not in labels
    assert not any(label.isdecimal() for label in labels - {"0"})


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
