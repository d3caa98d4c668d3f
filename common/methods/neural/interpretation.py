"""What voxels and regions prefer: their top images and tags, and BrainSCUBA's projection.

`model` is the script's Encoder, and `facts` are what a checkpoint stores about one subject.
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import hypergeom
from torch import Tensor

from common import distributed, log
from common.data.arrays import write_array
from common.data.files import write_atomically
from common.data.outputs import claim
from common.data.tables import write_csv
from common.data.tags.label_files import Record, read_records
from common.data.tags.sidecars import find_sidecar
from common.data.tags.tag_cells import tag_key
from common.errors import Unreadable, UserError, refuse_if, some
from common.loader import Batch, EvalLoader
from common.methods.neural.checks import checked_read_out
from common.methods.neural.data import Subject
from common.methods.neural.features import cached
from common.methods.neural.report import (
    Scores,
    contact_sheet,
    distributions,
    finite_mean,
    voxel_blocks,
)
from common.methods.neural.ridge import held_out
from common.methods.neural.stimuli import Stimuli
from common.precision import evaluating
from common.report import Picture, write_page

_SUBJECT_FILES = ("projection.npy", "blended_images.npy", "top_images.csv")
TAG_COLUMNS = "target rank tag count_in_top top_images count_in_bank bank_images p".split()
_LISTED = 5  # tags for each voxel or region, at most
_SIGNIFICANT = 0.05
_DRAWS = 1999  # random sets of images
_READING_FLAGS = {"sidecar_suffix", "tag_separator", "path_column", "tag_column", "min_confidence"}


class Targets:
    """The read-outs that get a sheet: each region's mean, and `voxels` or else the best eight."""

    def __init__(
        self, model: Any, subject: str, facts: dict[str, Any], voxels: list[int] | None
    ) -> None:
        weight, bias = model.read_out(subject)  # [voxels, features], [voxels]
        r = facts["r"].numpy() if "r" in facts else np.full(len(bias), np.nan)
        groups = _groups(subject, facts["regions"], r, bias.isfinite().tolist(), voxels)
        self.names = list(groups)
        self.r = [finite_mean(r[group]) for group in groups.values()]
        self.weight = torch.stack([weight[group].mean(0) for group in groups.values()])
        self.bias = torch.stack([bias[group].mean() for group in groups.values()])


def _groups(
    subject: str, regions: dict, r: np.ndarray, usable: list[bool], voxels: list[int] | None
) -> dict[str, list[int]]:
    """Each target's name and usable voxels."""
    voxels = voxels or [voxel for voxel in np.argsort(-r, kind="stable") if usable[voxel]][:8]
    if bad := [voxel for voxel in voxels if not (0 <= voxel < len(r) and usable[voxel])]:
        raise UserError(f"--voxels: {some(bad)} not among {subject}'s {len(r)} or unusable")
    groups = {}
    for region, members in regions.items():
        if kept := [voxel for voxel in members if usable[voxel]]:
            groups[f"region {region}"] = kept
    return groups | {f"voxel {voxel}": [voxel] for voxel in voxels}


def _sheet(name: str, r: float, images: np.ndarray, stimuli: Stimuli) -> Picture:
    sheet = contact_sheet([stimuli.read(image) for image in images])
    return Picture(sheet, name if np.isnan(r) else f"{name}, held-out r {r:.2f}")


def held_out_sheets(
    model: Any, subject: Subject, scores: Scores, stimuli: Stimuli, features: Tensor
) -> list[Picture]:
    """For each target, the nine scored images with the highest predictions, by any model."""
    val = subject.val.readable(features)
    predicted = held_out(model, subject, features)  # [images, voxels]
    blocks = voxel_blocks(torch.from_numpy(val.responses))
    r = scores["r"]
    usable = model.usable[model.columns[subject.name]].tolist()
    sheets = []
    for name, voxels in _groups(subject.name, subject.regions, r, usable, None).items():
        total = sum(predicted[:, voxels[block]].sum(1) for block in blocks if voxels[block])
        top = torch.as_tensor(total).topk(min(9, len(val.images))).indices.cpu().numpy()
        try:
            sheets.append(_sheet(name, finite_mean(r[voxels]), val.images[top], stimuli))
        except Unreadable as error:  # with --features, nothing else has opened it
            log.warn(f"{name} gets no sheet: {error}")
    return sheets


