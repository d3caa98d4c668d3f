"""What a layout's reader returns, and the readers of plain files and of Algonauts 2023."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common import log
from common.data.images import IMAGE_SUFFIXES, list_images
from common.data.locate import locate
from common.data.signatures import file_kind
from common.data.splits import split_of
from common.errors import UserError, some
from common.methods.neural.formats import read_array, read_pickle
from common.methods.neural.matrices import is_missing, read_column, read_matrix

HEMISPHERES = ("lh", "rh")


@dataclass
class Trials:
    images: list[str]  # the image shown in each row; it may repeat
    responses: np.ndarray  # float32 [rows, voxels]


@dataclass
class Recording:
    """One subject's data as the files have it. `train` is None if only `val` was needed."""

    name: str
    train: Trials | None = None
    val: Trials | None = None
    regions: dict[str, list[int]] = field(default_factory=dict)  # name: its voxels
    ceiling: np.ndarray | None = None
    hemispheres: list[int] | None = None  # their sizes, if the voxels are left then right

    @property
    def voxels(self) -> int:
        trials = self.train or self.val
        assert trials
        return trials.responses.shape[1]


def subject_name(number: int) -> str:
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


def read_plain(args: Namespace, training: bool) -> list[Recording]:
    """--images with one --responses file for each subject, and the optional files."""
    count = len(args.responses or args.val_responses)
    for flag in ("val_responses", "regions", "noise_ceiling", "subject_id"):
        values = getattr(args, flag)
        if values and len(values) != count:
            raise UserError(f"--{flag} has {len(values)} values, for {count} subjects' responses")

    recordings = []
    for subject, number in enumerate(args.subject_id or range(1, count + 1)):
        recording = Recording(subject_name(number))
        if training or not args.val_images:
            files = (args.images, args.responses, args.stimulus_ids)
            recording.train = _plain_trials(*files, subject, ("--images", "--stimulus_ids"))
            _warn_of_split_folders(recording.train, args.images)
        if args.val_images:
            files = (args.val_images, args.val_responses, args.val_stimulus_ids)
            recording.val = _plain_trials(*files, subject, ("--val_images", "--val_stimulus_ids"))
        if args.regions:
            recording.regions = _plain_regions(args.regions[subject], recording.voxels)
        if args.noise_ceiling:
            path = args.noise_ceiling[subject]
            cells = read_column(path, recording.voxels)
            try:
                values = np.array(
                    ["nan" if is_missing(cell) else cell for cell in cells], np.float64
                )
            except ValueError as error:
                raise UserError(f"--noise_ceiling: {path}: {error}") from error
            recording.ceiling = _check_ceiling(values, recording.voxels, path)
        recordings.append(recording)
    return recordings


def _plain_trials(
    folder: str, files: list[str], id_files: list[str], subject: int, flag_names: tuple[str, str]
) -> Trials:
    """Match the rows of `files[subject]` to the images in `folder`."""
    images_flag, ids_flag = flag_names
    paths = list_images(folder, images_flag)
    if Path(folder).is_file() and (kind := file_kind(folder)) not in (None, "an image"):
        raise UserError(f"{images_flag}: {folder} is {kind}. Give a folder of image files.")
    source = files[subject]
    responses, ids = read_matrix(source, needs_names=not id_files)
    if id_files:
        if len(id_files) not in (1, len(files)):
            raise UserError(f"{ids_flag} takes one file, or one for each subject")
        source = id_files[subject] if len(id_files) > 1 else id_files[0]
        ids = read_column(source)
        if "" in ids:
            raise UserError(f"{ids_flag}: id {ids.index('') + 1} in {source} is blank")
        _check_rows(responses, files[subject], len(ids), f"stimulus ids in {source}")

    if ids is None:
        _check_rows(responses, source, len(paths), f"images in {folder}")
        order = some((path.name for path in paths), 3)
        log.info(f"the rows of {source} follow the images in natural order: {order}")
        if paths != sorted(paths, key=str):
            log.warn(
                f"in {folder}, natural order (img2 before img10, in any letter case) differs from "
                f"that of Python's sorted(). If the rows follow that, give {ids_flag}."
            )
        return Trials([str(path) for path in paths], responses)

    found = locate(ids, [Path(folder)], IMAGE_SUFFIXES)
    missing = dict.fromkeys(name for name, path in zip(ids, found, strict=True) if not path)
    if missing:
        raise UserError(
            f"{source}: {len(missing)} ids name no image in {folder}: {some(missing)}. "
            "An id is a file's name, with or without its suffix."
        )
    return Trials([str(path) for path in found], responses)


