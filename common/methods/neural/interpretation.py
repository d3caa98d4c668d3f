"""What voxels and regions prefer: sheets of their top images, and the tags that stand out there."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageOps
from scipy.stats import hypergeom
from torch import Tensor

from common import log
from common.data.arrays import write_array
from common.data.files import write_atomically
from common.data.label_files import find_sidecar, read_records, tag_key
from common.data.outputs import claim
from common.data.tables import write_csv
from common.errors import Unreadable, UserError, refuse_if, some
from common.methods.neural.data import Stimuli
from common.methods.neural.report import plots_of_r
from common.methods.neural.scores import finite_mean, voxel_blocks
from common.methods.neural.splitting import Subject
from common.report import Picture, write_page

_FILES = ("projection.npy", "blended_images.npy", "top_images.csv", "top_tags.csv")
_SIDE = 96  # of a thumbnail
_LISTED = 5  # tags for each voxel or region, at most
_SIGNIFICANT = 0.05
_DRAWS = 1999  # random sets of images
_READING_FLAGS = {"sidecar_suffix", "tag_separator", "path_column", "tag_column", "min_confidence"}


def _targets(regions: dict, r: np.ndarray, usable: np.ndarray, voxels: list[int] | None) -> dict:
    """What gets a sheet, with its usable voxels: each region, and `voxels` or the best eight."""
    voxels = voxels or [voxel for voxel in np.argsort(-r, kind="stable") if usable[voxel]][:8]
    if bad := [voxel for voxel in voxels if not (0 <= voxel < len(r) and usable[voxel])]:
        raise UserError(f"--voxels: {some(bad)} are unusable, or not among the {len(r)}")
    targets = {}
    for region, members in regions.items():
        if kept := [voxel for voxel in members if usable[voxel]]:
            targets[f"region {region}"] = kept
    return targets | {f"voxel {voxel}": [voxel] for voxel in voxels}


def _sheet(stimuli: Stimuli, images: np.ndarray) -> Image.Image:
    """A square of thumbnails, in reading order."""
    step, columns = _SIDE + 2, math.ceil(math.sqrt(len(images)))
    sheet = Image.new("RGB", (columns * step, math.ceil(len(images) / columns) * step), "white")
    for number, index in enumerate(images):
        row, column = divmod(number, columns)
        thumbnail = ImageOps.pad(stimuli.read(index, _SIDE), (_SIDE, _SIDE), color="white")
        sheet.paste(thumbnail, (column * step, row * step))
    return sheet


def held_out_sheets(subject: Subject, predicted: Any, r: Any, stimuli: Stimuli) -> list[Picture]:
    """For each target, the nine scored images with the highest of the `predicted` responses."""
    images, sheets = subject.val.images, []
    for name, voxels in _targets(subject.regions, r, np.isfinite(r), None).items():
        blocks = voxel_blocks(len(images), len(voxels))
        total = sum(predicted[:, voxels[block]].sum(1).cpu().numpy() for block in blocks)
        try:
            sheet = _sheet(stimuli, images[np.argsort(-total)[:9]])
            sheets.append(Picture(sheet, f"{name}, held-out r {finite_mean(r[voxels]):.2f}"))
        except Unreadable as error:  # with --features, nothing else has opened it
            log.warn(f"{name} gets no sheet: {error}")
    return sheets


# ------------------------------------------------ the tags that stand out among the top images


class TagCount(NamedTuple):
    tag: str
    count_in_top: int
    top_images: int
    count_in_bank: int
    bank_images: int
    p: float  # that any tag stands out so much, among as many images drawn at random


class BankTags:
    """`tags` has those of each of the bank's images by its index, unless they are unknown."""

    def __init__(self, tags: dict[int, Sequence[str]]) -> None:
        spellings: dict[str, str] = {}
        self.tags = {
            image: {spellings.setdefault(tag_key(tag), tag) for tag in own}
            for image, own in tags.items()
        }
        self.counts = Counter(tag for own in self.tags.values() for tag in own)
        self._tried = sum(count < len(self.tags) for count in self.counts.values())
        self._nulls: dict[int, np.ndarray] = {}  # by the number of images

    def over_represented(self, images: Sequence[int]) -> list[TagCount]:
        """The tags that are significant, allowing for all that were tried. The surest is first."""
        known = [self.tags[image] for image in images if image in self.tags]
        found = []
        for chance, tag, count in sorted(self._chances(known))[:_LISTED]:
            as_lucky = np.count_nonzero(self._null(len(known)) <= chance)
            # Bonferroni's bound resolves what no draw reaches.
            p = min((1 + as_lucky) / (1 + _DRAWS), chance * self._tried)
            if chance < 1 and p <= _SIGNIFICANT:
                found.append(TagCount(tag, count, len(known), self.counts[tag], len(self.tags), p))
        return found

    def _chances(self, images: list[set[str]]) -> list[tuple[float, str, int]]:
        """For each tag of these images: the chance of at least its count, the tag and the count."""
        counts = Counter(tag for own in images for tag in own)
        return [
            (_chance(count, len(images), self.counts[tag], len(self.tags)), tag, count)
            for tag, count in counts.items()
        ]

    def _null(self, size: int) -> np.ndarray:
        """The least chance of any tag, in random sets of `size` images (Westfall and Young's
        minimum p). Bonferroni's bound alone is far too strict for such small counts."""
        if size not in self._nulls:
            rng = np.random.default_rng(0)
            bank = [self.tags[image] for image in sorted(self.tags)]
            least = []
            for _ in range(_DRAWS):
                drawn = [bank[image] for image in rng.choice(len(bank), size, replace=False)]
                least.append(min((chance for chance, _, _ in self._chances(drawn)), default=1))
            self._nulls[size] = np.array(least)
        return self._nulls[size]


