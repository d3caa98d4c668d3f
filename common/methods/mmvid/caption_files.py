"""Tables of captions, and files of prompts."""

import csv
import os
import re
import unicodedata
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from common import log
from common.data.images import read_image
from common.data.tables import heading_key, read_lines, read_table
from common.data.video import VIDEO_SUFFIXES
from common.errors import UserError, refuse_if, some
from common.methods.mmvid.footage import square

NO_CAPTION = "a video"  # every video's caption with --video_only
_PATH = r"((video|file|clip|gif)?(path|name|id|key)|video|file|clip|folder)"
_CAPTION = r"(caption|text|prompt|description|sentence|transcript)s?\d*"


def _columns(header: Sequence[str], pattern: str) -> list[int]:
    keys = map(heading_key, header)
    return [number for number, key in enumerate(keys) if re.fullmatch(pattern, key)]


def _spellings(path: Path) -> list[tuple[str, str]]:
    """A video's path from strict to loose: as it is, without its suffix, and in any letter case."""
    text = unicodedata.normalize("NFC", os.path.normpath(str(path).replace("\\", "/")))
    stem, suffix = os.path.splitext(text)
    stem = stem if suffix.lower() in VIDEO_SUFFIXES else text
    return [("exact", text), ("stem", stem), ("any case", stem.casefold())]


def read_caption_table(
    file: str | Path, videos: Sequence[Path], roots: Sequence[Path]
) -> tuple[list[list[str]], list[str]]:
    """Each video's captions, and the names in the table that are none of `videos`.

    Names are relative to the table or to one of `roots`. Rows for one video are alternatives.
    """
    (line, header), *rows = read_table(file)
    names, texts = _columns(header, _PATH), _columns(header, _CAPTION)  # column numbers
    if len(header) == 2 and not names and not texts:  # there is no header
        rows.insert(0, (line, header))
        names, texts = [0], [1]
    elif len(header) == 2 and len(names) + len(texts) == 1:  # one known heading implies the other
        names, texts = names or [1 - texts[0]], texts or [1 - names[0]]
    if not names or not texts:
        raise UserError(f"{file}, line {line}: expected columns named 'path' and 'caption'")

    known = defaultdict(list)  # spelling -> the numbers of the videos that it may mean
    for number, path in enumerate(videos):
        for spelling in _spellings(path):
            known[spelling].append(number)
    captions: list[list[str]] = [[] for _ in videos]
    unknown = []
    for line, cells in rows:
        tries = [cells[column] for column in names if cells[column]]
        refuse_if(not tries, f"{file}, line {line}: the video's name is empty")
        places = (root / name for name in tries for root in [Path(file).parent, *roots])
        spellings = (spelling for place in places for spelling in _spellings(place))
        owners = next((known[spelling] for spelling in spellings if spelling in known), [])
        for number in owners:
            captions[number] += [" ".join(cells[i].split()) for i in texts if cells[i]]
        if not owners:
            unknown.append(tries[0])
    return captions, unknown


class Prompt(NamedTuple):
    text: str
    images: list[Tensor]
    name: str  # for the files that are made from it


def read_prompts(args: Namespace) -> list[Prompt]:
    """`--input` is one prompt, a text file with one a line, or a table with the columns prompt,
    control1, control2 and so on. `--control` serves the prompts that have no images."""
    refuse_if(os.path.isfile(args.output), f"--output: {args.output} is a file, not a folder")
    if args.video_only:
        log.warn("the model was trained with --video_only, so a prompt only names the files")
    wanted = len(args.controls)
    prompts = []
    for number, (text, files) in enumerate(_read_input(args.input)):
        files = files or args.control
        if len(files) != wanted and (files or args.fullvc):
            problem = f"{text!r} has {len(files)} images; the model takes {wanted}"
            raise UserError(f"--control: {problem}")
        images = [square(read_image(file), args.image_size) for file in files]
        words = "-".join(re.findall(r"\w+", text.lower()))[:50]
        caption = NO_CAPTION if args.video_only else text
        prompts.append(Prompt(caption, images, f"{number:04d}_{words}"))
    refuse_if(not prompts, f"--input: {args.input!r} holds no prompt")
    bare = [prompt.text for prompt in prompts if not prompt.images]
    if wanted and bare:
        log.warn(f"{len(bare)} prompts are sampled without control images: {some(bare, 3)}")
    return prompts


def _read_input(text: str) -> list[tuple[str, list[Path]]]:
    suffix = os.path.splitext(text)[1].lower()
    if os.path.isfile(text):
        is_table = suffix in (".csv", ".tsv")
        return _prompt_rows(Path(text)) if is_table else [(line, []) for line in read_lines(text)]
    if suffix in (".txt", ".csv", ".tsv") or (os.sep in text and os.path.isdir(text)):
        raise UserError(f"--input: {text} is not a file. Give a prompt, or a file of prompts.")
    return [(text.strip(), [])] if text.strip() else []


def _prompt_rows(file: Path) -> list[tuple[str, list[Path]]]:
    lines = read_lines(file)
    if lines and _columns(lines[:1], _CAPTION):  # one column, so commas belong to the prompts
        try:
            return [(",".join(cells), []) for cells in csv.reader(lines[1:])]
        except csv.Error as error:
            raise UserError(f"{file}: {error}") from error
    (line, header), *rows = read_table(file)
    texts, controls = _columns(header, _CAPTION), _columns(header, r"(control|image)\d*")
    refuse_if(not texts, f"{file}, line {line}: expected a column named 'prompt'")
    controls.sort(key=lambda column: int(re.sub(r"\D", "", header[column]) or 0))
    prompts = []
    for line, cells in rows:
        text = " ".join(cells[texts[0]].split())
        refuse_if(not text, f"{file}, line {line}: the prompt is empty")
        images = [file.parent / cells[i].replace("\\", "/") for i in controls if cells[i]]
        prompts.append((text, images))
    return prompts
