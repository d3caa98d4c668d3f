"""What a layout's reader returns, and the reader of Algonauts 2023."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common.data.images import list_images
from common.errors import UserError, some
from common.methods.neural.formats import read_array, read_pickle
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
