"""How a study lies in files: a lab's own, Algonauts 2023, or BrainSCUBA's."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.data import fingerprints, images, locate, outputs
from common.data.files import natural_key
from common.data.tables import Table, as_seen, heading_key
from common.errors import UserError, refuse_if, some
from common.methods.neural import matrices, spaces

_SIDES = ("lh", "rh")
REGION_TITLES = (r"(region|roi|parcel)(name)?s?", r"label(name)?s?", r"area(name)?s?")
_CEILING_TITLES = (r"(noise)?ceilings?|nc",)
_NO_REGION = {*matrices.MISSING, "0", "-1", "false"}


@dataclass
class Trials:
    """The rows of one file."""

    names: list[str]  # the image shown in each, or else the stimulus's id; it may repeat
    responses: np.ndarray  # float32 [rows, voxels]
    root: str = ""  # the folder of the images, if they are files
    features: np.ndarray | None = None  # float32 [rows, D], from --features
    runs: list[str] = field(default_factory=list)  # each row's run or session, if they are named
    groups: list[str] = field(default_factory=list)  # from a `group` column
    keys: list[str] = field(default_factory=list)  # a fingerprint of each row's stimulus
    ids: list[str] = field(default_factory=list)  # like keys, but the same for any --features
    shown: list[int] = field(default_factory=list)  # indices into the study's stimuli


@dataclass
class Recording:
    """One subject's data as the files have it. `train` is None if only `val` was needed."""

    name: str
    train: Trials | None = None
    val: Trials | None = None
    regions: dict[str, list[int]] = field(default_factory=dict)  # name: its voxels
    ceiling: np.ndarray | None = None
    hemispheres: list[int] | None = None  # their sizes, if the voxels are left then right
    space: spaces.Space | None = None  # where the voxels lie, if the files say

    @property
    def voxels(self) -> int:
        widths = {trials.responses.shape[1] for trials in (self.train, self.val) if trials}
        refuse_if(len(widths) > 1, f"{self.name}'s two sets need the same voxels, not {widths}")
        return widths.pop()


def subject_name(number: int | np.integer) -> str:
    return f"subj{number:02d}"


def read(args: Namespace) -> list[Recording]:
    if args.algonauts:
        return _read_algonauts(args)
    if args.neural_activity_path or args.image_path:
        return _read_brainscuba(args)
    count = len(args.responses or args.val_responses or [])
    has_both = args.responses and args.val_responses
    refuse_if(not (args.responses or (count and args.mode == "eval")), "the data needs --responses")
    for flag in ("images", "features"):
        is_alone = bool(getattr(args, flag)) != bool(getattr(args, f"val_{flag}"))
        refuse_if(has_both and is_alone, f"give both --{flag} and --val_{flag}, or neither")
    for flag in ("val_images", "val_features", "val_stimulus_ids"):
        refuse_if(getattr(args, flag) and not args.val_responses, f"--{flag} needs --val_responses")
    numbers = args.subject_id or range(1, count + 1)
    refuse_if(len(numbers) != count, f"--subject_id needs a number for each of {count} subjects")
    return [_read_own(subject_name(n), place, count, args) for place, n in enumerate(numbers)]


# ---------------------------------------------------------------------------- a lab's own files


