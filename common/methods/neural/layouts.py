"""Three layouts of stimuli and responses: plain files, Algonauts 2023, and BrainSCUBA's HDF5."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common import log
from common.data.arrays import read_array
from common.data.images import IMAGE_SUFFIXES, list_images
from common.data.locate import locate
from common.errors import UserError, some
from common.methods.neural.formats import _read_nifti, _read_pickle
from common.methods.neural.matrices import _read_column, read_matrix
from common.methods.neural.stimuli import _open_hdf5

HEMISPHERES = ("lh", "rh")


@dataclass
class _Trials:
    images: list[str]  # the image that each row answers; it may repeat
    responses: np.ndarray  # float32 [rows, voxels]


@dataclass
class _Recording:
    """One subject's data as the files have it. `train` is not read if nothing needs it."""

    name: str
    train: _Trials | None
    val: _Trials | None
    regions: dict[str, list[int]] = field(default_factory=dict)  # name: its voxels
    ceiling: np.ndarray | None = None
    hemispheres: list[int] | None = None  # their sizes, if the voxels are left then right

    @property
    def voxels(self) -> int:
        trials = self.train or self.val
        assert trials
        return trials.responses.shape[1]


def _subject_name(number: int) -> str:
    return f"subj{number:02d}"


def _check_rows(responses: np.ndarray, source: object, count: int, what: str) -> None:
    if len(responses) != count:
        hint = "Give one row for each, or name each row's image with --stimulus_ids."
        if responses.shape[1] == count:
            hint = "The matrix looks transposed: save it as (images, voxels)."
        raise UserError(
            f"{source} has shape {responses.shape}, but there are {count} {what}, so it should "
            f"have shape ({count}, voxels). {hint}"
        )


def _check_ceiling(values: np.ndarray, voxels: int, source: object) -> np.ndarray:
    if values.shape != (voxels,):
        raise UserError(f"{source} has {values.size} noise ceilings, for {voxels} voxels")
    if (values < 0).any() or (values > 1).any():
        raise UserError(
            f"{source}: noise ceilings are shares of variance from 0 to 1, and these go from "
            f"{np.nanmin(values):g} to {np.nanmax(values):g}. Divide percentages by 100."
        )
    return values


# ---------------------------------------------------------------------------------- plain files


def _read_plain(args: Namespace, training: bool) -> list[_Recording]:
    """--images with one --responses file for each subject, and the optional files."""
    count = len(args.responses or args.val_responses)
    for flag in ("val_responses", "regions", "noise_ceiling", "subject_id"):
        if (values := getattr(args, flag)) and len(values) != count:
            raise UserError(f"--{flag} has {len(values)} values, for {count} subjects' responses")
    recordings = []
    for i, number in enumerate(args.subject_id or range(1, count + 1)):
        train = _plain_trials(args, "", i) if training or not args.val_images else None
        val = _plain_trials(args, "val_", i) if args.val_images else None
        recording = _Recording(_subject_name(number), train, val)
        if args.regions:
            recording.regions = _plain_regions(args.regions[i], recording.voxels)
        if args.noise_ceiling:
            path = args.noise_ceiling[i]
            try:
                values = np.array(_read_column(path), np.float64)
            except ValueError as error:
                raise UserError(f"--noise_ceiling: {path}: {error}") from error
            recording.ceiling = _check_ceiling(values, recording.voxels, path)
        recordings.append(recording)
    return recordings


