"""What the reports show: r against chance and in space, two runs side by side, and the images,
tags and phrases that voxels prefer."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import cache
from html import escape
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
from common.launch import command_line
from common.methods.neural import arrays, scores, spaces
from common.methods.neural.data import Stimuli, Study
from common.methods.neural.scores import SIGNIFICANT, Assessment, finite, finite_mean
from common.run import Run

_Pictures = list[report.Picture]
_SLICES = 12
_SIDE = 96  # of a thumbnail
_FILES = "projection.npy blended_images.npy top_images.csv top_tags.csv top_phrases.csv"
_TAG_COLUMNS = ["tag", "count_in_top", "top_images", "count_in_bank", "bank_images", "p"]
_LISTED = 5  # tags for each voxel or region, at most
_VERDICT = "{subject}: r is {r:.3f} against {r_against:.3f}, a difference of {r_difference:+.3f} "
_VERDICT += "({r_low:+.3f} to {r_high:+.3f}). r2 differs by {r2_difference:+.3f} (p = {p:.2g})."
_DRAWS = 1999  # random sets of images


def model_in_words(tower: Any, args: Namespace) -> str:
    fit = "Ridge regression" if args.solver == "ridge" else "A linear read-out, trained by AdamW,"
    backbone = f"a frozen{'' if args.pretrained else ', untrained'} {args.backbone}"
    parts = f"{backbone} at {args.image_size} pixels ({some(['embedding', *tower.layers], 9)})"
    return f"{fit} on {tower.width:,} features from {args.features or parts}"


def suggest_next(run: Run, study: Study) -> None:
    if not run.test_due:  # it stopped early, or had ended before
        return
    aim, mode, bank = "to save the weights alone", "export", []
    if study.root and study.features is None:
        aim, mode, bank = "to see what voxels prefer", "interpret", ["--bank", study.root]
    given = ["--checkpoint", run.folder, *bank, "--output", run.folder / mode]
    log.info(f"{aim}: {command_line('--mode', mode, *given)}")


def compare_with_chance(run: Run, found: list[Assessment], metrics: dict, null: Any) -> None:
    """Give `run` the baselines. `null` has the mean r of refits with shuffled stimuli, if any."""
    r, r2 = (finite(np.hstack([own.voxels[name] for own in found])) for name in ("r", "r2"))
    if not len(r):
        return run.compare("r", math.nan, 0, "a constant prediction")

    # Luck is in the stimuli, as the interval shows, and in the weights: an untrained read-out of
    # good features has a large r in each voxel, of either sign.
    luck = max(metrics["r"] - metrics["r_low"], 3 * r.std() / math.sqrt(len(r)))
    run.compare("r", metrics["r"], luck if null is None else np.percentile(null, 95), "chance")
    # r ignores scale, so it can stay high while the predictions blow up.
    run.compare("r2 of the median voxel", float(np.median(r2)), -1, "another image's responses")
    run.draw_baseline("r", metrics["r_shuffled"], "shuffled stimuli")
    run.draw_baseline("r2", 0, "each voxel's mean response")
    run.draw_baseline("score", 0, "a constant prediction")


def show(run: Run, found: Assessment, study: Study) -> None:
    """A subject's pictures, and its table of regions."""
    subject, r, sheets = found.subject, found.voxels["r"], []
    targets = targets_of(subject.regions, r, np.isfinite(r), None) if study.has_images else {}
    for name, voxels in targets.items():
        top = found.predicted[:, voxels].mean(1).argsort(descending=True)[:9].tolist()
        try:
            sheet = _sheet(study.stimuli, subject.val.images[top])
            sheets.append(report.Picture(sheet, f"{name}, held-out r {np.mean(r[voxels]):.2f}"))
        except Unreadable as error:  # with --features, nothing else has opened it
            log.warn_once("sheet", f"{name} gets no sheet: {error}")
    if sheets:
        title = f"{subject.name}: the held-out images with the highest predictions"
        run.show(title, sheets, folded=len(sheets) > 24 or len(study.subjects) > 1)
    if run.test_due:  # the last evaluation; plots are slow to draw
        run.show(f"{subject.name}: each voxel's r", _plots_of_r(found))
    if subject.regions:
        rows = [{key: row[key] for key in row if "median" not in key} for row in found.regions]
        run.show_table(f"{subject.name}: regions", rows)


def _plots_of_r(found: Assessment) -> _Pictures:
    """A subject's r in front of chance, and in space."""
    subject, whole = found.subject, found.regions[0]
    r, shuffled, space = found.voxels["r"], found.voxels["r_shuffled"], subject.space
    figure = report.figure(5.4, 2)
    axes = figure.subplots(subplot_kw={"xlabel": "held-out r", "ylabel": "voxels"})
    axes.hist(finite(shuffled), 80, range=(-1, 1), histtype="stepfilled", color="silver")
    axes.hist(finite(r), 80, range=(-1, 1), histtype="stepfilled", alpha=0.75)
    caption = f"Distribution of r, with a mean of {finite_mean(r):.3f}. Grey: stimuli shuffled."
    count = f"{whole['significant']} of {whole['scored']} voxels"
    bound = "A noise ceiling needs repeats, or --noise_ceiling."
    if (ceiling := found.voxels.get("ceiling", subject.ceiling)) is not None:
        highest = finite_mean(np.sqrt(ceiling[np.isfinite(r)]))
        axes.axvline(highest, color="black", linestyle="--")
        bound = f"The noise ceiling allows a mean r of {highest:.3f}."
    summary = f"{count} are significant at a false discovery rate of 5%. {bound}"
    log.info(f"{subject.name}: {summary}")
    if layers := [f"{name}: {finite_mean(own):.3f}" for name, own in subject.layer_r.items()]:
        caption += f"\nThe mean r of each layer alone. {', '.join(layers)}"
    volumes = [_slices(r, space)] if space and space.is_volume and len(finite(r)) else []
    return [report.plot(figure, f"{caption}\n{summary}"), *volumes]


