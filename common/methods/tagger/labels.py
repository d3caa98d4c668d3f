"""From tagged records to a vocabulary and compact arrays.

Labels are read over all tags, since class numbers count those of --exclude_tags too, and are
narrowed after that.
"""

import itertools
import re
import statistics
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.cli import Parser
from common.data.files import PathList
from common.data.fingerprints import digest, of_files
from common.data.tables import heading_key, read_json, read_lines, read_table, read_text, read_yaml
from common.data.tags.label_files import Record
from common.data.tags.tag_cells import tag_key
from common.data.tags.tag_values import CLASS_ID_TITLE
from common.errors import UserError, refuse_if, some

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml")


class Labels:
    """Images and their tags' indices, in arrays that forked workers share.

    `hashes` are the images' own, and `keys` their groups'. Tags outside the vocabulary are left
    out, with a warning. `source` names the labels in messages.
    """

    def __init__(
        self,
        records: Sequence[Record],
        hashes: np.ndarray,
        keys: np.ndarray,
        tags: Sequence[str],
        source: str,
    ) -> None:
        self.tags = list(tags)
        self.all_tags: list[str] | None = None  # with the excluded ones, if there are any
        self.hashes, self.keys = hashes, keys
        index = {tag_key(tag): i for i, tag in enumerate(tags)}
        index |= {tag: i for i, tag in enumerate(tags)}  # an exact spelling comes first
        unknown: Counter[str] = Counter()
        rows = []
        for record in records:
            row = set()
            for tag in record.tags:
                if isinstance(tag, int):
                    if tag >= len(tags):
                        raise UserError(
                            f"{source}: {record.name} has class {tag}, but there are only "
                            f"{len(tags)} classes. Check --num_classes and --class_map."
                        )
                    row.add(tag)
                elif tag in index or tag_key(tag) in index:
                    row.add(index[tag] if tag in index else index[tag_key(tag)])
                else:
                    unknown[tag] += 1
            rows.append(sorted(row))
        if unknown:
            names = some(tag for tag, _ in unknown.most_common())
            log.warn(f"{source}: {len(unknown)} tags are not in the vocabulary, so unused: {names}")

        self.paths = PathList(str(record.path) for record in records)
        self.offsets = np.cumsum([0, *map(len, rows)])
        self.indices = np.fromiter((i for row in rows for i in row), np.int32, self.offsets[-1])
        if not len(self.indices):
            raise UserError(f"{source}: none of its {len(rows)} images has a tag of the vocabulary")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, image: int) -> np.ndarray:
        return self.indices[self.offsets[image] : self.offsets[image + 1]]

    def describe(self, name: str) -> dict[str, int | str]:
        """What `Run(data=...)` compares, to refuse a resume on other data."""
        return {
            f"the number of {name} images": len(self),
            f"the checksum of the {name} file names": digest(self.paths.names()),
            f"the checksum of the {name} tags": digest([*self.tags, self.offsets, self.indices]),
            f"the checksum of the {name} images": of_files(self.paths, self.hashes),
        }


def build_vocabulary(
    records: Sequence[Record], min_count: int, size: int | None, excluded: Sequence[str] = ()
) -> list[str]:
    """The tags on at least `min_count` images, sorted, each in its most common spelling.

    `size` keeps the most frequent ones, or adds unused ones. Class indices are their own names.
    Names in `excluded` are passed over.
    """
    uses = Counter(tag for record in records for tag in record.tags)
    if numbers := [tag for tag in uses if isinstance(tag, int)]:
        return [str(index) for index in range(size or max(numbers) + 1)]
    spellings = defaultdict(list)
    for tag in uses:
        spellings[tag_key(tag)].append(str(tag))
    counts = Counter(key for record in records for key in set(map(tag_key, record.tags)))  # images
    if merged := [" = ".join(sorted(names)) for names in spellings.values() if len(names) > 1]:
        log.info(f"{len(merged)} tags have several spellings, read as one: {some(merged)}")

    unwanted = set(map(tag_key, excluded))
    frequent = [key for key in counts if counts[key] >= min_count and key not in unwanted]
    if not frequent:
        causes = "--min_count, --exclude_tags" if excluded else "--min_count"
        raise UserError(f"no tag is on {min_count} or more training images ({causes})")
    frequent.sort(key=lambda key: (-counts[key], key))
    kept = sorted(frequent[:size])
    tags = [min(spellings[key], key=lambda tag: (-uses[tag], tag)) for key in kept]
    if size and size > len(tags):
        log.warn(f"--num_classes {size}: the labels have {len(tags)} tags; the rest stay unused")
        tags += [f"unused_{index}" for index in range(len(tags), size)]
    return tags


