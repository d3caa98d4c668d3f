"""Prompts, the files that are made from them, and the export."""

import csv
import functools
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common import checkpoint, log, predictor, resume
from common.data import outputs, splits, tables, video
from common.data.files import output_file, write_atomically
from common.data.fingerprints import digest, of_file, of_weights
from common.data.images import find_white, read_image
from common.errors import refuse_if
from common.methods.mmvid import footage, text
from common.methods.mmvid.data import TEXT_TITLE, visible_cells
from common.methods.mmvid.model import FrozenModels, SavedModel

_BLANKS = tables.BLANKS - {text.EMPTY_PROMPT}
Prompt = tuple[str, list[Any]]  # a text, and its control images or their paths


def read_prompts(args: Namespace) -> list[Prompt]:
    """`--input` is one prompt, a text file with one a line, or a table with the columns prompt,
    control1, control2 and so on. `--control` serves the prompts that have no images."""
    file = Path(args.input)
    is_table = args.input.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".json", ".jsonl"))
    # A run stores the columns of its training table, which say nothing about this one.
    chosen = {name: vars(args)[name] for name in args.given if name.endswith("_column")}
    if not os.path.isfile(file):
        refuse_if(is_table or file.suffix == ".txt", f"--input: {file} is not a file")
        rows: list[Any] = [([args.input.strip()], [])]
    elif is_table or chosen or tables.is_json(file, tables.read_text(file)):
        rows = _table_rows(file, chosen.get("caption_column"), chosen.get("path_column"))
    else:
        rows = [(tables.texts_in(line, str(file), _BLANKS), []) for line in tables.read_lines(file)]
    prompts = [(words, images or args.control) for texts, images in rows for words in texts]
    refuse_if(not (prompts and args.input.strip()), f"--input: {args.input!r} holds no prompt")
    for file in dict.fromkeys(file for _, files in prompts for file in files):
        read_image(file, white=args.white)  # a bad one must fail before anything is written
    return prompts


def _table_rows(file: Path, text_column: str | None, path_column: str | None) -> list[Any]:
    lines, rows = tables.read_lines(file), []
    is_title = [bool(re.fullmatch(f'(?i)"?{TEXT_TITLE}"?[,;]?', line)) for line in lines[:20]]
    if any(is_title):  # of the only column, so commas belong to the prompts
        cells = csv.reader(line.rstrip(",;") + "\n" for line in lines[is_title.index(True) :])
        rows = [(cells.line_num, [",".join(row)]) for row in cells]
    table = tables.Table(file, rows=rows)
    if not table.titled(TEXT_TITLE, r"(control|image)\d*") and (text_column or "1").isdecimal():
        table.lacks_header()
    texts = table.lists(table.choose("--caption_column", text_column, TEXT_TITLE, "value"), _BLANKS)
    columns = table.titled(*(f"(control|image){number}" for number in ["", *range(100)]))
    if path_column:
        columns = [table.choose("--path_column", path_column)]
    images: list[list[Path]] = [[] for _ in texts]
    for column in columns:
        for row, names in enumerate(table.lists(column)):
            refuse_if(names and not texts[row], f"{table.place(row)}: the prompt is empty")
            images[row] += [file.parent / name.replace("\\", "/") for name in names]
    return list(zip(texts, images, strict=True))


def prompts_in_memory(texts: Sequence[str], controls: Iterable[Any] | None) -> list[Prompt]:
    """A program's prompts. `controls` holds for each an image, a list of images, or None."""
    problem = "controls takes a list with an entry for each prompt: an image, a list, or None"
    refuse_if(predictor.is_one_input(controls), problem)
    entries = [None] * len(texts) if controls is None else list(controls)
    refuse_if(len(entries) != len(texts), problem)
    prompts = []
    for number, (words, entry) in enumerate(zip(texts, entries, strict=True)):
        refuse_if(not isinstance(words, str) or not words.strip(), f"prompts[{number}] is no text")
        images = [] if entry is None else [entry] if predictor.is_one_input(entry) else entry
        refuse_if(not isinstance(images, Iterable), problem)
        prompts.append((words.strip(), list(images)))
    return prompts


