"""What the reports show: r against chance and in space, two runs side by side, and the images,
tags and phrases that voxels prefer."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nibabel
import numpy as np
import scipy
from PIL import Image
from torch import Tensor

from common import log, report
from common.data import files, label_files, outputs, tables
from common.errors import Unreadable, UserError, refuse_if, some
from common.methods.neural.arrays import reading
from common.methods.neural.data import Stimuli, Subject
from common.methods.neural.scores import SIGNIFICANT, Scores, finite, finite_mean, upper_tail
from common.methods.neural.spaces import Space
from common.run import Run

_Pictures = list[report.Picture]
_SLICES = 12
_SIDE = 96  # of a thumbnail
_FILES = "projection.npy blended_images.npy top_images.csv top_tags.csv top_phrases.csv"
_TAG_COLUMNS = ["tag", "count_in_top", "top_images", "count_in_bank", "bank_images", "p"]
_LISTED = 5  # tags for each voxel or region, at most
_DRAWS = 1999  # random sets of images


def compare_with_chance(run: Run, found: dict[str, Scores], images: float, null: Any) -> None:
    """Give `run` the baselines for the subjects' scores, which come from `images` in all.
    `null` has the mean r of refits with shuffled stimuli, if there are any."""
    r = finite(np.concatenate([own["r"] for own in found.values()]))
    r2 = finite(np.concatenate([own["r2"] for own in found.values()]))
    run.draw_baseline("r2", 0, "each voxel's mean response")
    run.draw_baseline("score", 0, "a constant prediction")
    if not len(r):
        return run.compare("r", math.nan, 0, "a constant prediction")

    # Voxels may share all their noise, so their number does not narrow the luck of the images.
    # An untrained read-out of good features has a large r in each voxel, of either sign.
    per_subject = images / len(found)
    beats_the_mean = np.median(r2) > 0  # in most voxels, which luck hardly does
    lucky_images = 0 if beats_the_mean else 2 / math.sqrt(per_subject - 1)
    lucky_weights = 3 * float(r.std()) / math.sqrt(len(r))
    source = f"chance, for {per_subject:.0f} scored images and {len(r)} voxels"
    chance = min(1, max(lucky_images, lucky_weights))
    if null is not None:
        source = "chance, the 95th percentile with shuffled stimuli"
        chance = float(np.percentile(null, 95))
    run.compare("r", float(r.mean()), chance, source)

    # r ignores scale, so it can stay high while the predictions blow up.
    run.compare("r2 of the median voxel", float(np.median(r2)), -1, "another image's responses")


def plots_of_r(found: Scores, subject: Subject) -> _Pictures:
    """A subject's r in front of chance, and in space."""
    r, shuffled, space = found["r"], found["r_shuffled"], subject.space
    figure = report.figure(5.4, 2)
    axes = figure.subplots(subplot_kw={"xlabel": "held-out r", "ylabel": "voxels"})
    axes.hist(finite(shuffled), 80, range=(-1, 1), histtype="stepfilled", color="silver")
    axes.hist(finite(r), 80, range=(-1, 1), histtype="stepfilled", alpha=0.75)
    caption = f"Distribution of r, with a mean of {finite_mean(r):.3f}. Grey: images shuffled."
    count = f"{(found['q'] <= SIGNIFICANT).sum()} of {len(finite(r))} voxels"
    bound = "A noise ceiling needs repeats, or --noise_ceiling."
    if (ceiling := found.get("ceiling", subject.ceiling)) is not None:
        highest = finite_mean(np.sqrt(ceiling[np.isfinite(r)]))
        axes.axvline(highest, color="black", linestyle="--")
        bound = f"The noise ceiling allows a mean r of {highest:.3f}."
    summary = f"{count} are significant at a false discovery rate of 5%. {bound}"
    log.info(f"{subject.name}: {summary}")
    if layers := [f"{name}: {finite_mean(own):.3f}" for name, own in subject.layer_r.items()]:
        caption += f"\nThe mean r of each layer alone. {', '.join(layers)}"
    volumes = [_slices(r, space)] if space and space.is_volume and len(finite(r)) else []
    return [report.plot(figure, f"{caption}\n{summary}"), *volumes]