class Projection:
    """For each row of `weight`, a softmax blend of a bank's embeddings, and the bank's top images.

    The bank passes through in batches of any size. An image counts by exp(logit - peak), where the
    peak is the largest logit so far. The sums are rescaled when a larger one comes.
    """

    def __init__(self, weight: Tensor, bias: Tensor, width: int, scale: float, top: int) -> None:
        rows = len(weight)
        self.weight, self.bias = weight, bias
        self.scale = scale
        self.top = top
        self.norm = weight.norm(dim=1, keepdim=True)  # weights of 0 prefer nothing, and give NaN
        self.peak = weight.new_full((rows, 1), -torch.inf)
        self.mass = weight.new_zeros(rows, 1)  # the sum of exp(logit - peak)
        self.square_mass = weight.new_zeros(rows, 1)  # the sum of its squares
        self.length = weight.new_zeros(rows, 1)  # the weighted sum of the embeddings' lengths
        self.direction = weight.new_zeros(rows, width)  # the weighted sum of their directions
        self.top_responses = weight.new_empty(rows, 0)
        self.top_images = self.top_responses.long()

    def add(self, features: Tensor, embeddings: Tensor, images: Tensor) -> None:
        """`features` are what the weights apply to, and the raw `embeddings` are blended."""
        products = self.weight @ features.T  # [rows, images]
        logits = self.scale * products / self.norm  # scaled cosines, as features have length 1
        peak = torch.maximum(self.peak, logits.amax(1, keepdim=True))  # [rows, 1]
        shares = (logits - peak).exp()  # [rows, images]
        rescale = (self.peak - peak).exp()  # [rows, 1]
        self.peak = peak
        self.mass = rescale * self.mass + shares.sum(1, keepdim=True)
        self.square_mass = rescale**2 * self.square_mass + shares.square().sum(1, keepdim=True)
        self.length = rescale * self.length + shares @ embeddings.norm(dim=1, keepdim=True)
        self.direction.mul_(rescale).addmm_(shares, F.normalize(embeddings, dim=1))

        # The new top images are the best of the old ones and this batch.
        responses = torch.cat([self.top_responses, products + self.bias[:, None]], dim=1)
        images = torch.cat([self.top_images, images.expand_as(products)], dim=1)
        self.top_responses, places = responses.topk(min(self.top, responses.shape[1]), dim=1)
        self.top_images = images.gather(1, places)  # [rows, top]

    def result(self) -> tuple[Tensor, Tensor]:
        """The blends, whose length and direction are averaged separately, and the effective number
        of images in each."""
        blends = self.length / self.mass * F.normalize(self.direction, dim=1)  # [rows, width]
        return blends, (self.mass**2 / self.square_mass)[:, 0]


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
    suffix = "." + args.sidecar_suffix.lstrip(".")
    is_asked = bool(args.bank_tags or _READING_FLAGS & args.given)
    if not is_asked and not any(find_sidecar(path, suffix).exists() for path in bank.names):
        log.info("the bank has no tags. For words as well as pictures, give --bank_tags.")
        return None

    try:
        records = _read_records(suffix, args)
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
    if len(tags) < len(bank):
        log.warn(
            f"only {len(tags)} of the bank's {len(bank)} images are listed, and count for tags"
        )
    return BankTags(tags)


def _read_records(suffix: str, args: Namespace) -> list[Record]:
    return read_records(
        args.bank,
        args.bank_tags,
        flags=("--bank", "--bank_tags"),
        sidecar_suffix=suffix,
        separator=args.tag_separator,
        path_column=args.path_column,
        tag_columns=args.tag_column or (),
        min_confidence=args.min_confidence,
    )


# ---------------------------------------------------------------------------- --mode interpret