class Clips:
    """A data set of the clips to make: --n_per_sample for each prompt, as prefixes."""

    def __init__(self, prompts: Sequence[Prompt], model: Any, args: Namespace) -> None:
        self.prompts, self.model, self.args = prompts, model, args
        self.captions = [text.NO_CAPTION if args.video_only else words for words, _ in prompts]
        self.table = Path(args.output, "generated.csv")
        self.white = find_white([image for _, images in prompts for image in images], args.white)
        wanted = len(args.controls)
        for words, images in prompts:
            problem = f"--control: {words!r} has {len(images)} images; the model takes {wanted}"
            refuse_if(len(images) != wanted and (images or args.fullvc), problem)
        if args.video_only:
            log.warn("the model was trained with --video_only, so a prompt only names the files")
        text.warn_of_long_captions(self.captions, model.text, args.text_seq_len)
        kept = args.t_overlap if args.long_mode == "long" else 1
        if args.long_mode and not args.ar and (not args.pc_prob or kept > args.num_targets // 2):
            log.warn(f"--long_mode: training never revealed {kept} whole frames (see --pc_prob)")

    def __len__(self) -> int:
        return len(self.prompts) * self.args.n_per_sample

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args, number = self.args, index // self.args.n_per_sample
        ids = self.model.text.row(self.captions[number], args.text_seq_len)
        sample = {"text": torch.tensor(ids)}
        if args.controls:  # a prompt without images has black ones, which are all hidden
            given = self.prompts[number][1]
            sources = given or [Image.new("RGB", (1, 1))] * len(args.controls)
            images = (read_image(source, white=self.white) for source in sources)
            sample["controls"] = torch.stack([footage.square(x, args.image_size) for x in images])
            rng = np.random.default_rng([args.seed, number])  # alike for all of a prompt's clips
            sample["visible"] = visible_cells(self.model.grid, args, rng, False) & bool(given)
        return sample

    def identity(self) -> Iterator[object]:
        """What the clips depend on, beside the flags and the code."""
        yield from (of_weights(self.model), self.model.text.fingerprint, self.args.batch_size)
        contents = functools.cache(of_file)  # --control gives all prompts the same files
        for words, files in self.prompts:
            yield words, [contents(file) for file in files]

    def files(self, index: int) -> list[Path]:
        number, take = divmod(index, self.args.n_per_sample)
        words = "-".join(re.findall(r"\w+", self.prompts[number][0].lower()))[:50]
        return [self.table.with_name(f"{number:04d}_{words}_{take}.{x}") for x in ("gif", "mp4")]

    def write(self, index: int, clip: np.ndarray) -> str:
        """Write uint8 [T, S, S, 3], and return the fingerprint of its files."""
        gif, mp4 = self.files(index)
        outputs.check_still_ours(self.table)
        self.table.unlink(missing_ok=True)  # it would name new clips by old prompts
        first, *rest = map(Image.fromarray, clip)
        duration = 1000 / self.args.fps
        with write_atomically(gif) as file:
            first.save(file, "gif", save_all=True, append_images=rest, duration=duration, loop=0)
            video.write_video(mp4, clip, self.args.fps)  # in here, so both appear together
        print(gif, flush=True)
        return digest(map(of_file, (gif, mp4)))

    def write_table(self, rows: Iterable[dict[str, Any]]) -> None:
        lines = []
        for row in rows:
            files = self.files(row["index"])
            problem = f"{files[0]} has changed since the job stopped. Delete {self.table}.*.partial"
            refuse_if(row["files"] != digest(map(of_file, files)), f"{problem}, and start again.")
            lines.append([files[0].stem, self.captions[row["index"] // self.args.n_per_sample]])
        tables.write_csv(self.table, ["path", "caption"], lines)


def export_model(saved: SavedModel, args: Namespace) -> None:
    """One safetensors file with the weights as they were saved, the flags, and the vocabulary or
    the language model."""
    path = output_file(args.output, "model.safetensors")
    tensors, about = saved.weights, saved.about
    if saved.has_transformer:
        frozen = FrozenModels(args, saved)
        tensors |= frozen.text.pack() if args.fixed_language_model else {}
        about |= frozen.about
    flags, seen = resume.stored_args(args), splits.seen_by(args.checkpoint)
    checkpoint.save_safetensors(path, tensors, args=flags, about=about, seen=seen)
    log.info(f"wrote {path}")