def _slices(r: np.ndarray, space: spaces.Space) -> report.Picture:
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


# ------------------------------------------------------------------------------- --mode compare


def compare(args: Namespace) -> None:
    """Write how much better the run in --checkpoint predicts than the one in --against."""
    first, second = (_read_paired(run, args.scores) for run in (args.checkpoint, args.against))
    problem = f"--checkpoint has the subjects {some(first)}, and --against {some(second)}"
    refuse_if(first.keys() != second.keys(), problem)
    output = Path(args.output)
    outputs.claim([output / "comparison.csv", output / "report.html"])

    rows = [row for name in first for row in _differences(name, first[name], second[name])]
    scores.write_table(output / "comparison.csv", rows)
    lines = [_VERDICT.format(**row) for row in rows if row["region"] == "all"]
    if any(paired["folds"].any() for paired in first.values()):
        lines.append("With folds, trust a difference in r only where both runs predict.")
    log.info("\n".join(lines))
    pictures = [_scatter(name, first[name]["r"], second[name]["r"]) for name in first]
    parts = [report.section("Each voxel's r", pictures), report.table("Regions", rows)]
    _write_page(output, f"{args.checkpoint} against {args.against}", lines, parts)


def _write_page(output: Path, title: str, opening: list[str], parts: list[str]) -> None:
    report.write_page(output, title, *(f"<p>{escape(line)}</p>" for line in opening), *parts)
    log.info(f"report: {output / 'report.html'}")


def _read_paired(run: str, folder: str) -> dict[str, dict[str, Any]]:
    subjects = {}
    for path in sorted(Path(run, folder).glob("*/paired.npz")):
        with arrays.reading(path), np.load(path) as file:
            subjects[path.parent.name] = dict(file)
    advice = f"Give a run folder, after --mode eval --output RUN/{folder}."
    refuse_if(not subjects, f"{Path(run, folder)} holds no paired.npz. {advice}")
    return subjects


def _differences(subject: str, first: dict[str, Any], second: dict[str, Any]) -> list[dict]:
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
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
        gains = second["errors"][other].astype(float) - first["errors"][own]  # [stimuli]
        p = sign_flip_p(np.bincount(first["blocks"], gains) if "blocks" in first else gains)
        row = {"subject": subject, "region": region.removeprefix("region ")}
        row |= {"voxels": first["sizes"][own], "r": r, "r_against": other_r}
        row |= {"r_difference": r - other_r, "r_low": low, "r_high": high}
        rows.append(row | {"r2_difference": gains.mean(), "p": p})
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
    return float(scores.upper_tail(abs(gains.sum()), null))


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
        self.sections: list[str] = []
        self.earlier: set[Path] = set()  # the sheets of another call
        outputs.claim([self.output / "report.html"])  # which refuses a run folder too

    def claim(self, subject: str, facts: dict[str, Any], usable: Tensor) -> dict[str, list[int]]:
        """Before the work, claim the subject's files. Return its targets."""
        problem = "--phrases needs each voxel's q, which published, older and unscored models lack"
        refuse_if(self.args.phrases and "q" not in facts, f"{problem}. Train one until it scores.")
        r = np.asarray(facts.get("r", np.full(len(usable), np.nan)))
        targets = targets_of(facts["regions"], r, usable.cpu().numpy(), self.args.voxels)
        folder, sheets = self.output / subject, {self._sheet_path(subject, x) for x in targets}
        self.earlier |= {*folder.glob("sheets/region_*.png"), *folder.glob("sheets/voxel_*.png")}
        self.earlier -= sheets
        outputs.claim([*(folder / name for name in _FILES.split()), *sheets, *self.earlier])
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
            lines = [name + r]
            for tag, in_top, of_top, in_bank, of_bank, _ in words[name]:
                lines.append(f"{tag}: {in_top} of {of_top} (bank: {in_bank} of {of_bank})")
            lines += [f"“{text}” {score:.2f}" for text, score in phrases.get(name, [])[:3]]
            if self.args.phrases and name not in phrases:
                lines.append("no phrases: it is not predicted significantly")
            pictures.append(report.Picture(sheet, "\n".join(lines)))
        self.sections.append(report.section(subject, pictures))

    def write(self) -> None:
        opening = f"Each sheet has the {self.args.top} of these {len(self.bank):,} images with the "
        opening += "highest predicted response. Trust it only if its held-out r is well above 0."
        _write_page(self.output, f"Preferences in {self.args.bank}", [opening], self.sections)
        for path in self.earlier:
            outputs.check_still_ours(path)
            path.unlink()