def _warn_of_split_folders(trials: Trials, root: str) -> None:
    """The rows say which images are training data. A folder's name does not overrule them."""
    parents = {Path(image).parent for image in trials.images}
    folders = {name for parent in parents for name in parent.parts[len(Path(root).parts) :]}
    if held_out := sorted(name for name in folders if split_of(name) in ("val", "test")):
        log.warn(
            f"--images: the images in {some(held_out)} below {root} count as training data too. "
            "To keep them for scoring, give them as --val_images, with --val_responses."
        )


def _plain_regions(path: str, voxels: int) -> dict[str, list[int]]:
    labels = read_column(path, voxels)
    if len(labels) != voxels:
        raise UserError(
            f"--regions: {path} has {len(labels)} labels, for {voxels} voxels. "
            "Give one a line, and 0 for a voxel in no region."
        )
    regions: dict[str, list[int]] = {}
    for voxel, label in enumerate(labels):
        if not is_missing(label) and label.lower() not in ("0", "-1", "false"):
            regions.setdefault(label, []).append(voxel)
    return regions


# ------------------------------------------------------------------------------- Algonauts 2023


def algonauts_subjects(root: str | Path) -> dict[str, Path]:
    """The subjects' folders by name, if `root` is one of them or holds some."""
    root = Path(root)
    folders = {}
    for folder in [root, *sorted(root.glob("subj[0-9][0-9]"))]:
        if (folder / "training_split").is_dir() or (folder / "test_split").is_dir():
            name = folder.name if re.fullmatch(r"subj\d\d", folder.name) else subject_name(1)
            folders[name] = folder
    return folders


def algonauts_images(folder: Path, split: str) -> list[str]:
    """The images of "training" or "test", in the order of the row numbers in their names."""
    where = folder / f"{split}_split" / f"{split}_images"
    paths = list_images(where, "the Algonauts folder")
    for row, path in enumerate(paths, 1):
        if not re.match(rf"(train|test)-0*{row}_", path.name):
            raise UserError(f"{where}: expected the image of row {row}, but found {path.name}")
    return [str(path) for path in paths]


def read_algonauts(root: str, numbers: list[int] | None, training: bool) -> list[Recording]:
    """The subjects with these `numbers`, or else all that `root` holds."""
    folders = algonauts_subjects(root)
    if not folders:
        raise UserError(f"--algonauts: {root} holds no subj01/training_split or the like")
    is_unnamed = list(folders.values()) == [Path(root)] and Path(root).name not in folders
    if is_unnamed and numbers:  # one subject's folder, under a name that gives no number
        folders = {subject_name(numbers[0]): Path(root)}
    recordings = []
    for name in map(subject_name, numbers) if numbers else folders:
        if name not in folders:
            raise UserError(f"--subject_id: {root} has {some(folders, 8)}, not {name}")
        folder = folders[name]
        recording = Recording(name)
        if (folder / "test_split" / "test_fmri").is_dir():
            recording.val, recording.hemispheres = _algonauts_trials(folder, "test")
        if training or not recording.val:
            recording.train, recording.hemispheres = _algonauts_trials(folder, "training")
        ceilings = folder / "test_split" / "noise_ceiling"
        if recording.val and ceilings.is_dir():  # these ceilings are valid for the test set only
            halves = [read_array(ceilings / f"{side}_noise_ceiling.npy") for side in HEMISPHERES]
            recording.ceiling = _check_ceiling(np.hstack(halves), recording.voxels, ceilings)
        recording.regions = _algonauts_regions(folder / "roi_masks", recording.voxels)
        recordings.append(recording)
    return recordings


def _algonauts_trials(folder: Path, split: str) -> tuple[Trials, list[int]]:
    images = algonauts_images(folder, split)
    halves = []
    for side in HEMISPHERES:
        path = folder / f"{split}_split" / f"{split}_fmri" / f"{side}_{split}_fmri.npy"
        halves.append(read_matrix(path)[0])
        _check_rows(halves[-1], path, len(images), f"{split} images")
    return Trials(images, np.hstack(halves)), [half.shape[1] for half in halves]


def _algonauts_regions(folder: Path, voxels: int) -> dict[str, list[int]]:
    regions = {}
    for path in sorted(folder.glob("mapping_*.npy")):
        kind = path.stem.removeprefix("mapping_")
        names = read_pickle(path)  # {label: region}
        masks = [read_array(folder / f"{side}.{kind}_challenge_space.npy") for side in HEMISPHERES]
        labels = np.hstack(masks)
        if labels.shape != (voxels,) or not isinstance(names, dict):
            raise UserError(f"{folder}: the {kind} files do not name and label {voxels} vertices")
        for label, name in names.items():
            if label != 0 and (labels == label).any():
                regions[str(name)] = np.flatnonzero(labels == label).tolist()
    return regions
