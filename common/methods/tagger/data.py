"""A tagged image set: its vocabulary, and its training, validation and test labels."""

import functools
import itertools
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import log, upgrade
from common.data import demo, fingerprints, splits, tables
from common.data.files import PathList, natural_key
from common.data.images import thumbnail
from common.data.label_files import Record, read_records, tag_key
from common.errors import UserError, refuse_if, some
from common.loader import check_bad_share
from common.methods.tagger.demo import write_tagged_digits

_LEAST_SCORED = 20  # images to hold out by default, unless that is over a quarter of them


class _Side:
    """The `chosen` records, with the hashes of their images and the keys of their groups."""

    def __init__(self, name: str, records: list[Record], files: Any, chosen: np.ndarray) -> None:
        self.name, self.records = name, [records[index] for index in chosen]
        self.hashes, self.keys = files.hashes[chosen], files.keys[chosen]


class Labels:
    """Images and the places of their tags in `tags`, in arrays that forked workers share.

    Class numbers count `all_tags`, which include those of --exclude_tags.
    """

    def __init__(self, side: _Side, tags: list[str], all_tags: list[str], args: Namespace) -> None:
        self.name, self.tags, self.all_tags = side.name, tags, all_tags
        places = {tag: place for place, tag in enumerate(self.tags)}
        kept, rows = [], []
        for image, names in enumerate(_names_of(side, all_tags, args)):
            row = sorted(places[name] for name in names if name in places)
            if row or not (names and args.drop_untagged):  # it may have lost its last tag
                kept.append(image)
                rows.append(row)
        refuse_if(not any(rows), f"none of the {side.name} images has a tag of the vocabulary")
        self.paths = PathList(str(side.records[image].path) for image in kept)
        self.hashes, self.keys = side.hashes[kept], side.keys[kept]
        self.offsets = np.cumsum([0, *map(len, rows)])
        self.indices = np.fromiter(itertools.chain.from_iterable(rows), np.int32)

    def multi_hot(self, image: int) -> np.ndarray:
        row = np.zeros(len(self.tags), bool)
        row[self.indices[self.offsets[image] : self.offsets[image + 1]]] = True
        return row

    def counts(self) -> np.ndarray:
        """Each tag's images."""
        return np.bincount(self.indices, minlength=len(self.tags))

    def has_one_each(self) -> bool:
        return len(self.tags) > 1 and bool((np.diff(self.offsets) == 1).all())

    def describe(self) -> dict[str, int | str]:
        """What `Run` compares, to refuse a resume on other data."""
        checksum = f"the checksum of the {self.name}"
        return {
            f"the number of {self.name} images": len(self.paths),
            f"{checksum} file names": fingerprints.digest(self.paths.names()),
            f"{checksum} tags": fingerprints.digest([*self.tags, self.offsets, self.indices]),
            f"{checksum} images": fingerprints.of_files(self.paths, self.hashes),
        }


def _names_of(side: _Side, all_tags: list[str], args: Namespace) -> Iterable[set[str]]:
    """Each image's tags, as the vocabulary spells them."""
    used = {tag for record in side.records for tag in record.tags}
    # Without a class map the order is ours, and no number in the text of a label can refer to it.
    are_places = args.class_map and all(str(tag).isdecimal() for tag in used)
    are_places = are_places and not any(map(str.isdecimal, all_tags))
    if are_places:
        _check_ids_are_places(Path(args.class_map))
    known = all_tags if args.class_map else [*(args.exclude_tags or []), *all_tags]
    key = upgrade.tag_key if splits.is_older(args) else tag_key
    spelled = {key(tag): tag for tag in known} | {tag: tag for tag in all_tags}
    names = {}
    for tag in used:
        if isinstance(tag, int) or are_places:
            problem = f"the {side.name} labels have class {tag}, but there are only {len(all_tags)}"
            refuse_if(int(tag) >= len(all_tags), f"{problem}. Check --num_classes and --class_map.")
            names[tag] = all_tags[int(tag)]
        elif name := spelled.get(tag) or spelled.get(key(tag)):
            names[tag] = name
    if unknown := sorted(map(str, used - names.keys())):
        why = (
            "they are not in --class_map" if args.class_map else "too few training images had them"
        )
        log.warn(f"{len(unknown)} {side.name} tags are left out, as {why}: {some(unknown)}")
    return ({names[tag] for tag in record.tags if tag in names} for record in side.records)


# ------------------------------------------------------------------------------------- the sets