def _read_own(name: str, place: int, count: int, args: Namespace) -> Recording:
    """One of `count` subjects, whose files have this `place` in each flag."""
    files, may_be_shared = {}, ["mask", "stimulus_ids", "val_stimulus_ids"]
    for flag in ["responses", "val_responses", "regions", "noise_ceiling", *may_be_shared]:
        paths = getattr(args, flag) or [None] * count
        paths = paths * count if flag in may_be_shared and len(paths) == 1 else paths
        refuse_if(len(paths) != count, f"--{flag} has {len(paths)} files, for {count} subjects")
        files[flag] = paths[place]

    sides = {Path(path or "").name.partition(".")[0] for path in files.values()}  # FreeSurfer's
    refuse_if(sides >= {*_SIDES} and not args.is_older, f"{name}'s files are of two hemispheres")
    own = Recording(name)
    if args.mode != "eval" or not files["val_responses"]:
        own.train, matrix = _read_trials("", files, args)
        own.space = matrix.space
    if files["val_responses"]:
        own.val, matrix = _read_trials("val_", files, args)
        if own.space and (space := matrix.space):  # equally many voxels may lie in other places
            spaces.Maps(matrix.source, space.kept[..., None], space.image).on(own.space)
        matrix.space = own.space = own.space or matrix.space
    if files["regions"]:
        labels = spaces.read_voxel_values(files["regions"], REGION_TITLES, matrix, args)
        for voxel, label in enumerate(labels if args.is_older else map(as_seen, labels)):
            if label.lower() not in _NO_REGION:
                own.regions.setdefault(label, []).append(voxel)
    if path := files["noise_ceiling"]:
        cells = spaces.read_voxel_values(path, _CEILING_TITLES, matrix, args)
        own.ceiling = matrices.as_floats(cells, path)
    return own


class Folder:
    """The images that a flag names, if it is given, in natural order."""

    def __init__(self, root: str | None = None, flag: str = "") -> None:
        self.root = root or ""
        self.paths = [str(path) for path in images.list_images(root, flag)] if root else []

    def locate(self, ids: list[str]) -> list[str | None]:
        if not self.root:
            return [None]
        return locate.locate(ids, [Path(self.root)], images.IMAGE_SUFFIXES, self.paths)

    def names_for(self, ids: list[str], is_older: bool) -> list[str]:
        """Each id's image or, without images, itself."""
        if not self.root:
            return ids if is_older else list(map(as_seen, ids))
        paths = self.locate(ids)
        missing = [name for name, path in zip(ids, paths, strict=True) if not path]
        refuse_if(missing, f"{len(missing)} ids name no image in {self.root}: {some(missing)}")
        return list(map(str, paths))


def _read_trials(prefix: str, files: dict, args: Namespace) -> tuple[Trials, matrices.Matrix]:
    """Match the rows of --responses, or with the `prefix` --val_responses, to their stimuli."""
    folder = Folder(getattr(args, f"{prefix}images"), f"--{prefix}images")
    source, feature_file = files[f"{prefix}responses"], getattr(args, f"{prefix}features")
    refuse_if(not (folder.root or feature_file), f"give --{prefix}images or --{prefix}features too")
    matrix = spaces.read_responses(source, files["mask"], args)
    features = read_features(feature_file, args.transposed, args.is_older) if feature_file else None
    ids, groups = matrix.ids, matrix.groups
    if id_file := files[f"{prefix}stimulus_ids"]:
        ids, columns = read_ids(id_file, matrix.lengths, folder, args.is_older)
        groups = columns or groups

    # Each row gets a name: its image's path, else its id, else the first row with its features.
    keys, values = [], None
    if ids is None and features and not folder.root:
        rows = next((n for n in matrix.lengths if n in features.lengths), len(features.values))
        values = features.with_rows(rows, "trials")
        keys = [f"features:{fingerprints.digest([row])}" for row in values]
        first: dict[str, int] = {}
        names = [f"row {first.setdefault(key, row)}" for row, key in enumerate(keys)]
        log.info(f"{feature_file} has {len(first)} distinct rows, and equal ones count as repeats")
    else:
        names = folder.paths if ids is None else folder.names_for(ids, args.is_older)
    matrix.values = matrix.with_rows(len(names), "stimulus ids" if ids else "stimuli")
    if folder.root and ids is None:
        names = _one_order({"natural": names, "sorted": sorted(names)}, source, args)
    if features and values is None:
        values = _features_of(names, features, folder, args)
        if not folder.root:
            keys = [f"id:{fingerprints.digest(pair)}" for pair in zip(names, values, strict=True)]
    runs = _runs_in(groups, id_file or source, len(names)) if args.groups in (None, "time") else []
    named = groups.get("group") or groups.get("groupid", [])
    return Trials(names, matrix.values, folder.root, values, runs, named, keys), matrix