def _plain_trials(args: Namespace, prefix: str, subject: int) -> _Trials:
    folder = getattr(args, f"{prefix}images")
    files, id_files = getattr(args, f"{prefix}responses"), getattr(args, f"{prefix}stimulus_ids")
    paths = list_images(folder, f"--{prefix}images")
    source = files[subject]
    responses, ids = read_matrix(source)
    if id_files:
        if len(id_files) not in (1, len(files)):
            raise UserError(f"--{prefix}stimulus_ids takes one file, or one for each subject")
        source = id_files[subject % len(id_files)]
        ids = _read_column(source)
        _check_rows(responses, files[subject], len(ids), f"stimulus ids in {source}")
    if ids is None:
        _check_rows(responses, source, len(paths), f"images in {folder}")
        order = some((path.name for path in paths), 3)
        log.info(f"the rows of {source} follow the images in natural order: {order}")
        if paths != sorted(paths, key=str):
            log.warn(
                f"in {folder}, natural order (img2 before img10, in any letter case) differs from "
                f"that of Python's sorted(). If the rows follow that, give --{prefix}stimulus_ids."
            )
        return _Trials([str(path) for path in paths], responses)
    found = locate(ids, [Path(folder)], IMAGE_SUFFIXES)
    if missing := dict.fromkeys(name for name, path in zip(ids, found, strict=True) if not path):
        raise UserError(
            f"{source}: {len(missing)} ids name no image in {folder}: {some(missing)}. "
            "An id is a file's name, with or without its suffix."
        )
    return _Trials([str(path) for path in found], responses)


def _plain_regions(path: str, voxels: int) -> dict[str, list[int]]:
    labels = _read_column(path)
    if len(labels) != voxels:
        raise UserError(
            f"--regions: {path} has {len(labels)} labels, for {voxels} voxels. "
            "Give one a line, and 0 for a voxel in no region."
        )
    regions: dict[str, list[int]] = {}
    for voxel, label in enumerate(labels):
        if label.lower() not in ("", "0", "-1", "none", "nan"):
            regions.setdefault(label, []).append(voxel)
    return regions


# ------------------------------------------------------------------------------- Algonauts 2023


def algonauts_subjects(root: str | Path) -> dict[str, Path]:
    """The subjects' folders by name, if `root` is one of them or holds some."""
    root = Path(root)
    folders = [root, *sorted(root.glob("subj[0-9][0-9]"))]
    return {
        folder.name if re.fullmatch(r"subj\d\d", folder.name) else _subject_name(1): folder
        for folder in folders
        if (folder / "training_split").is_dir() or (folder / "test_split").is_dir()
    }


def algonauts_images(folder: Path, split: str) -> list[str]:
    """The images of "training" or "test", in the order of the row numbers in their names."""
    where = folder / f"{split}_split" / f"{split}_images"
    paths = list_images(where, "the Algonauts folder")
    for row, path in enumerate(paths, 1):
        if not re.match(rf"(train|test)-0*{row}_", path.name):
            raise UserError(f"{where}: expected the image of row {row}, but found {path.name}")
    return [str(path) for path in paths]


def _read_algonauts(args: Namespace, training: bool) -> list[_Recording]:
    folders = algonauts_subjects(args.algonauts)
    if not folders:
        raise UserError(f"--algonauts: {args.algonauts} holds no subj01/training_split or the like")
    recordings = []
    for name in map(_subject_name, args.subject_id) if args.subject_id else folders:
        if name not in folders:
            raise UserError(f"--subject_id: {args.algonauts} has {some(folders, 8)}, not {name}")
        folder, recording = folders[name], _Recording(name, None, None)
        if (folder / "test_split" / "test_fmri").is_dir():
            recording.val, recording.hemispheres = _algonauts_trials(folder, "test")
        if training or not recording.val:
            recording.train, recording.hemispheres = _algonauts_trials(folder, "training")
        ceilings = folder / "test_split" / "noise_ceiling"
        if recording.val and ceilings.is_dir():  # they hold for the test images' repeats alone
            halves = [read_array(ceilings / f"{side}_noise_ceiling.npy") for side in HEMISPHERES]
            recording.ceiling = _check_ceiling(np.hstack(halves), recording.voxels, ceilings)
        recording.regions = _algonauts_regions(folder / "roi_masks", recording.voxels)
        recordings.append(recording)
    return recordings


def _algonauts_trials(folder: Path, split: str) -> tuple[_Trials, list[int]]:
    images, halves = algonauts_images(folder, split), []
    for side in HEMISPHERES:
        path = folder / f"{split}_split" / f"{split}_fmri" / f"{side}_{split}_fmri.npy"
        halves.append(read_matrix(path)[0])
        _check_rows(halves[-1], path, len(images), f"{split} images")
    return _Trials(images, np.hstack(halves)), [half.shape[1] for half in halves]