def read_training_data(
    args: Namespace, all_tags: list[str] | None, old: Sequence[str] = ()
) -> tuple[Labels, Labels, Labels | None, dict[str, Any]]:
    """The training, validation and test labels, and `seen`. Their tags are `all_tags`, --class_map,
    or else the `old` ones of a fine-tuned model, then the training tags; less --exclude_tags."""
    if not all_tags and args.class_map:
        all_tags = read_vocabulary(args.class_map)
    (train, val, test), seen = _read_sides(args, all_tags or [])
    records = train.records + val.records + test.records
    used = {tag for record in records for tag in record.tags}
    if not all_tags and (numbers := [tag for tag in used if isinstance(tag, int)]):
        all_tags = [str(number) for number in range(args.num_classes or max(numbers) + 1)]
    old = [] if args.num_classes else without(old, args.exclude_tags or [])
    all_tags = all_tags or [*old, *without(build_vocabulary(train.records, args), old)]
    warn_of_unknown(args.exclude_tags or [], [*all_tags, *map(str, used)])
    tags = without(all_tags, args.exclude_tags or [])
    is_wanted = args.num_classes in (None, len(tags), len(all_tags))
    refuse_if(not is_wanted, f"--num_classes: --class_map or --ckpt has {len(all_tags)} tags")

    scores_test = any(record.tags for record in test.records)
    if test.records and not scores_test:
        log.info("the test images have no tags, so they cannot be scored")
    labels = functools.partial(Labels, tags=tags, all_tags=all_tags, args=args)
    return labels(train), labels(val), labels(test) if scores_test else None, seen


def read_validation_data(args: Namespace, about: dict[str, Any]) -> Labels:
    """The set that the command line names, or else the one that the run was validated on, less
    what the model was trained on. `about` has the model's tags."""
    all_tags = about.get("all_tags") or about["tags"]
    images, labels = args.imgs_val, args.label_val
    if images or labels:
        if images and "imgs_val" in args.given and "label_val" not in args.given:
            labels = None  # the run's label file describes other images
        records, files = _read(args, images, labels, "val", all_tags)
        val = _Side("validation", records, files, splits.unseen(files, args))
    else:
        problem = "--mode eval needs --imgs_val, and --label_val unless it has sidecars"
        refuse_if(args.demo and args.preset != "tiny", problem)
        if {"imgs_train", "label_train"} & args.given:
            log.warn("only the held-out part is scored. To score a whole set, give --imgs_val.")
        (_, val, _), _ = _read_sides(args, all_tags)
    return Labels(val, about["tags"], all_tags, args)