def read_vocabulary(path: str | Path) -> list[str]:
    """Tags in output order, from a class map or list in JSON or YAML, COCO's categories, a CSV
    file with a `name` column, or a text file of one tag a line."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        content = read_json(path) if suffix == ".json" else read_yaml(path)
        try:
            tags = _in_order(content)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f'{path}: expected {{"0": "sky", "1": ...}} or {{"sky": 0, ...}}, with each number '
                f"from 0 up used once ({error!r})"
            ) from error
    elif suffix in (".csv", ".tsv"):
        (line, header), *rows = read_table(path)
        columns = [i for i, title in enumerate(header) if title.casefold() in ("name", "tag")]
        if not columns:
            raise UserError(f"{path}, line {line}: expected a column called 'name'")
        tags = [cells[columns[0]] for _, cells in rows]
    else:
        tags = read_lines(path)
    if not tags or not all(isinstance(tag, str) and tag for tag in tags):
        raise UserError(f"{path}: expected a list of tag names, none of them empty")
    if repeated := [tag for tag, count in Counter(tags).items() if count > 1]:
        raise UserError(f"{path} lists these tags twice: {some(repeated)}")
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


def number_classes(
    records: Sequence[Record], tags: Sequence[str], source: str, class_map: str | None = None
) -> None:
    """Where all labels are numbers and no name in `tags` is, make them indices into `tags`."""
    labels = (tag for record in records for tag in record.tags)
    if any(map(str.isdecimal, tags)) or not all(
        isinstance(x, str) and x.isdecimal() for x in labels
    ):
        return
    if class_map and any(record.tags for record in records):
        _check_ids_are_places(Path(class_map), source)
    for record in records:
        record.tags = [int(tag) for tag in record.tags]
    log.info(f"{source}: its numbers are places in --class_map, where 0 is {tags[0]!r}")


def _check_ids_are_places(class_map: Path, source: str) -> None:
    """A table's own ids may be what the labels mean. A run checked its table when it began."""
    if class_map.suffix.lower() not in (".csv", ".tsv") or not class_map.exists():
        return
    (_, header), *rows = read_table(class_map)
    for column, title in enumerate(header):
        if not re.fullmatch(f"id|idx|index|{CLASS_ID_TITLE}", heading_key(title)):
            continue
        for place, (line, cells) in enumerate(rows):
            if cells[column].isdecimal() and int(cells[column]) != place:
                raise UserError(
                    f"{class_map}, line {line}: its {title} is {cells[column]}, but the numbers in "
                    f"{source} are read as places from 0, and this is place {place}. Use names in "
                    f"the labels or, if they do mean places, remove the column {title}."
                )


def read_word_vectors(path: str | Path, tags: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
    """Tags and their [C, E] vectors, from lines of `tag 0.1 -0.2 ...` (GloVe, word2vec) or from a
    .npy array with a row for each of `tags`. With `tags` None, all that the file names."""
    if Path(path).suffix.lower() == ".npy":
        try:
            vectors = np.load(path).astype(np.float32)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"cannot read {path} as an array of numbers: {error}") from error
        if tags is None or vectors.ndim != 2 or len(vectors) != len(tags):
            raise UserError(
                f"{path} has shape {vectors.shape}. It needs one row for each tag, in the order "
                f"of --class_map or else alphabetical ({len(tags or [])} tags are known)."
            )
    else:
        table = _read_named_vectors(path)
        tags = list(table) if tags is None else tags
        table = {tag_key(name): vector for name, vector in reversed(table.items())} | table
        if missing := [tag for tag in tags if tag not in table and tag_key(tag) not in table]:
            raise UserError(f"{path} has no vector for {len(missing)} tags: {some(missing)}")
        vectors = np.stack([table[tag] if tag in table else table[tag_key(tag)] for tag in tags])
    if not np.isfinite(vectors).all():
        raise UserError(f"{path} holds values that are not finite")
    return list(tags), vectors


