"""A lab's own files: responses, with their images or features, ids, mask, regions and ceilings."""

import re
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import log
from common.data.files import natural_key
from common.data.fingerprints import digest
from common.data.images import IMAGE_SUFFIXES, list_images
from common.data.locate import locate
from common.data.signatures import file_kind
from common.data.tables import heading_key, read_table, read_text
from common.errors import UserError, refuse_if, some
from common.methods.neural.arrays import (
    Matrix,
    read_features,
    read_responses,
    read_stored,
    read_voxel_values,
    split_name,
)
from common.methods.neural.layouts import Recording, Trials, check_ceiling, check_rows, subject_name
from common.methods.neural.matrices import (
    NAME_HEADING,
    SeveralColumns,
    as_column,
    is_missing,
    read_text_column,
)
from common.methods.neural.spaces import Maps, Space, in_space

_ORDERS = {  # by their names in --row_order
    "natural": "the stimuli in natural order (img2 before img10)",
    "sorted": "the images as Python's sorted() has them (img10 before img2)",
    "trials": "the rows of the responses",
}
_GROUPING = re.compile(r"group|(run|session|sess?)(id|no|nr|num|number|idx|index)?")


@dataclass
class _Set:
    """The files of the training set, or those of the set to score."""

    prefix: str  # of its flags
    images: str | None
    features: str | None
    responses: list[str]
    ids: list[str] | None


class ImageFolder:
    """`paths` are the images below `folder`, in natural order."""

    def __init__(self, folder: str, paths: list[Path]) -> None:
        self.folder = folder
        self.paths = paths
        self._by_name: dict[str, list[Path]] = {}
        for path in paths:
            for name in {path.name.casefold(), path.stem.casefold()}:
                self._by_name.setdefault(name, []).append(path)

    def matches(self, ids: Sequence[str]) -> list[list[Path]]:
        """An id is a path from the folder, or the bare name of a file at any depth below it."""
        found = locate(ids, [Path(self.folder)], IMAGE_SUFFIXES)
        return [
            [Path(path)] if path else self._by_name.get(name.casefold(), [])
            for name, path in zip(ids, found, strict=True)
        ]

    def find(self, ids: Sequence[str], source: object) -> list[str]:
        """Each id's one image."""
        matches = dict(zip(ids, self.matches(ids), strict=True))
        if missing := [name for name, paths in matches.items() if not paths]:
            raise UserError(
                f"{source}: {len(missing)} ids name no image in {self.folder}: {some(missing)}. "
                "An id is a file's name, with or without its suffix."
            )
        for name, paths in matches.items():
            advice = "Put its folder before it."
            refuse_if(len(paths) > 1, f"{source}: the id {name} may be {some(paths)}. {advice}")
        return [str(matches[name][0]) for name in ids]


def read_plain(args: Namespace, training: bool) -> list[Recording]:
    """One --responses file for each subject, and the files that go with them."""
    count = len(args.responses or args.val_responses)
    masks = args.mask * count if args.mask and len(args.mask) == 1 else args.mask
    for flag in ("val_responses", "regions", "noise_ceiling", "subject_id", "mask"):
        values = masks if flag == "mask" else getattr(args, flag)
        if values and len(values) != count:
            raise UserError(f"--{flag} has {len(values)} values, for {count} subjects' responses")
    train = _Set("--", args.images, args.features, args.responses, args.stimulus_ids)
    val = _Set(
        "--val_", args.val_images, args.val_features, args.val_responses, args.val_stimulus_ids
    )

    recordings = []
    for subject, number in enumerate(args.subject_id or range(1, count + 1)):
        recording = Recording(subject_name(number))
        mask = masks[subject] if masks else None
        if training or not val.responses:
            recording.train = _read_trials(train, subject, mask, args)
        if val.responses:
            recording.val = _read_trials(val, subject, mask, args)
            _check_same_space(recording, val.responses[subject])
        if args.regions:
            recording.regions = _read_regions(
                args.regions[subject], recording.voxels, recording.space
            )
        if args.noise_ceiling:
            recording.ceiling = _read_ceiling(args.noise_ceiling[subject], recording)
        recordings.append(recording)
    return recordings


