"""What the reports show: r against chance and in space, two runs side by side, and the images,
tags and phrases that voxels prefer."""

import math
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from functools import cache
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nibabel
import numpy as np
import scipy
from PIL import Image, ImageOps

from common import launch, log, report
from common.data import files, label_files, outputs, tables
from common.errors import Unreadable, UserError, refuse_if, some
from common.methods.neural import data, matrices, scores
from common.run import Run

_SIDE = 96  # of a thumbnail
_FILES = "projection.npy blended_images.npy top_images.csv top_tags.csv top_phrases.csv"
_TAG_COLUMNS = ["tag", "count_in_top", "top_images", "count_in_bank", "bank_images", "p"]
_VERDICT = "{subject}: r is {r:.3f} against {r_against:.3f}, a difference of {r_difference:+.3f} "
_VERDICT += "({r_low:+.3f} to {r_high:+.3f}). r2 differs by {r2_difference:+.3f} (p = {p:.2g})."
_DRAWS = 1999  # random sets of images


def model_in_words(tower: Any, args: Namespace) -> str:
    fit = "Ridge regression" if args.solver == "ridge" else "A linear read-out, trained by AdamW,"
    backbone = f"a frozen{'' if args.pretrained else ', untrained'} {args.backbone}"
    parts = f"{backbone} at {args.image_size} pixels ({some(['embedding', *tower.layers], 9)})"
    return f"{fit} on {tower.width:,} features from {args.features or parts}"


def suggest_next(run: Run, study: data.Study) -> None:
    aim, mode, bank = "to save the weights alone", "export", []
    if study.root and study.features is None:
        aim, mode, bank = "to see what voxels prefer", "interpret", ["--bank", study.root]
    given = ["--checkpoint", run.folder, *bank, "--output", run.folder / mode]
    if run.has_learned:
        log.info(f"{aim}: {launch.command_line('--mode', mode, *given)}")


def compare_with_chance(run: Run, found: list[scores.Assessment], metrics: dict, null: Any) -> None:
    """Give `run` the baselines. `null` has the mean r of refits with shuffled stimuli, if any."""
    r, r2 = (scores.finite(np.hstack([own.voxels[name] for own in found])) for name in ("r", "r2"))
    if not len(r):
        return run.compare("r", math.nan, 0, "a constant prediction")

    # Unless most voxels beat their mean, r may be luck in the stimuli, however many voxels agree.
    luck = 0 if np.median(r2) > 0 else 2 / math.sqrt(metrics["images"] / len(found) - 1)
    # An untrained read-out of good features has a large r in each voxel, of either sign.
    luck = min(1, max(luck, 3 * r.std() / math.sqrt(len(r))))
    luck = luck if null is None else np.percentile(null, 95)
    run.compare("r", metrics["r"], luck, "a lucky fit to noise")
    # r ignores scale, so it can stay high while the predictions blow up.
    run.compare("r2 of the median voxel", float(np.median(r2)), -1, "another image's responses")
    run.draw_baseline("r2", 0, "each voxel's mean response")
    run.draw_baseline("score", 0, "a constant prediction")


def show(run: Run, found: scores.Assessment, study: data.Study) -> None:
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
        run.show_table(f"{subject.name}: regions", found.regions)


def _plots_of_r(found: scores.Assessment) -> list[report.Picture]:
    """A subject's r in front of chance, and in space."""
    subject, whole, r = found.subject, found.regions[0], found.voxels["r"]
    figure = report.figure(6.4, 2)
    axes = figure.add_subplot(xlabel="held-out r", ylabel="voxels")
    axes.hist(scores.finite(found.voxels["r_shuffled"]), 80, (-1, 1), color="silver")
    axes.hist(scores.finite(r), 80, (-1, 1), alpha=0.75)
    summary = f"{whole['significant']} of {whole['scored']} voxels are significant at 5% FDR."
    if (ceiling := found.voxels.get("ceiling", subject.ceiling)) is not None:
        highest = scores.finite_mean(np.sqrt(ceiling[np.isfinite(r)]))
        axes.axvline(highest, color="black", linestyle="--")
        summary += f" The noise ceiling allows a mean r of {highest:.3f}."
    log.info(f"{subject.name}: {summary}")
    caption = f"Distribution of r, and in grey with the stimuli shuffled.\n{summary}"
    if layers := [f"{name}: {scores.finite_mean(x):.3f}" for name, x in subject.layer_r.items()]:
        caption += f"\nThe mean r of each layer alone. {', '.join(layers)}"
    is_volume = subject.space and subject.space.is_volume and whole["scored"]
    return [report.plot(figure, caption), *([_brain(r, subject.space)] if is_volume else [])]


