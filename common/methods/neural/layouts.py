"""What a layout's reader returns, and the published layouts: Algonauts 2023 and BrainSCUBA's."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common import log
from common.data.images import list_images
from common.errors import UserError, some
from common.methods.neural.arrays import open_hdf5, read_array, read_nifti, read_pickle
from common.methods.neural.matrices import as_matrix
from common.methods.neural.spaces import Space

HEMISPHERES = ("lh", "rh")


@dataclass
class Trials:
    images: list[str]  # the image shown in each row, or else the stimulus's id; it may repeat
    responses: np.ndarray  # float32 [rows, voxels]
    space: Space | None = None  # where the voxels lie, if the files say
    features: np.ndarray | None = None  # float32 [rows, D], from --features
    keys: list[str] = field(default_factory=list)  # a fingerprint of each row's stimulus
    root: str = ""  # the folder of the images, if they are files
    runs: list[str] = field(default_factory=list)  # each row's run or session, if they are named
    groups: list[str] = field(default_factory=list)  # from a `group` column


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

    @property
    def space(self) -> Space | None:
        return next((each.space for each in (self.train, self.val) if each and each.space), None)


def subject_name(number: int) -> str:
    return f"subj{number:02d}"


def check_rows(responses: np.ndarray, source: object, count: int, what: str) -> None:
    if len(responses) != count:
        hint = "Give one row for each, or name each row's image with --stimulus_ids."
        if responses.shape[1] == count:
            hint = "The matrix looks transposed: save it as (images, voxels)."
        raise UserError(
            f"{source} has shape {responses.shape}, but there are {count} {what}, so it should "
            f"have shape ({count}, voxels). {hint}"
        )


def check_ceiling(values: np.ndarray, voxels: int, source: object) -> np.ndarray:
    if values.shape != (voxels,):
        raise UserError(f"{source} has {values.size} noise ceilings, for {voxels} voxels")
    if (values < 0).any() or (values > 1).any():
        raise UserError(
            f"{source}: noise ceilings are shares of variance from 0 to 1, and these go from "
            f"{np.nanmin(values):g} to {np.nanmax(values):g}. Divide percentages by 100."
        )
    return values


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
            recording.ceiling = check_ceiling(np.hstack(halves), recording.voxels, ceilings)
        recording.regions = _algonauts_regions(folder / "roi_masks", recording.voxels)
        recordings.append(recording)
    return recordings


def _algonauts_trials(folder: Path, split: str) -> tuple[Trials, list[int]]:
    images = algonauts_images(folder, split)
    halves = []
    for side in HEMISPHERES:
        path = folder / f"{split}_split" / f"{split}_fmri" / f"{side}_{split}_fmri.npy"
        halves.append(as_matrix(read_array(path), path))
        check_rows(halves[-1], path, len(images), f"{split} images")
    trials = Trials(images, np.hstack(halves), root=str(Path(images[0]).parent))
    return trials, [half.shape[1] for half in halves]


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


# -------------------------------- BrainSCUBA: HDF5 files of responses and of images, and masks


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