def _slices(r: np.ndarray, space: Space) -> report.Picture:
    """Evenly spaced slices through the scored voxels of a volume, side by side."""
    is_placed = space.affine is not None and np.linalg.det(space.affine)
    names = ["right", "anterior", "superior"] if is_placed else ["x", "y", "z"]
    image = nibabel.Nifti2Image(space.spread(r), space.affine if is_placed else np.eye(4))
    image = nibabel.as_closest_canonical(image)
    through = image.shape.index(1) if 1 in image.shape else 2  # a single slice is shown whole
    across, up = (axis for axis in range(3) if axis != through)
    planes = [x for x in image.get_fdata().transpose(through, up, across) if np.isfinite(x).any()]
    step = math.ceil(len(planes) / _SLICES)
    planes = [np.pad(x, 1, constant_values=np.nan) for x in planes[::step]]  # with a grey frame

    limit, sizes = max(float(np.nanmax(np.abs(r))), 0.01), image.header.get_zooms()
    style = {"origin": "lower", "aspect": sizes[up] / sizes[across], "interpolation": "nearest"}
    figure = report.figure(1.5 * len(planes) + 1, 2)
    axes = figure.subplots(subplot_kw={"xticks": [], "yticks": [], "facecolor": "grey"})
    figure.colorbar(axes.imshow(np.hstack(planes), "RdBu_r", vmin=-limit, vmax=limit, **style))
    caption = f"Rightwards is {names[across]}, upwards is {names[up]}, later is {names[through]}."
    return report.plot(figure, f"{caption} Grey has no score.")