def _read_sides(args: Namespace, all_tags: list[str]) -> tuple[list[_Side], dict[str, Any]]:
    """The training, validation and test records, and what a run on them has seen."""
    images, val_images = args.imgs_train, args.imgs_val
    if args.demo:
        refuse_if(val_images or args.label_val, "--imgs_val and --label_val need --imgs_train too")
        real_flags = "--imgs_train FOLDER [--label_train FILE] [--imgs_val FOLDER --label_val FILE]"
        folder = demo.demo_folder("tagged-digits-1", write_tagged_digits, real_flags)
        images, val_images = str(folder / "train"), str(folder / "val")
    listed = all_tags if args.class_map else []
    records, files = _read(args, images, args.label_train, "train", listed)
    uses = Counter(tag for record in records for tag in record.tags)

    named, rarest = None, None
    if val_images or args.label_val:
        known = sorted({*map(str, uses), *listed})
        val_records, named = _read(args, val_images, args.label_val, "val", known)
        records += val_records
    else:
        rarest = [min(record.tags, key=uses.__getitem__, default="") for record in records]
    backbone = args.model_name if args.pretrained and os.path.exists(args.model_name) else None
    parents = [args.model_path, args.ckpt, backbone]
    options: dict[str, Any] = {"parents": parents, "balanced": uses.total() == len(records)}
    if "val_share" not in args._flags.named:
        options["least"] = max(1, min(_LEAST_SCORED, len(records) // 4))
    split = splits.split(files, args, args.val_share, thumbnail, named, rarest, **options)
    sides = {"training": split.train, "validation": split.val, "test": split.test}
    return [_Side(name, records, split, sides[name]) for name in sides], split.seen()


def _read(
    args: Namespace, images: str | None, labels: str | None, role: str, known: Sequence[str]
) -> tuple[list[Record], splits.Files]:
    """The records that have their files, in natural order, and those files."""
    # The flags describe the training labels, unless they are typed for this evaluation.
    typed = args.given if args.mode == "eval" else set()
    for_other_file = role == "val" and not {"path_column", "tag_column", "min_confidence"} & typed
    if not labels and (args.label_train or args.label_val) and "tag_separator" not in typed:
        args = Namespace(**vars(args) | {"tag_separator": None})  # it is the table's
    flags = ("--imgs_val", "--label_val") if role == "val" else ("--imgs_train", "--label_train")
    folders = [args.imgs_train or "."]
    known = [*known, "|||"] if splits.is_older(args) else known  # which then separates nothing
    records = read_records(images, labels, args, flags, known, folders, for_other_file)
    if role == "val" and any(record.split for record in records):
        split = "val" if any(record.split == "val" for record in records) else "test"
        records = [record for record in records if record.split == split]
        refuse_if(not records, f"--label_val: {labels} has a split column, but no val or test rows")
    if missing := [record.name for record in records if record.path is None]:
        problem = f"for {labels or images} are missing"
        problem += f" from {images}" if labels and images else ""
        check_bad_share(missing, len(records), problem, args)
        log.warn(f"{len(missing)} files {problem}: {some(missing, 20)}")
    records = [each for each in records if each.path and (each.tags or not args.drop_untagged)]
    refuse_if(not records, f"--drop_untagged leaves no image of {labels or images}")
    records.sort(key=lambda record: natural_key(str(record.path)))

    paths = [str(record.path) for record in records]
    folders = [folder for folder in (images, labels and os.path.dirname(labels)) if folder]
    roots = [root for root in folders if all(path.startswith(f"{root}/") for path in paths)]
    listed, groups = [each.split for each in records], [each.group for each in records]
    return records, splits.Files(paths, (roots or folders)[0], args, listed, groups)


# ------------------------------------------------------------------------------- the vocabulary


def build_vocabulary(records: Sequence[Record], args: Namespace) -> list[str]:
    """The tags on --min_count images or more, sorted, each in its most common spelling.

    --num_classes keeps the most frequent ones, or adds unused ones.
    """
    uses = Counter(str(tag) for record in records for tag in record.tags)
    key_of = upgrade.tag_key if splits.is_older(args) else tag_key
    keys = {tag: key_of(tag) for tag in uses}
    counts = Counter(key for record in records for key in {keys[str(tag)] for tag in record.tags})
    spellings: dict[str, str] = {}
    for tag in sorted(without(uses, args.exclude_tags or []), key=lambda tag: (-uses[tag], tag)):
        spellings.setdefault(keys[tag], tag)
    frequent = [key for key in spellings if counts[key] >= args.min_count]
    refuse_if(not frequent, "--min_count and --exclude_tags leave no tag of the training images")
    frequent.sort(key=lambda key: (-counts[key], key))
    tags = [spellings[key] for key in sorted(frequent[: args.num_classes])]
    if unused := [f"unused_{place}" for place in range(len(tags), args.num_classes or 0)]:
        log.warn(f"--num_classes: the labels have {len(tags)} tags, and the rest stay unused")
    return tags + unused


def read_vocabulary(path: str | Path) -> list[str]:
    """Tags in output order, from a class map or list in JSON or YAML, COCO's categories, a table
    with a `name` column, or a text file of one tag a line."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        content = tables.read_json(path) if suffix == ".json" else tables.read_yaml(path)
        try:
            tags = _in_order(content)
        except (KeyError, TypeError, AttributeError) as error:
            forms = '{"0": "sky", ...} or {"sky": 0, ...}'
            raise UserError(f"{path}: expected {forms}, with each number from 0 once") from error
    elif suffix in (".csv", ".tsv"):
        table = tables.Table(path)
        columns = table.titled("name|tag", "(tag|label|class|category|display)name", "label|class")
        refuse_if(not columns, f"{path}: expected a column called 'name'")
        tags = table.cells(columns[0])
    else:
        tags = tables.read_lines(path)
    are_names = tags and all(isinstance(tag, str) and tag for tag in tags)
    refuse_if(not are_names, f"{path}: expected a list of tag names, none of them empty")
    repeated = [tag for tag, count in Counter(tags).items() if count > 1]
    refuse_if(repeated, f"{path} lists these tags twice: {some(repeated)}")
    return tags


def _in_order(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    if isinstance(content.get("categories"), list):
        return [category["name"] for category in content["categories"]]
    for key in ("id2label", "names"):  # a Hugging Face config, and YOLO's data.yaml
        if isinstance(content.get(key), list | dict):
            return _in_order(content[key])
    names = {str(index): name for index, name in content.items()}
    if not all(index.isdecimal() and isinstance(name, str) for index, name in names.items()):
        names = {str(index): name for name, index in content.items()}
    return [names[str(index)] for index in range(len(content))]


def _check_ids_are_places(class_map: Path) -> None:
    """A table's own ids may be what the labels mean. A run checked its table when it began."""
    if class_map.suffix.lower() not in (".csv", ".tsv") or not class_map.exists():
        return
    table = tables.Table(class_map)
    for column in table.titled("(tag|label|class|category)?(ids?|idx|index)"):
        title, ids = table.header[column], table.cells(column)
        refuse_if(
            any(x.isdecimal() and int(x) != place for place, x in enumerate(ids)),
            f"{class_map}: numbers in the labels are read as places from 0, but its {title} counts "
            "otherwise. Use names in the labels or, if they do mean places, remove that column.",
        )


def listed_names(words: Iterable[str | Path]) -> list[str]:
    """For --exclude_tags. Each word is a tag or, if it has the suffix of one, a file of tags."""
    names = set()
    for word in map(str, words):
        is_file = word.lower().endswith((".txt", ".csv", ".tsv", ".json", ".yaml", ".yml"))
        names.update(read_vocabulary(Path(word).expanduser()) if is_file else [word])
    return sorted(names)


def without(tags: Iterable[str], excluded: Iterable[str]) -> list[str]:
    keys = set(map(tag_key, excluded))
    return [tag for tag in tags if tag_key(tag) not in keys]


def warn_of_unknown(excluded: Iterable[str], tags: Iterable[str]) -> None:
    if unknown := without(excluded, tags):
        log.warn(f"--exclude_tags: {len(unknown)} names match no tag: {some(unknown, 20)}")
