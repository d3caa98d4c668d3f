"""Small studies in the three layouts. Every response is a known function of its image's colour."""

import gzip
import pickle
import struct
from argparse import Namespace

import numpy as np
import pytest
from PIL import Image

from common.methods.neural import layouts, matrices, spaces

TUNING = np.array([[1, -1, 0, 1, 0, -1], [-1, 1, 1, 0, -1, 0], [0, 0, -1, -1, 1, 1]]) / 100


def colour(stimulus):
    return np.random.default_rng(stimulus).integers(256, size=3)


def pixels(stimulus):
    return np.full((20, 24, 3), colour(stimulus), np.uint8)


def responses(stimuli):
    return np.array([colour(stimulus) @ TUNING for stimulus in stimuli], np.float32)


def reading_flags(**flags):
    return Namespace(**{"voxel_order": None, "transposed": None, "is_older": False} | flags)


def read_responses(source, mask=None, **flags):
    return spaces.read_responses(source, mask, reading_flags(**flags))


def voxel_values(source, voxels, space=None, **flags):
    """As --regions reads them, beside responses in a text file."""
    responses = matrices.Matrix("responses.csv", np.zeros((2, voxels)), space=space)
    args = reading_flags(**flags)
    return spaces.read_voxel_values(str(source), layouts.REGION_TITLES, responses, args)


def write_images(folder, stimuli, name=lambda row, stimulus: f"img{stimulus}.png"):
    folder.mkdir(parents=True)
    for row, stimulus in enumerate(stimuli, 1):
        Image.fromarray(pixels(stimulus)).save(folder / name(row, stimulus))


def write_plain(root):
    """Return the flags for training, and those for scoring."""
    flags = []
    for prefix, stimuli in (("", range(50)), ("val_", range(100, 111))):
        images, file = root / f"{prefix}images", root / f"{prefix}responses.npy"
        write_images(images, stimuli)
        np.save(file, responses(stimuli))
        flags.append([f"--{prefix}images", images, f"--{prefix}responses", file])
    flags[0] += ["--row_order", "natural"]
    return flags


def write_algonauts(root):
    """Subject 1 has its test responses. Subject 2 has none, and one vertex fewer."""
    for number, right in ((1, slice(2, 6)), (2, slice(2, 5))):
        folder = root / f"subj{number:02d}"
        training = range(20 * number + 39, 20 * number - 1, -1)
        for split, word, stimuli in (("training", "train", training), ("test", "test", range(7))):
            write_images(
                folder / f"{split}_split" / f"{split}_images",
                stimuli,
                lambda row, stimulus, word=word: f"{word}-{row:04d}_nsd-{stimulus:05d}.png",
            )
            for side, columns in (("lh", slice(2)), ("rh", right)):
                values, where = responses(stimuli)[:, columns], f"{split}_split/{split}_fmri"
                files = {f"{where}/{side}_{split}_fmri": values} if word == "train" else {}
                if split == "test" and number == 1:
                    files[f"{where}/{side}_test_fmri"] = values
                    ceiling = np.full(values.shape[1], 0.9)
                    files[f"test_split/noise_ceiling/{side}_noise_ceiling"] = ceiling
                labels = np.array([1, 0, 1, 2, 0, 0])[columns]
                files[f"roi_masks/{side}.floc-faces_challenge_space"] = labels
                files["roi_masks/mapping_floc-faces"] = {0: "Unknown", 1: "OFA", 2: "FFA", 3: "aTL"}
                for name, value in files.items():
                    (folder / name).parent.mkdir(exist_ok=True)
                    np.save(folder / f"{name}.npy", value)


def write_nifti(path, volume, order="<"):
    header = bytearray(352)
    struct.pack_into(order + "i", header, 0, 348)
    struct.pack_into(order + "4h", header, 40, 3, *volume.shape)
    struct.pack_into(order + "h", header, 70, 4)
    struct.pack_into(order + "f", header, 108, 352)
    header[344:347] = b"n+1"
    path.write_bytes(gzip.compress(bytes(header) + volume.astype(order + "i2").tobytes("F")))


def write_hdf5(root):
    """All eight subjects saw stimuli 0 to 11. The masks leave voxels 0, 3, 4 and 5."""
    h5py = pytest.importorskip("h5py")
    with h5py.File(root / "image_data.h5py", "w") as file:
        for stimulus in range(100):
            file[f"{stimulus:012d}"] = pixels(stimulus)
    volume, early = np.zeros((2, 3, 4), bool), np.full((2, 3, 4), -1)
    volume.flat[[1, 6, 7, 13, 20]], early.flat[[6, 9]] = True, 2
    for number in range(1, 9):
        with h5py.File(root / f"cortex_subj_{number}.npy", "w") as file:
            file["mask"] = volume
            for stimulus in [*range(12), *range(10 + 6 * number, 40 + 6 * number)]:
                file[str(stimulus)] = responses([stimulus])[0]
        write_nifti(root / f"early{number}.nii.gz", early)
    (root / "double.pkl").write_bytes(pickle.dumps([np.arange(6) != 1] * 8))
    (root / "volume.pkl").write_bytes(pickle.dumps([volume] * 8))
    return [
        *("--neural_activity_path", root / "cortex_subj_{}.npy"),
        *("--image_path", root / "image_data.h5py"),
        *("--double_mask_path", root / "double.pkl"),
        *("--volume_functional_path", root / "volume.pkl"),
        *("--early_visual_path", root / "early{}.nii.gz"),
    ]