def _one_order(orders: dict[str, list[str]], source: str, args: Namespace) -> list[str]:
    """The stimuli of the rows in `source`, which has no ids, given the `orders` that fit."""
    name = args.row_order if args.row_order in orders else next(iter(orders))
    if name != args.row_order and any(order != orders[name] for order in orders.values()):
        advice = f"Say which with --row_order {'|'.join(orders)} (see --help), or give ids."
        raise UserError(f"the rows of {source} could follow several orders of stimuli. {advice}")
    log.info(f"the rows of {source} follow {some((Path(x).name for x in orders[name]), 4)}")
    return orders[name]


def read_features(source: str, transposed: bool | None, is_older: bool = False) -> matrices.Matrix:
    matrix = matrices.read_matrix(source, ["features"], transposed, is_older)
    is_valid = matrix.values.ndim == 2 and np.isfinite(matrix.values).all()
    refuse_if(not is_valid, f"{source}: expected (stimuli, features), without NaN or infinity")
    return matrix


def _features_of(names: list[str], matrix: matrices.Matrix, folder: Folder, args: Namespace) -> Any:
    """[trials, D], for the stimuli that the trials' `names` stand for."""
    if matrix.ids:
        own = folder.names_for(matrix.ids, args.is_older)
    else:  # rows without ids follow the stimuli or the trials. Only their number can tell which
        orders = {"natural": folder.paths or sorted(set(names), key=natural_key), "trials": names}
        orders |= {"sorted": sorted(folder.paths)} if folder.root else {}
        fitting = {name: order for name, order in orders.items() if len(order) in matrix.lengths}
        own = _one_order(fitting, matrix.source, args) if fitting else orders["natural"]
    values = matrix.with_rows(len(own), f"stimuli, or of {len(names)} trials")
    refuse_if(set(names) - set(own), f"{matrix.source} lacks {some(set(names) - set(own))}")
    row_of: dict[str, int] = {}
    rounding = 1e-4 * np.abs(values).max()
    for row, name in enumerate(own):
        if np.abs(values[row] - values[row_of.setdefault(name, row)]).max() > rounding:
            raise UserError(f"{matrix.source}: two rows differ, but both are of {name}")
    return values[[row_of[name] for name in names]]


def read_ids(source: str, counts: tuple, folder: Folder, is_older: bool) -> tuple[list[str], dict]:
    """From an array, a list or a table's column, and by title a table's columns of runs or groups.
    `counts` are the numbers of ids that would fit."""
    path, chosen = matrices.split_name(source)
    if (values := matrices.read_array(source)) is not None:
        return matrices.as_texts(values, source), {}
    titles = [matrices.ID_TITLE, matrices.GROUP_TITLE]
    table = matrices.read_columns(source, counts, titles, is_older, lambda x: folder.locate([x])[0])
    columns, found = range(len(table.header)), table.titled(matrices.ID_TITLE)
    # Numbers could be those of trials or runs, which name 1.png and 2.png by accident.
    texts = [i for i in columns if not "".join(table.cells(i)).isdecimal()]
    if len(found) != 1 or found[0] not in texts:
        naming = [i for i in texts if all(folder.locate(table.cells(i)))]
        found = found + naming if len(found) == 1 else naming
    are_alike = folder.root and len({tuple(folder.locate(table.cells(i))) for i in found}) == 1
    problem = f"{path} has several columns of ids. Choose with {path.name}:COLUMN"
    refuse_if(found[1:] and not (chosen or are_alike), f"{problem}: {some(table.header, 30)}")
    cells = table.cells(found[0]) if found and not chosen else matrices.column_of(table, source, [])
    if "" in (ids := matrices.as_texts(cells, path)):
        raise UserError(f"{table.place(ids.index(''))}: the column of ids is blank")
    return ids, _groups_in(table)