def write_preferences(
    model: Any,
    subjects: dict[str, Any],
    bank: Stimuli,
    loader: EvalLoader,
    args: Namespace,
    tags: BankTags | None,
) -> None:
    """Pass the bank's images, from `loader`, through the model once, and fill --output."""
    output = Path(args.output)
    if (output / "config.yaml").exists():
        raise UserError(f"--output: {output} is a run folder. Name a new folder, or one in it.")
    targets = {name: Targets(model, name, facts, args.voxels) for name, facts in subjects.items()}
    paths = [output / "report.html"]
    for name in subjects:
        paths += [output / name / file for file in _SUBJECT_FILES]
        paths += [output / name / "top_tags.csv"] if tags else []
        paths += [_sheet_path(output / name, target) for target in targets[name].names]
    claim(paths)

    # A subject's projection has a row for every voxel, and then one for each target.
    width = model.tower.embedding_width
    projections = {}
    for name in subjects:
        weight, bias = checked_read_out(model, name)
        weight = torch.cat([weight, targets[name].weight])
        bias = torch.cat([bias, targets[name].bias])
        projections[name] = Projection(weight, bias, width, args.logit_scale, args.top)

    for features, embeddings, images in _encode_bank(model.tower, bank, loader, args):
        for projection in projections.values():
            projection.add(features, embeddings, images)

    sections = {"Distribution of r": distributions(subjects)}
    for name, projection in projections.items():
        sheets = _write_subject(output / name, projection, targets[name], bank, tags)
        sections[f"{name}: the bank's images with the highest predictions"] = sheets
    sections = {title: section for title, section in sections.items() if section}
    write_page(output, f"What the voxels prefer in {args.bank}", sections)
    log.info(f"report: {output / 'report.html'}")


def _encode_bank(
    tower: Any, bank: Stimuli, loader: EvalLoader, args: Namespace
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batches of features, raw embeddings and indices. The cache keeps what is finished."""

    def compute(batch: Batch) -> Tensor:
        with evaluating(tower, args):
            parts = tower.parts(tower.normalise(batch["image"]))  # the embedding comes first
        return torch.cat([tower.join(parts), parts[0]], dim=1)

    widths = [tower.width, tower.embedding_width]
    rows = cached(compute, sum(widths), tower, loader, bank.hashes())
    device = distributed.device()
    for images in torch.from_numpy(np.flatnonzero(rows.has_row)).split(loader.batch_size):
        features, embeddings = rows.floats(images.tolist()).to(device).split(widths, dim=1)
        yield features.contiguous(), embeddings.contiguous(), images.to(device)


def _sheet_path(folder: Path, target: str) -> Path:
    stem = quote(target.replace(" ", "_", 1), safe=" ")  # a label must not become a path
    return folder / "sheets" / f"{stem}.png"


def _write_subject(
    folder: Path,
    projection: Projection,
    targets: Targets,
    bank: Stimuli,
    tags: BankTags | None,
) -> list[Picture]:
    """Write one subject's arrays, table and sheets, and return the sheets."""
    voxels = len(projection.weight) - len(targets.names)
    blends, counts = (values.cpu().numpy() for values in projection.result())
    write_array(folder / "projection.npy", blends[:voxels])
    write_array(folder / "blended_images.npy", counts[:voxels])

    top = projection.top_images.cpu().numpy()  # [voxels + targets, top]
    responses = projection.top_responses.cpu().numpy()
    names = [f"voxel {voxel}" for voxel in range(voxels)] + targets.names
    row_of = {name: row for row, name in enumerate(names)}  # a voxel can be a target too
    table = []
    for name, row in row_of.items():
        for rank, (image, response) in enumerate(zip(top[row], responses[row], strict=True), 1):
            table.append([name, rank, bank.names[image] if np.isfinite(response) else "", response])
    write_csv(folder / "top_images.csv", ["target", "rank", "image", "prediction"], table)

    words = {}
    if tags:
        ranked = {name: row for name, row in row_of.items() if np.isfinite(responses[row, 0])}
        words = {name: tags.over_represented(top[row].tolist()) for name, row in ranked.items()}
        table = [[name, rank, *each] for name in words for rank, each in enumerate(words[name], 1)]
        write_csv(folder / "top_tags.csv", TAG_COLUMNS, table)

    sheets = [
        _sheet(*each, bank) for each in zip(targets.names, targets.r, top[voxels:], strict=True)
    ]
    for name, picture, count in zip(targets.names, sheets, counts[voxels:], strict=True):
        picture.caption += f"\nits projection blends {count:.1f} images"
        for tag, in_top, top_images, in_bank, bank_images, _ in words.get(name, []):
            picture.caption += (
                f"\n{tag}: {in_top} of {top_images} (bank: {in_bank} of {bank_images})"
            )
        with write_atomically(_sheet_path(folder, name)) as path:
            assert isinstance(picture.image, Image.Image)
            picture.image.save(path, "png")
    return sheets