def _read_trials(files: _Set, subject: int, mask: str | None, args: Namespace) -> Trials:
    """Match the rows of one subject's responses to their stimuli."""
    ids_flag = f"{files.prefix}stimulus_ids"
    images = _image_folder(files.images, f"{files.prefix}images") if files.images else None
    source = files.responses[subject]
    columns = {} if args.is_older else grouping_columns(source)
    matrix = read_responses(source, mask, needs_names=not files.ids, skip=columns)
    features = read_features(files.features) if files.features else None

    ids, id_source = matrix.names, source
    if files.ids:
        if len(files.ids) not in (1, len(files.responses)):
            raise UserError(f"{ids_flag} takes one file, or one for each subject")
        id_source = files.ids[subject] if len(files.ids) > 1 else files.ids[0]
        ids = read_ids(id_source, matrix.lengths, images)
        if "" in ids:
            raise UserError(f"{ids_flag}: id {ids.index('') + 1} in {id_source} is blank")
        columns = grouping_columns(id_source) or columns

    # Each row gets a name: its image's path, else its id, else its number.
    if ids is not None:
        names = images.find(ids, id_source) if images else ids
        what = f"stimulus ids in {id_source}"
    elif images:
        names = _image_orders(images)["natural"]
        what = f"images in {images.folder}"
    else:
        assert features
        fitting = [length for length in matrix.lengths if length in features.lengths]
        names = [f"row {row}" for row in range([*fitting, len(features.values)][0])]
        what = f"rows in {features.source}"
    responses = matrix.with_rows(len(names))
    check_rows(responses, source, len(names), what)
    if images and ids is None:
        names = _one_order(_image_orders(images), source, f"give {ids_flag}", args)

    trials = Trials(names, responses, matrix.space, root=images.folder if images else "")
    if args.groups in (None, "time"):
        trials.runs = runs_in(columns, id_source, len(names))
    trials.groups = next((columns[title] for title in columns if heading_key(title) == "group"), [])
    if features and ids is None and not images:
        trials.features = features.with_rows(len(names))
        trials.keys = [f"features:{digest([row])}" for row in trials.features]
        trials.images = _name_by_features(trials.keys, features.source, ids_flag)
    elif features:
        trials.features = _features_of(names, features, images, args)
        if not images:
            pairs = zip(names, trials.features, strict=True)
            trials.keys = [f"id:{digest(pair)}" for pair in pairs]
    return trials


def _image_folder(folder: str, flag: str) -> ImageFolder:
    paths = list_images(folder, flag)
    if Path(folder).is_file() and (kind := file_kind(folder)) not in (None, "an image"):
        raise UserError(f"{flag}: {folder} is {kind}. Give a folder of image files.")
    return ImageFolder(folder, paths)


def _image_orders(images: ImageFolder) -> dict[str, list[str]]:
    paths = [str(path) for path in images.paths]
    return {"natural": paths, "sorted": sorted(paths)}


def _one_order(
    orders: dict[str, list[str]], source: str, remedy: str, args: Namespace
) -> list[str]:
    """The stimuli of the rows in `source`, which has no ids, given the `orders` that fit."""
    name = args.row_order if args.row_order in orders else next(iter(orders))
    if name != args.row_order and not args.is_older:
        choices = " or ".join(_ORDERS[each] for each in orders)
        advice = f"Say which with --row_order {'|'.join(orders)}, or {remedy}."
        differ = any(order != orders[name] for order in orders.values())
        refuse_if(differ, f"the rows of {source} could follow {choices}. {advice}")
    first = some((Path(each).name for each in orders[name][:4]), 4)
    log.info(f"the rows of {source} follow {_ORDERS[name]}, starting with {first}")
    return orders[name]