def _groups_in(table: Table) -> dict[str, list[str]]:
    found = table.titled(matrices.GROUP_TITLE)
    return {heading_key(table.header[i]): list(map(as_seen, table.cells(i))) for i in found}


def _runs_in(columns: dict[str, list[str]], source: str, rows: int) -> list[str]:
    """Each row's run, if `columns` name any. Run 1 of another session is another run."""
    named = [cells for title, cells in columns.items() if not title.startswith("group")]
    for cells in named:
        problem = f"{source} names the runs of {sum(map(bool, cells))} rows, and the responses have"
        refuse_if(len(cells) != rows or "" in cells, f"{problem} {rows}. Or give --groups none.")
    return [as_seen("/".join(cells)) for cells in zip(*named, strict=True)]


def read_runs(source: str, rows: int) -> list[str]:
    """What --groups names: an array, a table's column, a list, or a table with columns of runs."""
    if (runs := matrices.read_array(source)) is None:
        table = matrices.read_columns(source, [rows], [matrices.GROUP_TITLE])
        named = [] if matrices.split_name(source)[1] else _runs_in(_groups_in(table), source, rows)
        runs = named or matrices.column_of(table, source, [matrices.GROUP_TITLE])
    return _runs_in({"run": matrices.as_texts(runs, source)}, source, rows)


# ------------------------------------------------------------------------------- Algonauts 2023


def algonauts_subjects(root: str | Path) -> dict[str, Path]:
    """The subjects' folders by name, if `root` is one of them or holds some."""
    places = [Path(root), *sorted(Path(root).glob("subj[0-9][0-9]"))]
    found = [x for x in places if (x / "training_split").is_dir() or (x / "test_split").is_dir()]
    return {x.name if re.fullmatch(r"subj\d\d", x.name) else subject_name(1): x for x in found}


def algonauts_images(folder: Path, split: str) -> list[str]:
    """The images of "training" or "test", in the order of the row numbers in their names."""
    where = folder / f"{split}_split" / f"{split}_images"
    paths = images.list_images(where, "the Algonauts folder")
    for row, path in enumerate(paths, 1):
        if not re.match(rf"(train|test)-0*{row}_", path.name):
            raise UserError(f"{where}: expected the image of row {row}, but found {path.name}")
    return [str(path) for path in paths]


def _read_algonauts(args: Namespace) -> list[Recording]:
    root, folders = Path(args.algonauts), algonauts_subjects(args.algonauts)
    refuse_if(not folders, f"--algonauts: {root} holds no subj01/training_split or the like")
    names = [subject_name(number) for number in args.subject_id or []] or list(folders)
    if list(folders.values()) == [root] and root.name not in folders:
        folders = {names[0]: root}  # one subject's folder, under a name that gives no number
    recordings = [Recording(name) for name in names]
    for own in recordings:
        refuse_if(own.name not in folders, f"{root} has {some(folders, 8)}, not {own.name}")
        folder = folders[own.name]
        if (folder / "test_split/test_fmri").is_dir():
            own.val, own.hemispheres = _algonauts_trials(folder, "test")
        if args.mode != "eval" or not own.val:
            own.train, own.hemispheres = _algonauts_trials(folder, "training")
        ceilings = folder / "test_split/noise_ceiling"
        if own.val and ceilings.is_dir():  # these are valid for the test set only
            halves = [ceilings / f"{side}_noise_ceiling.npy" for side in _SIDES]
            own.ceiling = np.hstack([matrices.read_array(half) for half in halves])
        for path in sorted(folder.glob("roi_masks/mapping_*.npy")):
            suffix = f"{path.stem.removeprefix('mapping_')}_challenge_space.npy"
            labels = np.hstack([matrices.read_array(path.parent / f"{x}.{suffix}") for x in _SIDES])
            refuse_if(labels.shape != (own.voxels,), f"{folder}: {suffix} labels other vertices")
            for label, region in matrices.read_pickle(path).items():
                if label != 0 and (labels == label).any():
                    own.regions[str(region)] = np.flatnonzero(labels == label).tolist()
    return recordings