@cache
def _chance(count: int, drawn: int, count_in_bank: int, bank_images: int) -> float:
    return float(hypergeom.sf(count - 1, bank_images, count_in_bank, drawn))


def read_bank_tags(bank: Stimuli, args: Namespace) -> BankTags | None:
    """From --bank_tags, or else from sidecars if there are any."""
    suffix = args.sidecar_suffix
    is_asked = bool(args.bank_tags or _READING_FLAGS & args.given)
    if not is_asked and not any(find_sidecar(path, suffix).exists() for path in bank.names):
        return None
    try:
        records = read_records(args.bank, args.bank_tags, args, flags=("--bank", "--bank_tags"))
    except UserError as error:
        if is_asked:
            raise
        log.warn(f"no words are listed, as the bank's {suffix} files give no tags: {error}")
        return None
    index_of = {path.resolve(): index for index, path in enumerate(bank.names)}
    tags: dict[int, Sequence[str]] = {}
    for record in records:
        if record.path and (path := Path(record.path).resolve()) in index_of:
            tags[index_of[path]] = [str(tag) for tag in record.tags]
    refuse_if(not tags, f"--bank_tags: {args.bank_tags} names no image in {args.bank}")
    log.info(f"{len(tags)} of the bank's {len(bank)} images count for tags")
    return BankTags(tags)


# ---------------------------------------------------------------- the files of --mode interpret


class Page:
    """--output, with its report and a folder for each subject. `facts` are a checkpoint's."""

    def __init__(self, bank: Stimuli, args: Namespace) -> None:
        self.bank, self.args, self.output = bank, args, Path(args.output)
        self.tags = read_bank_tags(bank, args)
        self.sections: dict[str, list[Picture]] = {}
        problem = f"--output: {self.output} is a run folder. Name a new folder, or one in it."
        refuse_if((self.output / "config.yaml").exists(), problem)
        claim([self.output / "report.html"])

    def claim(self, subject: str, facts: dict[str, Any], usable: Tensor) -> dict[str, list[int]]:
        """Before the work, claim the subject's files. Return its targets."""
        r = np.asarray(facts.get("r", np.full(len(usable), np.nan)))
        targets = _targets(facts["regions"], r, usable.cpu().numpy(), self.args.voxels)
        claim([self.output / subject / name for name in _FILES])
        claim([self._sheet_path(subject, target) for target in targets])
        return targets

    def _sheet_path(self, subject: str, target: str) -> Path:
        stem = quote(target.replace(" ", "_", 1), safe=" ")  # a label must not become a path
        return self.output / subject / "sheets" / f"{stem}.png"

    def add(self, subject: str, facts: dict, targets: dict, found: list[Tensor]) -> None:
        """What the script's `project` has `found`: a row for every voxel, then for each target."""
        folder, voxels, tags = self.output / subject, facts["voxels"], self.tags
        blends, counts, top, responses = (values.cpu().numpy() for values in found)
        write_array(folder / "projection.npy", blends[:voxels])
        write_array(folder / "blended_images.npy", counts[:voxels])

        names = [*(f"voxel {voxel}" for voxel in range(voxels)), *targets]
        row_of = {name: row for row, name in enumerate(names)}  # a voxel can be a target too
        images, words = [], {}
        for name, row in row_of.items():
            is_usable = np.isfinite(responses[row, 0])
            for rank, (image, response) in enumerate(zip(top[row], responses[row], strict=True), 1):
                images.append([name, rank, self.bank.names[image] if is_usable else "", response])
            words[name] = tags.over_represented(top[row].tolist()) if tags and is_usable else []
        write_csv(folder / "top_images.csv", ["target", "rank", "image", "prediction"], images)
        if tags:
            table = [[name, rank, *x] for name in words for rank, x in enumerate(words[name], 1)]
            write_csv(folder / "top_tags.csv", ["target", "rank", *TagCount._fields], table)

        has_r = "r" in facts  # a published file has no scores
        pictures = plots_of_r(facts) if has_r else []
        for name, members in targets.items():
            sheet = _sheet(self.bank, top[row_of[name]])
            with write_atomically(self._sheet_path(subject, name)) as path:
                sheet.save(path, "png")
            r = f", held-out r {finite_mean(facts['r'][members].numpy()):.2f}" if has_r else ""
            lines = [name + r, f"its projection blends {counts[row_of[name]]:.1f} images"]
            for tag, in_top, of_top, in_bank, of_bank, _ in words[name]:
                lines.append(f"{tag}: {in_top} of {of_top} (bank: {in_bank} of {of_bank})")
            pictures.append(Picture(sheet, "\n".join(lines)))
        self.sections[f"{subject}: the bank's images with the highest predictions"] = pictures

    def write(self) -> None:
        write_page(self.output, f"What the voxels prefer in {self.args.bank}", self.sections)
        log.info(f"report: {self.output / 'report.html'}")