def _brain(r: np.ndarray, space: Any) -> report.Picture:
    """A volume from three sides, as a glass brain shows it."""
    is_placed = space.affine is not None and np.linalg.det(space.affine)
    names = ["right", "anterior", "superior"] if is_placed else ["x", "y", "z"]
    image = nibabel.Nifti2Image(space.spread(r), space.affine if is_placed else np.eye(4))
    image, figure = nibabel.as_closest_canonical(image), report.figure(7.2, 2.4)
    sizes, colours = image.header.get_zooms(), {"vmin": 0, "vmax": max(np.nanmax(r), 0.01)}
    for axes, (x, y) in zip(figure.subplots(1, 3), [(1, 2), (0, 2), (0, 1)], strict=True):
        highest = np.fmax.reduce(image.get_fdata(), axis=3 - x - y).T
        shown = axes.imshow(highest, origin="lower", aspect=sizes[y] / sizes[x], **colours)
        axes.set(xlabel=f"{names[x]} →", ylabel=f"{names[y]} →", xticks=[], yticks=[])
    figure.colorbar(shown)
    return report.plot(figure, "The highest r along each line of sight. White has no score.")


def targets_of(regions: dict, r: np.ndarray, usable: np.ndarray, voxels: list[int] | None) -> dict:
    """What gets described, with its usable voxels: each region, and `voxels` or the best eight."""
    voxels = voxels or [voxel for voxel in np.argsort(-r, kind="stable") if usable[voxel]][:8]
    if bad := [voxel for voxel in voxels if not (0 <= voxel < len(r) and usable[voxel])]:
        raise UserError(f"--voxels: {some(bad)} are unusable, or not among the {len(r)}")
    kept = {name: [voxel for voxel in regions[name] if usable[voxel]] for name in regions}
    targets = {f"region {name}": members for name, members in kept.items() if members}
    return targets | {f"voxel {voxel}": [voxel] for voxel in voxels}