def _check_same_space(recording: Recording, source: str) -> None:
    """Two volumes may have equally many voxels, in other places."""
    train, val = recording.train, recording.val
    if train and val and train.space and val.space:
        in_space(Maps(source, val.space.kept[..., None], val.space), train.space)


# ------------------------------------------------------------------------------------- features


def _name_by_features(keys: list[str], source: str, ids_flag: str) -> list[str]:
    """Where nothing else tells, a stimulus is named after the first row that has its features."""
    first: dict[str, int] = {}
    rows = [first.setdefault(key, row) for row, key in enumerate(keys)]
    if len(first) < len(rows):
        log.warn(
            f"the {len(rows)} rows of {source} have {len(first)} distinct values, and equal rows "
            f"count as repeats of one stimulus. If they are not, give {ids_flag}."
        )
    return [f"row {row}" for row in rows]


def _features_of(
    names: list[str], features: Matrix, images: ImageFolder | None, args: Namespace
) -> np.ndarray:
    """[trials, D], for the stimuli that the trials' `names` stand for."""
    source = features.source
    if features.names:
        own = images.find(features.names, source) if images else features.names
        missing = sorted(set(names) - set(own))
        refuse_if(missing, f"{source} has no row for {len(missing)} stimuli: {some(missing)}")
        return _reordered(features.values, own, names, source)

    # Rows without names follow the stimuli or the trials. Only their number can tell which.
    if images:
        orders = _image_orders(images) | {"trials": names}
    else:
        orders = {"trials": names, "natural": sorted(set(names), key=natural_key)}
    fitting = {name: order for name, order in orders.items() if len(order) in features.lengths}
    if not fitting:
        raise UserError(
            f"{source} has shape {features.values.shape}. It needs a row for each of the "
            f"{len(orders['natural'])} stimuli or of the {len(names)} trials, or ids in a "
            "first column."
        )
    remedy = "save it as CSV, with each row's id in a first column called image_id"
    order = _one_order(fitting, source, remedy, args)
    return _reordered(features.with_rows(len(order)), order, names, source)


def _reordered(values: np.ndarray, own: list[str], names: list[str], source: str) -> np.ndarray:
    """The rows of `values` are of the stimuli `own`. A stimulus gets its first row."""
    row_of: dict[str, int] = {}
    rounding = 1e-4 * np.abs(values).max()
    for row, name in enumerate(own):
        first = row_of.setdefault(name, row)
        if np.abs(values[row] - values[first]).max() > rounding:
            raise UserError(f"{source}: rows {first} and {row} differ, but both are of {name}")
    return values[[row_of[name] for name in names]]


# ------------------------------------------------------------------------- regions and ceilings


def _read_regions(path: str, voxels: int, space: Space | None = None) -> dict[str, list[int]]:
    labels = read_voxel_values(path, voxels, space)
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


def _read_ceiling(path: str, recording: Recording) -> np.ndarray:
    cells = read_voxel_values(path, recording.voxels, recording.space)
    try:
        values = np.array(["nan" if is_missing(cell) else cell for cell in cells], np.float64)
    except ValueError as error:
        raise UserError(f"--noise_ceiling: {path}: {error}") from error
    return check_ceiling(values, recording.voxels, path)


# ----------------------------------------------------------------------- stimulus ids and runs


def read_ids(source: str, rows: Collection[int], images: ImageFolder | None) -> list[str]:
    """From a list, an array, or a table's column. `rows` has the numbers of ids that would fit."""
    if stored := read_stored(source):
        return as_column(stored.values, source)
    path, heading = split_name(source)
    if heading:
        return _from_table(path, heading, images)
    try:
        ids = read_text_column(path)
    except SeveralColumns:
        return _from_table(path, None, images)

    is_one_too_many = len(ids) not in rows and len(ids) - 1 in rows
    if is_one_too_many and _may_be_heading(ids, images):
        log.warn(f"{path} has one line too many, so {ids[0]!r} is taken for its heading")
        return ids[1:]
    return ids