def _algonauts_trials(folder: Path, split: str) -> tuple[Trials, list[int]]:
    shown = algonauts_images(folder, split)
    paths = [f"{folder}/{split}_split/{split}_fmri/{side}_{split}_fmri.npy" for side in _SIDES]
    halves = [matrices.read_matrix(path).with_rows(len(shown), "images") for path in paths]
    trials = Trials(shown, np.hstack(halves), str(Path(shown[0]).parent))
    return trials, [half.shape[1] for half in halves]


def submission_files(subjects: dict, folders: dict, output: str) -> dict[str, dict[Path, slice]]:
    """For each of a model's `subjects` in `folders`, a claimed file a side, and its voxels."""
    files = {}
    for name, facts in subjects.items():
        if name in folders and facts.get("hemispheres"):
            left, right = (Path(output, name, f"{side}_pred_test.npy") for side in _SIDES)
            border = facts["hemispheres"][0]
            files[name] = {left: slice(border), right: slice(border, None)}
            outputs.claim(files[name])
    refuse_if(not files, f"a submission needs a model trained with --algonauts on {some(folders)}")
    return files


# -------------------------------- BrainSCUBA: HDF5 files of responses and of images, and masks


def _read_brainscuba(args: Namespace) -> list[Recording]:
    """The images that all eight subjects saw are scored, if all eight files are there."""
    pattern, numbers = args.neural_activity_path, args.subject_id or [1]
    refuse_if(not (pattern and args.image_path), "give --neural_activity_path and --image_path")
    is_alone = bool(args.early_visual_path) != bool(args.volume_functional_path)
    refuse_if(is_alone, "give both --early_visual_path and --volume_functional_path, or neither")
    refuse_if(numbers[1:] and "{}" not in pattern, "--neural_activity_path needs {} for a subject")
    refuse_if(args.groups not in (None, "none", "time"), "--groups FILE needs trials in rows")

    ids = {}  # of the images that each subject saw
    for number in {*numbers, *range(1, 9)}:
        path = pattern.replace("{}", str(number))
        if number in numbers or ("{}" in pattern and Path(path).exists()):
            with matrices.open_hdf5(path) as file:
                ids[number] = set(file) - {"mask"}
    shared = set.intersection(*ids.values()) if len(ids) >= 8 else set()
    if not shared:
        log.warn("the published test set needs the files of all eight subjects, so it is not used")
    recordings = []
    for number in numbers:
        train = _brainscuba_trials(sorted(ids[number] - shared), number, args)
        val = _brainscuba_trials(sorted(shared), number, args) if shared else None
        recordings.append(Recording(subject_name(number), train, val))
    return recordings


def _brainscuba_trials(ids: list[str], number: int, args: Namespace) -> Trials:
    """The voxels are those in the double mask that are not in early visual cortex."""
    path = args.neural_activity_path.replace("{}", str(number))
    with matrices.reading(f"{path} with its masks"), matrices.open_hdf5(path) as file:
        responses = np.array([file[name][()] for name in ids], np.float32)  # [images, cortex]
        columns = np.arange(responses.shape[1])
        if args.double_mask_path:
            masks = matrices.read_pickle(args.double_mask_path)
            columns = columns[np.asarray(masks[number - 1], bool)]
        if args.early_visual_path:
            volume = np.asarray(matrices.read_pickle(args.volume_functional_path)[number - 1], bool)
            early = spaces.read_maps(args.early_visual_path.replace("{}", str(number))).values >= 1
            columns = columns[~early[..., 0][volume]]
        return Trials([name.zfill(12) for name in ids], responses.take(columns, axis=1))