def _sheet(stimuli: data.Stimuli, images: np.ndarray) -> Image.Image:
    """A square of thumbnails, in reading order."""
    step, columns = _SIDE + 2, math.ceil(math.sqrt(len(images)))
    sheet = Image.new("RGB", (columns * step, math.ceil(len(images) / columns) * step), "white")
    for number, index in enumerate(images):
        square = ImageOps.fit(stimuli.read(index, _SIDE), (_SIDE, _SIDE))
        sheet.paste(square, (number % columns * step, number // columns * step))
    return sheet


# ------------------------------------------------------------------------------- --mode compare


def compare(args: Namespace) -> None:
    """Write how much better the run in --checkpoint predicts than the one in --against."""
    first, second = (_read_paired(run, args.scores) for run in (args.checkpoint, args.against))
    refuse_if(list(first) != list(second), f"the runs' subjects differ: {[*first]}, {[*second]}")
    output = Path(args.output)
    outputs.claim([output / "comparison.csv", output / "report.html"])

    rows = [row for name in first for row in _differences(name, first[name], second[name])]
    scores.write_table(output / "comparison.csv", rows)
    wholes = [row for row in rows if row["region"] == "all"]
    lines = [_VERDICT.format(**row).replace("+nan to +nan", "no interval") for row in wholes]
    lines.append("Trust a difference in r only where both runs predict better than chance.")
    log.info("\n".join(lines))
    pictures = []
    for name in first:
        r, against, figure = first[name]["r"], second[name]["r"], report.figure(4.4, 4.3)
        axes = figure.add_subplot(xlabel="r of --against", ylabel="r of --checkpoint")
        axes.scatter(against, r, 8, alpha=0.6 if len(r) < 2000 else 0.1, linewidths=0)
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        pictures.append(report.plot(figure, f"{name}: r is higher in {(r > against).sum()} voxels"))
    parts = [report.section("Each voxel's r", pictures), report.table("Regions", rows)]
    _write_page(output, f"{args.checkpoint} against {args.against}", lines, parts)


def _write_page(output: Path, title: str, opening: list[str], parts: list[str]) -> None:
    report.write_page(output, title, *(f"<p>{escape(line)}</p>" for line in opening), *parts)
    log.info(f"report: {output / 'report.html'}")


def _read_paired(run: str, folder: str) -> dict[str, dict[str, Any]]:
    subjects = {}
    for path in sorted(Path(run, folder).glob("*/paired.npz")):
        with matrices.reading(path), np.load(path) as file:
            subjects[path.parent.name] = dict(file)
    refuse_if(not subjects, f"{run} has no scores: give --mode eval --output {Path(run, folder)}")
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

    regions, others = (list(zip(x["regions"], x["members"], strict=True)) for x in (first, second))
    has_folds = first["folds"].any()
    widening = scores.FOLD_SPREAD if has_folds else 1
    rows = []
    for own, (region, members) in enumerate(regions):
        if (region, members) not in others or not first["sizes"][own]:
            log.warn(f"{region} of {subject} is left out: the runs scored other voxels, or none")
            continue
        other = others.index((region, members))
        r, other_r = first["mean_r"][own], second["mean_r"][other]
        resampled = first["resampled_r"][own] - second["resampled_r"][other]  # [resamples]
        low, high = scores.interval(r - other_r, resampled, has_folds, limit=2).tolist()
        gains = second["errors"][other].astype(float) - first["errors"][own]  # [stimuli]
        block_gains = np.bincount(first["blocks"], gains) if "blocks" in first else gains
        row = {"subject": subject, "region": region.removeprefix("region ")}
        row |= {"voxels": first["sizes"][own], "r": r, "r_against": other_r}
        row |= {"r_difference": r - other_r, "r_low": low, "r_high": high}
        rows.append(row | {"r2_difference": gains.mean(), "p": sign_flip_p(block_gains, widening)})
    refuse_if(not rows, problem)
    return rows


def sign_flip_p(gains: np.ndarray, widening: float = 1) -> float:
    """Two-sided. If neither model is better, each gain could as well be a loss: 9,999 draws.
    `widening` divides the t statistic, so a few blocks that all agree can still be significant."""
    rng = np.random.default_rng(0)
    null = np.abs([rng.choice([-1.0, 1.0], (101, len(gains))) @ gains for _ in range(99)])
    widened_square = gains.mean() ** 2 + widening**2 * gains.var()
    shrinkage = np.sqrt(np.mean(gains**2) / widened_square) if widened_square else 1
    return float(scores.upper_tail(abs(gains.sum()) * shrinkage, null))


# ----------------------------------------------------------------------------- --mode interpret


class BankTags:
    """`tags` has those of the bank's tagged images by index. A tag keeps its first spelling."""

    def __init__(self, tags: dict[int, list[str]]) -> None:
        key = label_files.tag_key
        first = {key(tag): tag for own in reversed(tags.values()) for tag in reversed(own)}
        self.tags = {image: {first[key(tag)] for tag in own} for image, own in tags.items()}
        self.counts = Counter(tag for own in self.tags.values() for tag in own)
        self._tail, self._null_of = cache(scipy.stats.hypergeom.sf), cache(self._null)

    def over_represented(self, images: list[int]) -> list[tuple]:
        """Up to five rows of _TAG_COLUMNS, the surest first. p is the chance that any tag stands
        out so much among as many random images (Westfall and Young's minimum p)."""
        known = [self.tags[image] for image in images if image in self.tags]
        found = []
        for chance, tag, count in sorted(self._chances(known))[:5]:
            p = (1 + np.count_nonzero(self._null_of(len(known)) <= chance)) / (1 + _DRAWS)
            found.append((tag, count, len(known), self.counts[tag], len(self.tags), p))
        return [row for row in found if row[-1] <= scores.SIGNIFICANT]

    def _chances(self, images: list[set[str]]) -> list[tuple[float, str, int]]:
        """For each tag of these images: the chance of at least its count, the tag and the count."""
        counts, total = Counter(tag for own in images for tag in own).items(), len(self.tags)
        return [(self._tail(n - 1, total, self.counts[x], len(images)), x, n) for x, n in counts]

    def _null(self, size: int) -> np.ndarray:
        """The least chance of any tag, in each of many random sets of `size` images."""
        rng, bank = np.random.default_rng(0), np.array(list(self.tags.values()))
        draws = (rng.choice(bank, size, replace=False).tolist() for _ in range(_DRAWS))
        return np.array([min(self._chances(drawn), default=[1])[0] for drawn in draws])


def _read_tags(bank: data.Stimuli, args: Namespace) -> BankTags | None:
    """From --bank_tags, or else from sidecars if there are any."""
    sidecars = (label_files.find_sidecar(path, args.sidecar_suffix) for path in bank.names)
    if not (args.bank_tags or any(map(Path.exists, sidecars))):
        log.info(f"no tags are listed without --bank_tags or {args.sidecar_suffix} sidecars")
        return None
    records = label_files.read_records(args.bank, args.bank_tags, args, ("--bank", "--bank_tags"))
    tags_of = {Path(x.path).resolve(): list(map(str, x.tags)) for x in records if x.path}
    tags = {i: tags_of[x] for i, x in enumerate(map(Path.resolve, bank.names)) if x in tags_of}
    refuse_if(not tags, f"--bank_tags: {args.bank_tags} names no image in {args.bank}")
    log.info(f"{len(tags)} of the bank's {len(bank)} images count for tags")
    return BankTags(tags)


class Page:
    """--output, with its report and a folder for each subject. All are claimed before the work."""

    def __init__(self, bank: data.Stimuli, subjects: dict, usable: dict, args: Namespace) -> None:
        self.bank, self.args, self.output = bank, args, Path(args.output)
        self.tags, self.targets = _read_tags(bank, args), {}
        self.sections: list[str] = []
        paths = [self.output / "report.html"]  # this refuses a run folder too
        problem = "--phrases needs each voxel's q, which published, older and unscored models lack"
        for name, facts in subjects.items():
            refuse_if(args.phrases and "q" not in facts, f"{problem}. Train one until it scores.")
            r = np.asarray(facts.get("r", np.full(facts["voxels"], np.nan)))
            self.targets[name] = targets_of(facts["regions"], r, usable[name], args.voxels)
            paths += [self.output / name / file for file in _FILES.split()]
            paths += [self._sheet_path(name, target) for target in self.targets[name]]
        outputs.claim(paths)
        sheets = (path for name in subjects for path in self.output.glob(f"{name}/sheets/*.png"))
        self.earlier = [path for path in sheets if path not in paths and path.lstat().st_size]

    def _sheet_path(self, subject: str, target: str) -> Path:
        stem = quote(target.replace(" ", "_", 1), safe=" ")  # a label must not become a path
        return self.output / subject / "sheets" / f"{stem}.png"

    def add(self, subject: str, facts: dict, found: list, phrases: dict) -> None:
        """What the script's `project` has `found`: a row for every voxel, then for each target."""
        folder, voxels, tags = self.output / subject, facts["voxels"], self.tags
        blends, counts, top, responses = (values.cpu().numpy() for values in found)
        files.write_array(folder / "projection.npy", blends[:voxels])
        files.write_array(folder / "blended_images.npy", counts[:voxels])

        names = [*(f"voxel {voxel}" for voxel in range(voxels)), *self.targets[subject]]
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
        for name, members in self.targets[subject].items():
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
        opening += "highest predicted response. Trust it only if its held-out r is well above 0. "
        opening += "Unless the run had --blend 0, r and images are those of the embedding alone."
        _write_page(self.output, f"Preferences in {self.args.bank}", [opening], self.sections)
        for path in self.earlier:
            with suppress(UserError):  # a file that has no receipt of ours stays
                outputs.claim([path])
                path.unlink()