def targets_of(regions: dict, r: np.ndarray, usable: np.ndarray, voxels: list[int] | None) -> dict:
    """What gets described, with its usable voxels: each region, and `voxels` or the best eight."""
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
        image = stimuli.read(index, _SIDE)
        width, height = (math.ceil(_SIDE * side / max(image.size)) for side in image.size)
        corner = (column * step + (_SIDE - width) // 2, row * step + (_SIDE - height) // 2)
        sheet.paste(image.resize((width, height)), corner)
    return sheet


def held_out_sheets(subject: Subject, predicted: Any, r: Any, stimuli: Stimuli) -> _Pictures:
    """For each target, the nine scored images with the highest of the `predicted` responses."""
    sheets = []
    for name, voxels in targets_of(subject.regions, r, np.isfinite(r), None).items():
        top = predicted[:, voxels].mean(1).argsort(descending=True)[:9].tolist()
        try:
            sheet = _sheet(stimuli, subject.val.images[top])
            sheets.append(report.Picture(sheet, f"{name}, held-out r {np.mean(r[voxels]):.2f}"))
        except Unreadable as error:  # with --features, nothing else has opened it
            log.warn(f"{name} gets no sheet: {error}")
    return sheets


# ------------------------------------------------------------------------------- --mode compare


def compare(args: Namespace) -> None:
    """Write how much better the run in --checkpoint predicts than the one in --against."""
    first, second = (_read_paired(run, args.scores) for run in (args.checkpoint, args.against))
    problem = f"--checkpoint has the subjects {some(first)}, and --against {some(second)}"
    refuse_if(first.keys() != second.keys(), problem)
    output = Path(args.output)
    outputs.claim([output / "comparison.csv", output / "report.html"])

    rows = [row for name in first for row in _differences(name, first[name], second[name])]
    header = ["subject", "region", "voxels", "r", "r_against", "r_difference", "r_low", "r_high"]
    tables.write_csv(output / "comparison.csv", [*header, "r2_difference", "p"], rows)
    lines = [
        f"{subject} {region}: r {r:.3f} against {other:.3f}, {change:+.3f} (95%: {low:+.3f} to "
        f"{high:+.3f}); r2 {r2:+.3f} (p = {p:.2g})"
        for subject, region, _, r, other, change, low, high, r2, p in rows
    ]
    if any(paired["folds"].any() for paired in first.values()):
        lines.append("With --folds, trust a difference in r only where both runs predict.")
    report.show_reading("Differences by region", lines)
    pictures = [_scatter(name, first[name]["r"], second[name]["r"]) for name in first]
    title = f"{args.checkpoint} against {args.against}"
    report.write_page(output, title, report.section("Each voxel's r", pictures))
    log.info(f"report: {output / 'report.html'}")


def _read_paired(run: str, folder: str) -> dict[str, dict[str, Any]]:
    subjects = {}
    for path in sorted(Path(run, folder).glob("*/paired.npz")):
        with reading(path), np.load(path) as file:
            subjects[path.parent.name] = dict(file)
    advice = f"Give a run folder, after --mode eval --output RUN/{folder}."
    refuse_if(not subjects, f"{Path(run, folder)} holds no paired.npz. {advice}")
    return subjects


def _differences(subject: str, first: dict[str, Any], second: dict[str, Any]) -> list[list[Any]]:
    """A row for each region in which both runs scored the same voxels."""
    for name in ("stimuli", "folds", "blocks"):
        if not np.array_equal(first.get(name, []), second.get(name, [])):
            advice = "Give both the same data, --images, --val_share, --folds and --groups."
            raise UserError(f"the runs scored different {name} of {subject}. {advice}")
    rounding = 1e-4 * np.abs(first["responses"]).max()
    are_alike = np.allclose(first["responses"], second["responses"], rtol=0, atol=rounding)
    problem = f"the runs scored different responses or voxels of {subject}"
    refuse_if(first["r"].shape != second["r"].shape or not are_alike, problem)

    others = list(zip(second["regions"], second["members"], strict=True))
    rows = []
    for own, (region, members) in enumerate(zip(first["regions"], first["members"], strict=True)):
        if (region, members) not in others or not first["sizes"][own]:
            log.warn(f"{region} of {subject} is left out: the runs scored other voxels, or none")
            continue
        other = others.index((region, members))
        r, other_r = first["mean_r"][own], second["mean_r"][other]
        resampled = first["resampled_r"][own] - second["resampled_r"][other]  # [resamples]
        low, high = np.percentile(resampled, [2.5, 97.5])
        gains = second["errors"][other].astype(float) - first["errors"][own]  # [stimuli]
        values = np.round([r, other_r, r - other_r, low, high, gains.mean()], 6).tolist()
        p = sign_flip_p(np.bincount(first["blocks"], gains) if "blocks" in first else gains)
        rows.append([subject, region.removeprefix("region "), first["sizes"][own], *values, p])
    refuse_if(not rows, problem)
    return rows


def _scatter(subject: str, r: np.ndarray, against: np.ndarray) -> report.Picture:
    figure = report.figure(4.4, 4.3)
    axes = figure.subplots(subplot_kw={"xlabel": "r of --against", "ylabel": "r of --checkpoint"})
    axes.scatter(against, r, 8, alpha=0.6 if len(r) < 2000 else 0.1, linewidths=0)
    axes.axline((0, 0), slope=1, color="grey", linewidth=1)
    count = f"{(r > against).sum()} of {len(finite(r + against))} voxels"
    return report.plot(figure, f"{subject}: --checkpoint is higher in {count}")


def sign_flip_p(gains: np.ndarray) -> float:
    """Two-sided. If neither model is better, each gain could as well be a loss: 9,999 draws."""
    rng = np.random.default_rng(0)
    null = np.abs([rng.choice([-1.0, 1.0], (101, len(gains))) @ gains for _ in range(99)])
    return float(upper_tail(abs(gains.sum()), null))


# ----------------------------------------------------------------------------- --mode interpret


class BankTags:
    """`tags` has those of each of the bank's images by its index, unless they are unknown."""

    def __init__(self, tags: dict[int, list[str]]) -> None:
        spellings: dict[str, str] = {}
        self.tags = {
            image: {spellings.setdefault(label_files.tag_key(tag), tag) for tag in own}
            for image, own in sorted(tags.items())
        }
        self.counts = Counter(tag for own in self.tags.values() for tag in own)
        self._tail, self._null_of = cache(scipy.stats.hypergeom.sf), cache(self._null)

    def over_represented(self, images: Sequence[int]) -> list[tuple]:
        """Rows of _TAG_COLUMNS, the surest first. p is the chance that any tag stands out so much
        among as many random images (Westfall and Young's minimum p)."""
        known = [self.tags[image] for image in images if image in self.tags]
        found = []
        for chance, tag, count in sorted(self._chances(known))[:_LISTED]:
            p = (1 + np.count_nonzero(self._null_of(len(known)) <= chance)) / (1 + _DRAWS)
            found.append((tag, count, len(known), self.counts[tag], len(self.tags), p))
        return [row for row in found if row[-1] <= SIGNIFICANT]

    def _chances(self, images: list[set[str]]) -> list[tuple[float, str, int]]:
        """For each tag of these images: the chance of at least its count, the tag and the count."""
        return [
            (self._tail(count - 1, len(self.tags), self.counts[tag], len(images)), tag, count)
            for tag, count in Counter(tag for own in images for tag in own).items()
        ]

    def _null(self, size: int) -> np.ndarray:
        """The least chance of any tag, in each of many random sets of `size` images."""
        rng, bank = np.random.default_rng(0), np.array(list(self.tags.values()))
        draws = (rng.choice(bank, size, replace=False).tolist() for _ in range(_DRAWS))
        return np.array([min(self._chances(drawn), default=[1])[0] for drawn in draws])


def _read_tags(bank: Stimuli, args: Namespace) -> BankTags | None:
    """From --bank_tags, or else from sidecars if there are any."""
    sidecars = (label_files.find_sidecar(path, args.sidecar_suffix) for path in bank.names)
    if not (args.bank_tags or any(map(Path.exists, sidecars))):
        log.info(f"no tags are listed without --bank_tags or {args.sidecar_suffix} sidecars")
        return None
    records = label_files.read_records(args.bank, args.bank_tags, args, ("--bank", "--bank_tags"))
    index_of = {path.resolve(): index for index, path in enumerate(bank.names)}
    tags_of = {Path(x.path).resolve(): list(map(str, x.tags)) for x in records if x.path}
    tags = {index: tags_of[path] for path, index in index_of.items() if path in tags_of}
    refuse_if(not tags, f"--bank_tags: {args.bank_tags} names no image in {args.bank}")
    log.info(f"{len(tags)} of the bank's {len(bank)} images count for tags")
    return BankTags(tags)


class Page:
    """--output, with its report and a folder for each subject. `facts` are a checkpoint's."""

    def __init__(self, bank: Stimuli, args: Namespace) -> None:
        self.bank, self.args, self.output = bank, args, Path(args.output)
        self.tags = _read_tags(bank, args)
        self.sections: dict[str, _Pictures] = {}
        outputs.claim([self.output / "report.html"])  # which refuses a run folder too

    def claim(self, subject: str, facts: dict[str, Any], usable: Tensor) -> dict[str, list[int]]:
        """Before the work, claim the subject's files. Return its targets."""
        problem = "--phrases needs each voxel's q, which published, older and unscored models lack"
        refuse_if(self.args.phrases and "q" not in facts, f"{problem}. Train one until it scores.")
        r = np.asarray(facts.get("r", np.full(len(usable), np.nan)))
        targets = targets_of(facts["regions"], r, usable.cpu().numpy(), self.args.voxels)
        outputs.claim([self.output / subject / name for name in _FILES.split()])
        outputs.claim([self._sheet_path(subject, target) for target in targets])
        return targets

    def _sheet_path(self, subject: str, target: str) -> Path:
        stem = quote(target.replace(" ", "_", 1), safe=" ")  # a label must not become a path
        return self.output / subject / "sheets" / f"{stem}.png"

    def add(self, subject: str, facts: dict, targets: dict, found: list, phrases: dict) -> None:
        """What the script's `project` has `found`: a row for every voxel, then for each target."""
        folder, voxels, tags = self.output / subject, facts["voxels"], self.tags
        blends, counts, top, responses = (values.cpu().numpy() for values in found)
        files.write_array(folder / "projection.npy", blends[:voxels])
        files.write_array(folder / "blended_images.npy", counts[:voxels])

        names = [*(f"voxel {voxel}" for voxel in range(voxels)), *targets]
        row_of = {name: row for row, name in enumerate(names)}  # a voxel can be a target too
        header, images, words = ["target", "rank"], [], {}
        for name, row in row_of.items():
            is_usable = np.isfinite(responses[row, 0])
            for rank, (image, response) in enumerate(zip(top[row], responses[row], strict=True), 1):
                images.append([name, rank, self.bank.names[image] if is_usable else "", response])
            words[name] = tags.over_represented(top[row].tolist()) if tags and is_usable else []
        tables.write_csv(folder / "top_images.csv", [*header, "image", "prediction"], images)
        # These two are written even without rows, or an earlier call's would stay beside the rest.
        table = [[name, rank, *x] for name in words for rank, x in enumerate(words[name], 1)]
        tables.write_csv(folder / "top_tags.csv", [*header, *_TAG_COLUMNS], table)
        listed = {name.removeprefix("voxel "): best for name, best in phrases.items()}
        table = [[name, rank, *x] for name in listed for rank, x in enumerate(listed[name], 1)]
        tables.write_csv(folder / "top_phrases.csv", ["voxel", "rank", "phrase", "score"], table)

        pictures = []
        for name, members in targets.items():
            sheet = _sheet(self.bank, top[row_of[name]])
            with files.write_atomically(self._sheet_path(subject, name)) as path:
                sheet.save(path, "png")
            r = f", held-out r {facts['r'][members].nanmean():.2f}" if "r" in facts else ""
            lines = [name + r, f"its projection blends {counts[row_of[name]]:.1f} images"]
            for tag, in_top, of_top, in_bank, of_bank, _ in words[name]:
                lines.append(f"{tag}: {in_top} of {of_top} (bank: {in_bank} of {of_bank})")
            lines += [f"“{text}” {score:.2f}" for text, score in phrases.get(name, [])[:3]]
            if self.args.phrases and name not in phrases:
                lines.append("no phrases: it is not predicted significantly")
            pictures.append(report.Picture(sheet, "\n".join(lines)))
        self.sections[f"{subject}: the bank's images with the highest predictions"] = pictures

    def write(self) -> None:
        parts = [report.section(*each) for each in self.sections.items()]
        report.write_page(self.output, f"What the voxels prefer in {self.args.bank}", *parts)
        log.info(f"report: {self.output / 'report.html'}")