def _read_named_vectors(path: str | Path) -> dict[str, np.ndarray]:
    numbered = enumerate(read_text(path).split("\n"), 1)
    lines = {number: line.split() for number, line in numbered if line.strip()}
    first = next(iter(lines.values()), [])
    if len(first) == 2 and all(word.isdigit() for word in first):
        del lines[min(lines)]  # word2vec's header
    if not lines:
        raise UserError(f"{path} is empty")
    # A tag may contain spaces, or be a number. The usual count of final numbers is the width.
    width = statistics.mode(_final_numbers(words[1:]) for words in list(lines.values())[:100])
    table = {}
    for number, words in lines.items():
        if not width or _final_numbers(words[1:]) < width:
            raise UserError(f"{path}, line {number}: expected a tag, then {width or 'its'} numbers")
        table[" ".join(words[:-width])] = np.array(words[-width:], dtype=np.float32)
    return table


def _final_numbers(words: Sequence[str]) -> int:
    for count, word in enumerate(reversed(words)):
        try:
            float(word)
        except ValueError:
            return count
    return len(words)


# ------------------------------------------------------------------------------- --exclude_tags


def settle_exclusions(parser: Parser, args: Namespace) -> None:
    """Replace files by the names in them, so that a run stores these and needs no file again."""
    if "exclude_tags" in args.given:
        args.exclude_tags = listed_names(args.exclude_tags or []) or None
    elif args.mode == "train" and args.ckpt:
        parser.inherit(args, args.ckpt, ["exclude_tags"])


def listed_names(words: Iterable[str | Path]) -> list[str]:
    """Each word is a tag or, if it has the suffix of one, a file that lists tags."""
    names = set()
    for word in map(str, words):
        try:
            is_file = word.lower().endswith(_LIST_SUFFIXES)
            names.update(read_vocabulary(Path(word).expanduser()) if is_file else [word])
        except UserError as error:
            raise UserError(f"--exclude_tags: {error}") from error
    return sorted(names)


def without(tags: Iterable[str], excluded: Iterable[str]) -> list[str]:
    keys = set(map(tag_key, excluded))
    return [tag for tag in tags if tag_key(tag) not in keys]


def warn_of_unknown(excluded: Iterable[str], tags: Iterable[str]) -> None:
    if unknown := without(excluded, tags):
        log.warn(f"--exclude_tags: {len(unknown)} names match no tag: {some(unknown, 20)}")


def narrow(labels: Labels, tags: Sequence[str], drop_untagged: bool, source: str) -> None:
    """Keep only `tags`. With `drop_untagged`, an image that loses its last tag goes too."""
    place = {tag: index for index, tag in enumerate(tags)}
    places = np.array([place.get(tag, -1) for tag in labels.tags], np.int32)
    indices = places[labels.indices]  # of each label in `tags`, or -1
    stays = indices >= 0
    refuse_if(not stays.any(), f"--exclude_tags leaves no tag on any image of {source}")
    offsets = np.append(0, stays.cumsum())[labels.offsets]  # [images + 1]
    if drop_untagged:
        is_kept = (np.diff(offsets) > 0) | (np.diff(labels.offsets) == 0)  # [images]
        labels.paths = PathList(itertools.compress(labels.paths, is_kept))
        labels.hashes, labels.keys = labels.hashes[is_kept], labels.keys[is_kept]
        offsets = offsets[np.append(True, is_kept)]
    labels.all_tags = labels.tags
    labels.tags = list(tags)
    labels.indices = indices[stays]
    labels.offsets = offsets