def grouping_columns(source: str) -> dict[str, list[str]]:
    """By heading, the columns of runs, sessions or groups, if `source` is a table that has any."""
    path, _ = split_name(source)
    if not path.is_file() or file_kind(path):
        return {}
    with path.open("rb") as file:  # a quick look spares a large matrix a second reading
        start = file.read(2**20).replace(b"\0", b"").decode("latin-1")
    words = set(re.findall(r"[A-Za-z][-.\w]*", start, re.ASCII))
    if not any(_GROUPING.fullmatch(heading_key(word)) for word in words):
        return {}
    header, columns = _columns(path)
    pairs = zip(header, columns, strict=True) if len(header) > 1 else ()
    return {title: cells for title, cells in pairs if _GROUPING.fullmatch(heading_key(title))}


def runs_in(columns: dict[str, list[str]], source: str, rows: int) -> list[str]:
    """Each row's run, if `columns` name any. Run 1 of another session is another run."""
    named = {title: cells for title, cells in columns.items() if heading_key(title) != "group"}
    for title, cells in named.items():
        filled = sum(map(bool, cells))
        problem = f"{source} names the {title} of {filled} rows, and the responses have {rows}"
        refuse_if(not filled == len(cells) == rows, f"{problem}. Mend it, or give --groups none.")
    return ["/".join(cells) for cells in zip(*named.values(), strict=True)]


def read_runs(source: str, rows: int) -> list[str]:
    """What --groups names: a list, an array or a table's column."""
    path, heading = split_name(source)
    if stored := read_stored(source):
        runs = as_column(stored.values, source)
    elif heading:
        runs = _from_table(path, heading, None)
    else:
        runs = runs_in(grouping_columns(source), source, rows) or read_text_column(path, rows)
    return runs_in({"run": runs}, f"--groups: {source}", rows)


def _may_be_heading(ids: list[str], images: ImageFolder | None) -> bool:
    names_an_image = images and images.matches(ids[:1])[0]
    return not (names_an_image or ids[0].isdecimal() or ids[0] in ids[1:])


def _columns(path: Path) -> tuple[list[str], list[list[str]]]:
    """A table's first row, and the columns below it."""
    text = read_text(path)
    words = [line.split() for line in text.splitlines() if line.strip()]
    if not re.search(r"[,;|\t]", text) and len({len(row) for row in words}) == 1:
        text = "\n".join(map("\t".join, words))  # spaces were its separator
    header, *body = (cells for _, cells in read_table(path, text=text))
    return header, [[cells[index] for cells in body] for index in range(len(header))]


def _from_table(path: Path, heading: str | None, images: ImageFolder | None) -> list[str]:
    """The column with this `heading`, or with a known one, or else the one that names images."""
    header, columns = _columns(path)
    numbers = [str(index + 1) for index in range(len(header))]
    if heading in numbers and heading not in header:  # of a table without a header
        index = numbers.index(heading)
        return as_column([header[index], *columns[index]], path)
    if heading:
        chosen = [index for index, title in enumerate(header) if title == heading]
    else:
        chosen = [index for index, title in enumerate(header) if NAME_HEADING.fullmatch(title)]
    if not heading and images:
        # Numbers could be those of trials or runs, which name 1.png and 2.png by accident.
        texts = [index for index, cells in enumerate(columns) if not "".join(cells).isdecimal()]
        naming = [index for index in texts if all(images.matches(columns[index]))]
        if len(chosen) != 1:
            chosen = naming
        elif chosen[0] not in texts:
            numbered = images.matches(columns[chosen[0]])
            chosen += [index for index in naming if images.matches(columns[index]) != numbered]
    if len(chosen) != 1:
        raise UserError(
            f"{path} has the columns {some(header, 30)}. "
            f"Name the one that you mean, as in {path.name}:COLUMN. "
            "If there is no header, give its number, from 1."
        )
    if not heading:
        log.info(f"{path}: the stimulus ids are its column {header[chosen[0]]}")
    return as_column(columns[chosen[0]], path)