def _algonauts_regions(folder: Path, voxels: int) -> dict[str, list[int]]:
    regions = {}
    for path in sorted(folder.glob("mapping_*.npy")):
        kind, names = path.stem.removeprefix("mapping_"), _read_pickle(path)
        masks = [read_array(folder / f"{side}.{kind}_challenge_space.npy") for side in HEMISPHERES]
        labels = np.hstack(masks)
        if labels.shape != (voxels,) or not isinstance(names, dict):
            raise UserError(f"{folder}: the {kind} files do not name and label {voxels} vertices")
        for label, name in names.items():
            if label != 0 and (labels == label).any():
                regions[str(name)] = np.flatnonzero(labels == label).tolist()
    return regions


# ---------------------------------------------------------------------------- BrainSCUBA's files


def _read_hdf5(args: Namespace) -> list[_Recording]:
    """The images that all eight subjects saw are scored, if all eight files are there."""
    flag, pattern = "--neural_activity_path", args.neural_activity_path
    numbers = args.subject_id or [1]
    if len(numbers) > 1 and "{}" not in pattern:
        raise UserError(f"{flag} needs {{}} in place of the subject's number")
    files = {number: pattern.replace("{}", str(number)) for number in {*numbers, *range(1, 9)}}
    ids = {}
    for number, path in files.items():
        if number in numbers or ("{}" in pattern and Path(path).exists()):
            with _open_hdf5(path, flag) as file:
                ids[number] = set(file) - {"mask"}
    shared = set.intersection(*ids.values()) if len(ids) >= 8 else set()
    if not shared:
        log.warn("the published test set needs the files of all eight subjects, so it is not used")
    recordings = []
    for number in numbers:
        train = _hdf5_trials(files[number], sorted(ids[number] - shared), args, number)
        val = _hdf5_trials(files[number], sorted(shared), args, number) if shared else None
        recordings.append(_Recording(_subject_name(number), train, val))
    return recordings


def _hdf5_trials(path: str, ids: list[str], args: Namespace, number: int) -> _Trials:
    if not ids:
        raise UserError(f"--neural_activity_path: {path} holds no training responses")
    images = [name.zfill(12) for name in ids]
    with _open_hdf5(args.image_path, "--image_path") as file:
        if missing := [name for name in images if name not in file]:
            raise UserError(f"--image_path: {args.image_path} lacks the images {some(missing)}")
    with _open_hdf5(path, "--neural_activity_path") as file:
        shapes: set[tuple[int, ...]] = {getattr(file[name], "shape", ()) for name in ids}
        if len(shapes) > 1 or len(shape := shapes.pop()) != 1:
            raise UserError(f"{path}: expected a vector of one same length for each image")
        columns = _modelled_voxels(args, number, shape[0])
        responses = np.empty((len(ids), len(columns)), np.float32)
        for row, name in enumerate(ids):
            responses[row] = file[name][()][columns]
    return _Trials(images, responses)


def _modelled_voxels(args: Namespace, number: int, cortex: int) -> np.ndarray:
    """Those in the double mask, less early visual cortex."""
    columns = np.arange(cortex)
    if args.double_mask_path:
        mask = _subject_mask(args.double_mask_path, number)
        if mask.shape != (cortex,):
            raise UserError(f"--double_mask_path: a mask of {mask.shape}, for {cortex} voxels")
        columns = columns[mask]
    if args.early_visual_path:
        volume = _subject_mask(args.volume_functional_path, number)
        early = _read_nifti(args.early_visual_path.replace("{}", str(number))) >= 1
        if early.shape != volume.shape or volume.sum() != len(columns):
            raise UserError(
                f"--volume_functional_path selects {volume.sum()} voxels of {volume.shape}, but "
                f"there are {len(columns)}, and --early_visual_path has shape {early.shape}"
            )
        columns = columns[~early[volume]]
    return columns


def _subject_mask(path: str, number: int) -> np.ndarray:
    masks = _read_pickle(path)
    try:
        return np.asarray(masks[number - 1], bool)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} has no mask for subject {number}") from error
