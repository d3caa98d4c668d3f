"""BrainSCUBA's layout: an HDF5 file of responses for each subject, one of images, and masks."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from common import log
from common.errors import UserError, some
from common.methods.neural.formats import open_hdf5, read_nifti, read_pickle
from common.methods.neural.layouts import Recording, Trials, subject_name


def read_hdf5(args: Namespace) -> list[Recording]:
    """The images that all eight subjects saw are scored, if all eight files are there."""
    pattern = args.neural_activity_path
    numbers = args.subject_id or [1]
    if len(numbers) > 1 and "{}" not in pattern:
        raise UserError("--neural_activity_path needs {} in place of the subject's number")
    files = {number: pattern.replace("{}", str(number)) for number in {*numbers, *range(1, 9)}}

    ids = {}  # of the images that each subject saw
    for number, path in files.items():
        if number in numbers or ("{}" in pattern and Path(path).exists()):
            with open_hdf5(path, "--neural_activity_path") as file:
                ids[number] = set(file) - {"mask"}
    shared = set.intersection(*ids.values()) if len(ids) >= 8 else set()
    if not shared:
        log.warn("the published test set needs the files of all eight subjects, so it is not used")

    recordings = []
    for number in numbers:
        train = _trials(files[number], sorted(ids[number] - shared), args, number)
        val = _trials(files[number], sorted(shared), args, number) if shared else None
        recordings.append(Recording(subject_name(number), train, val))
    return recordings


def _trials(path: str, ids: list[str], args: Namespace, number: int) -> Trials:
    if not ids:
        raise UserError(f"--neural_activity_path: {path} holds no training responses")
    images = [name.zfill(12) for name in ids]
    with open_hdf5(args.image_path, "--image_path") as file:
        if missing := [name for name in images if name not in file]:
            raise UserError(f"--image_path: {args.image_path} lacks the images {some(missing)}")
    with open_hdf5(path, "--neural_activity_path") as file:
        shapes: set[tuple[int, ...]] = {getattr(file[name], "shape", ()) for name in ids}
        shape = shapes.pop()
        if shapes or len(shape) != 1:
            raise UserError(f"{path}: expected a vector for each image, all of the same length")
        columns = _modelled_voxels(args, number, shape[0])
        responses = np.empty((len(ids), len(columns)), np.float32)
        for row, name in enumerate(ids):
            responses[row] = file[name][()][columns]
    return Trials(images, responses)


def _modelled_voxels(args: Namespace, number: int, cortex: int) -> np.ndarray:
    """Which of the `cortex` voxels are in the double mask, and not in early visual cortex."""
    columns = np.arange(cortex)
    if args.double_mask_path:
        mask = _subject_mask(args.double_mask_path, number)
        if mask.shape != (cortex,):
            raise UserError(f"--double_mask_path: a mask of {mask.shape}, for {cortex} voxels")
        columns = columns[mask]
    if args.early_visual_path:
        volume = _subject_mask(args.volume_functional_path, number)
        early = read_nifti(args.early_visual_path.replace("{}", str(number))) >= 1
        if early.shape != volume.shape or volume.sum() != len(columns):
            raise UserError(
                f"--volume_functional_path selects {volume.sum()} voxels of {volume.shape}, but "
                f"there are {len(columns)}, and --early_visual_path has shape {early.shape}"
            )
        columns = columns[~early[volume]]
    return columns


def _subject_mask(path: str, number: int) -> np.ndarray:
    masks = read_pickle(path)
    try:
        return np.asarray(masks[number - 1], bool)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} has no mask for subject {number}") from error
