"""The captions of each video, from a table or from text files, and the prompts to sample."""

import os
import re
import unicodedata
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from common import distributed, log
from common.data.cells import BLANKS, find_column
from common.data.images import read_image
from common.data.limits import NOTE_BYTES
from common.data.parallel import each_file
from common.data.split_folders import split_of
from common.data.tables import read_lines
from common.data.video import VIDEO_SUFFIXES
from common.errors import UserError, refuse_if, some
from common.methods.mmvid.caption_cells import alternatives, caption_columns, caption_rows, columns
from common.methods.mmvid.footage import square
from common.methods.mmvid.prompts import read_input

NO_CAPTION = "a video"  # every video's caption with --video_only
_PATH = r"((video|file|clip|gif)?(path|name|id|key)|video|file|clip|folder)"


class Placement(NamedTuple):
    """What a table's columns `split` and `group` say of a video."""

    side: str | None = None
    group: str | None = None


class Reading(NamedTuple):
    captions: list[list[str]]  # each video's alternatives
    blanks: int  # cells or lines that hold no caption
    unknown: list[str]  # names in a table that are none of the videos
    placements: dict[int, Placement]  # of the videos that a table lists, by their number


def _spellings(path: Path) -> list[tuple[str, str]]:
    """A video's path from strict to loose: as it is, without its suffix, and in any letter case."""
    text = unicodedata.normalize("NFC", os.path.normpath(str(path).replace("\\", "/")))
    stem, suffix = os.path.splitext(text)
    stem = stem if suffix.lower() in VIDEO_SUFFIXES else text
    return [("exact", text), ("stem", stem), ("any case", stem.casefold())]


def _find_columns(
    header: list[str], path_column: str | None, caption_column: str | None, file: str | Path
) -> tuple[list[int], list[int]]:
    """The numbers of the columns of names, and of captions. Either list may be empty."""
    texts = caption_columns(header, caption_column, file)
    if path_column:
        names = [find_column(header, path_column, "--path_column", file)]
        refuse_if(caption_column and names == texts, "--path_column and --caption_column are equal")
        texts = [column for column in texts if column not in names]
    else:
        names = [column for column in columns(header, _PATH) if column not in texts]
    if len(header) == 2 and len(names) + len(texts) == 1:  # one known heading implies the other
        return names or [1 - texts[0]], texts or [1 - names[0]]
    return names, texts


def _placement(side: str, group: str, place: str) -> Placement:
    is_known = side in BLANKS or split_of(side)
    refuse_if(not is_known, f"{place}: the split must be train, val or test, not {side!r}")
    return Placement(split_of(side), None if group in BLANKS else group)


def match_captions(
    file: str | Path,
    videos: Sequence[Path],
    roots: Sequence[Path],
    path_column: str | None = None,
    caption_column: str | None = None,
) -> Reading:
    """Names are relative to the table or to one of `roots`, or bare if only one folder has such a
    video. Rows for one video are alternatives."""
    known = defaultdict(list)  # spelling -> the numbers of the videos that it may mean
    bare = defaultdict(list)  # the same, for names without their folders
    for number, path in enumerate(videos):
        for spelling in _spellings(path):
            known[spelling].append(number)
        for spelling in _spellings(Path(path.name)):
            bare[spelling].append(number)

    def namesakes(tries: list[str]) -> list[int]:
        spellings = (spelling for name in tries for spelling in _spellings(Path(name)))
        return next((bare[spelling] for spelling in spellings if spelling in bare), [])

    def owners(tries: list[str]) -> list[int]:
        places = (root / name for name in tries for root in [Path(file).parent, *roots])
        spellings = (spelling for place in places for spelling in _spellings(place))
        if numbers := next((known[spelling] for spelling in spellings if spelling in known), []):
            return numbers
        numbers = namesakes(tries)
        is_unique = all(videos[number].parent == videos[numbers[0]].parent for number in numbers)
        return numbers if is_unique else []

    (line, header), *rows = caption_rows(file, caption_column)
    names, texts = _find_columns(header, path_column, caption_column, file)
    if len(header) == 2 and not names and not texts:  # there is no header
        rows.insert(0, (line, header))
        names, texts = [0], [1]
    elif not names or not texts:
        flag = "--caption_column" if names else "--path_column"
        wanted = flag if names or texts else "--path_column and --caption_column"
        raise UserError(
            f"{file}, line {line}: expected columns named 'path' and 'caption'. "
            f"Choose among {some(header, 30)} with {wanted}."
        )
    elif not columns(header, _PATH) and owners([header[names[0]]]):  # flags gave column numbers
        rows.insert(0, (line, header))
    others = [column for column in names if column not in columns(header, "id")]
    if others != names and any(owners([cells[i] for i in others if cells[i]]) for _, cells in rows):
        names = others  # a plain id may then count the rows, and match 1.mp4 by chance

    placing = [columns(header, title)[:1] for title in ("split", "group")]
    captions: list[list[str]] = [[] for _ in videos]
    blanks = 0
    unknown = {}  # name -> its split
    placements: dict[int, Placement] = {}
    for line, cells in rows:
        place = f"{file}, line {line}"
        tries = [cells[column] for column in names if cells[column]]
        refuse_if(not tries, f"{place}: the video's name is empty")
        found = [alternatives(cells[column], place) for column in texts]
        blanks += found.count([])
        side, group = (cells[column[0]] if column else "" for column in placing)
        placement = _placement(side, group, place)
        numbers = owners(tries)
        for number in numbers:
            captions[number] += [" ".join(text.split()) for cell in found for text in cell]
            if placements.setdefault(number, placement) != placement:
                raise UserError(f"{place}: an earlier row gives {tries[0]} another split or group")
        if not numbers and not _lies_elsewhere(Path(file).parent / tries[0], roots):
            name = f"{tries[0]} (in several folders)" if namesakes(tries) else tries[0]
            unknown[name] = placement.side
    # One table may serve all splits, and one that has no video here lies in another folder.
    here = {placement.side for placement in placements.values()}
    missing = [name for name, side in unknown.items() if not (side and here) or side in here]
    return Reading(captions, blanks, missing, placements)


def _lies_elsewhere(path: Path, roots: Sequence[Path]) -> bool:
    return os.path.exists(path) and not any(path.is_relative_to(root) for root in roots)


def read_sidecars(files: Sequence[Path | None]) -> Reading:
    """One text file for each video, or None. Each line is an alternative, or a list of them."""
    captions = []
    blanks = 0
    contents = each_file(lambda file: read_lines(file, NOTE_BYTES) if file else [], files)
    for file, lines in zip(files, contents, strict=True):
        if lines[:1] in (["["], ["{"]):  # one JSON value over several lines
            lines = [" ".join(lines)]
        found = [alternatives(line, str(file)) for line in lines]
        is_empty = file is not None and not lines
        blanks += found.count([]) + is_empty
        captions.append([text for line in found for text in line])
    return Reading(captions, blanks, [], {})


class Prompt(NamedTuple):
    text: str
    name: str  # for the files that are made from it
    files: Sequence[Any]  # the control images: paths or, from a program, images too

    def read_images(self, size: int) -> list[Tensor]:
        return [square(read_image(file), size) for file in self.files]


def _prompts(listed: Sequence[tuple[str, Sequence]], args: Namespace, flag: str) -> list[Prompt]:
    """From pairs of a text and its control images, which came from `flag` and are not read yet."""
    if args.video_only:
        log.warn("the model was trained with --video_only, so a prompt only names the files")
    wanted = len(args.controls)
    prompts = []
    for number, (text, files) in enumerate(listed):
        if len(files) != wanted and (files or args.fullvc):
            raise UserError(f"{flag}: {text!r} has {len(files)} images; the model takes {wanted}")
        caption = NO_CAPTION if args.video_only else text
        words = "-".join(re.findall(r"\w+", text.lower()))[:50]
        prompts.append(Prompt(caption, f"{number:04d}_{words}", files))
    bare = [prompt.text for prompt in prompts if not prompt.files]
    if wanted and bare:
        log.warn(f"{len(bare)} prompts are sampled without control images: {some(bare, 3)}")
    return prompts


def prompts_in_memory(
    texts: Sequence[str], controls: Iterable[Any] | None, args: Namespace
) -> list[Prompt]:
    """A program's prompts. `controls` holds for each an image, a list of images, or None."""
    if _is_one_image(controls):
        raise UserError("controls takes a list with an entry for each prompt, as in [one_image]")
    entries = [None] * len(texts) if controls is None else list(controls)
    if len(entries) != len(texts):
        raise UserError(f"controls has {len(entries)} entries, for {len(texts)} prompts")

    listed = []
    for number, (text, entry) in enumerate(zip(texts, entries, strict=True)):
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"prompts[{number}]: expected some text, not {text!r}")
        if entry is None:
            entry = []
        is_several = isinstance(entry, Iterable) and not _is_one_image(entry)
        images = list(entry) if is_several else [entry]
        if not all(map(_is_one_image, images)):
            raise UserError(f"controls[{number}]: expected an image, a path, or a list of them")
        listed.append((text.strip(), images))
    return _prompts(listed, args, "controls")


def _is_one_image(value: object) -> bool:
    is_array = isinstance(value, np.ndarray | Tensor) and value.ndim < 4
    return is_array or isinstance(value, str | os.PathLike | Image.Image)


def read_prompts(args: Namespace) -> list[Prompt]:
    """`--input` is one prompt, a text file with one a line, or a table with the columns prompt,
    control1, control2 and so on. `--control` serves the prompts that have no images.

    This also checks that the images can be read.
    """
    refuse_if(os.path.isfile(args.output), f"--output: {args.output} is a file, not a folder")
    listed = [
        (text, entry.images or args.control) for entry in read_input(args) for text in entry.texts
    ]
    refuse_if(not listed, f"--input: {args.input!r} holds no prompt")
    prompts = _prompts(listed, args, "--control")
    distinct = list(dict.fromkeys(file for prompt in prompts for file in prompt.files))
    for file in distinct[distributed.rank() :: distributed.world_size()]:
        read_image(file)
    return prompts
