"""The dense probe: how well a linear layer on frozen tokens segments the photos of --probe_root,
which has {train,val}/images/NAME.jpg and masks/NAME.png."""

import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.optim import LBFGS

from common import distributed, log
from common.data import fingerprints, images, tables
from common.errors import Unreadable, refuse_if, some
from common.loader import Batch, EvalLoader, check_bad_share, gather
from common.methods.patch_contrast.data import Photos, SingleViews, read_files
from common.methods.patch_contrast.model import tokens_of
from common.methods.patch_contrast.probes import mean_ratio
from common.report import Row

_MAX_IMAGES = 1000  # of each split
_MAX_TOKENS = 30_000  # that the linear layer is fitted to
_MAX_CLASSES = 1000
_PENALTY = 50.0  # on the squared weights, beside the summed loss: scikit-learn's C = 0.01
_MASK_SIDE = 256  # masks are squashed to this square, so that each photo counts alike
_VOID = 255
_COLOUR = 2**24  # a colour that is no grey has this value, plus its 0xRRGGBB


class MaskedPhotos:
    """One split's readable photos, without copies of those whose hashes are `left_out`."""

    masks: list[np.ndarray]  # the classes in `pictures`. Both splits together settle these two
    loader: EvalLoader

    def __init__(self, split: str, args: Namespace, left_out: set[int]) -> None:
        folder = Path(args.probe_root, split)
        layout = "train/ and val/, each with images/ and masks/"
        refuse_if(not folder.is_dir(), f"--probe_root: {folder} is missing. It needs {layout}")
        files = read_files(folder / "images", "--probe_root", args)
        photos = Photos(files, np.arange(len(files.paths))).pick(_MAX_IMAGES)
        names = [path.relative_to(files.root) for path in photos.paths]
        masks = [folder / "masks" / name.with_suffix(".png") for name in names]
        missing = [mask for mask in masks if not mask.is_file()]
        refuse_if(missing, f"--probe_root: {len(missing)} images have no mask: {some(missing)}")
        role = f"--probe_root {split}"
        self.description = photos.describe(role) | {f"{role} masks": fingerprints.of_files(masks)}
        self.hashes = set(photos.hashes.tolist())

        self.paths, self.pictures, damaged = [], [], []
        for photo, mask, content in zip(photos.paths, masks, photos.hashes.tolist(), strict=True):
            if content in left_out:
                continue
            try:
                self.pictures.append(_read_mask(mask, photo))
                self.paths.append(photo)
            except Unreadable as error:
                log.warn(f"cannot read {error.path} ({error.reason}), so it is left out")
                damaged.append(error.path)
        check_bad_share(damaged, len(masks), "cannot be read", args)
        log.info(f"mIoU probe: {len(self.paths)} of {len(files.paths)} photos in {files.root}")

    def labels(self, index: int) -> Tensor:
        """A photo's mask on the device, with -1 for no class."""
        mask = Image.fromarray(self.masks[index].astype(np.int32))
        mask = mask.resize((_MASK_SIDE, _MASK_SIDE), Image.Resampling.NEAREST)
        return torch.from_numpy(np.array(mask, np.int64)).to(distributed.device())

    def encoded(self, backbone: nn.Module) -> Iterator[tuple[int, Tensor, Tensor]]:
        """This rank's photos, each as its index, its tokens [N, D] and its `labels`."""
        for batch in self.loader:
            tokens = tokens_of(backbone, batch["image"], self.loader.args)
            for index, own in zip(batch["index"].tolist(), tokens, strict=True):
                yield index, own, self.labels(index)


def _read_mask(path: Path, photo: Path) -> Image.Image:
    """Upright, and with sides of _MASK_SIDE at most."""
    size = images.read_size(photo)
    try:
        with Image.open(path) as file:
            mask = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise Unreadable(path, error) from error
    problem = f"is {mask.size}, but {photo} is {size} when upright"
    refuse_if(mask.size != size, f"--probe_root: {path} {problem}")
    return mask.resize(np.minimum(size, _MASK_SIDE).tolist(), Image.Resampling.NEAREST)


def _values(masks: list[Image.Image], as_stored: bool) -> list[np.ndarray]:
    """The numbers as stored, if they mean the same in all masks. Otherwise the colours."""
    used = set()  # (index, red, green, blue), from all palettes
    for mask in masks:
        if palette := mask.getpalette():
            used |= {(index, *palette[3 * index : 3 * index + 3]) for index in set(mask.tobytes())}
    palettes_agree = len(used) == len({entry[0] for entry in used})
    if (as_stored or palettes_agree) and all(len(mask.getbands()) == 1 for mask in masks):
        return [np.asarray(mask) for mask in masks]
    places = np.array([0x010000, 0x000100, 0x000001], np.int32)
    return [_of_colour(np.asarray(mask.convert("RGB")) @ places) for mask in masks]


def _of_colour(rgb: Any) -> np.ndarray:
    """The value of each 0xRRGGBB: its level if it is a grey, so that R = G = B holds numbers."""
    return np.where(rgb % 0x010101 == 0, rgb // 0x010101, _COLOUR + rgb)


def _name(value: int) -> str:
    return str(value) if value < _COLOUR else f"{value - _COLOUR:#08x}"


def _count(arrays: Iterable[np.ndarray]) -> Counter[int]:
    total: Counter[int] = Counter()
    for array in arrays:
        values, counts = np.unique(array, return_counts=True)
        total.update(dict(zip(map(int, values), counts.tolist(), strict=True)))
    return total


def _hardened(masks: list[np.ndarray]) -> list[np.ndarray]:
    """Resizing or JPEG leaves many values that fill no area. In black and white, round them."""
    counts = _count(masks)
    # The pixels that equal their neighbours above and to the left.
    inner = _count(x[1:, 1:][(x[1:, 1:] == x[:-1, 1:]) & (x[1:, 1:] == x[1:, :-1])] for x in masks)
    solid = {value for value in counts if inner[value] > counts[value] / 2}
    thin = counts.keys() - solid - {0, 255}
    if len(thin) < max(len(solid), 2) or max(thin) < 128:  # these are thin classes
        return masks
    advice = "Resize masks by nearest neighbour, as PNG. If they are classes, add a classes.txt."
    problem = f"{len(thin)} values are only soft edges. {advice}"
    refuse_if(solid - {0, 255} or max(counts) != 255, f"--probe_root: {problem}")
    log.info("mIoU probe: the masks' soft edges are rounded to 0 and 255")
    return [np.uint8(255) * (mask > 127) for mask in masks]


def _classes(masks: list[np.ndarray], listed: int, ignore: str | None) -> list[int]:
    """The values that are classes, of which classes.txt has `listed`, or 0 without that file.

    Masks hold class numbers, among which 255 is unlabelled, or else one value for each class.
    """
    held = sorted(_count(masks))
    summary = f"--probe_root: the masks hold {len(held)} values ({some(map(_name, held))})"
    if ignore and re.fullmatch("0x[0-9a-f]{6}", ignore):
        ignore = _name(int(_of_colour(int(ignore, 16))))
    is_known = ignore in [None, *map(_name, [*held, 0, _VOID, listed])]
    refuse_if(not is_known, f"{summary}, and --ignore_index {ignore} is none of them")
    values = [value for value in held if _name(value) != ignore]
    if values in ([0, 1], [0, 255]) and listed <= 2:  # an object and its background
        return values
    is_mixed = values == [0, 1, 255] and not any(1 in mask and 255 in mask for mask in masks)
    advice = "Save all alike, or give --ignore_index 255."
    refuse_if(is_mixed, f"--probe_root: some masks mark with 1, and some with 255. {advice}")

    numbers = [value for value in values if value != _VOID or listed > _VOID]
    top = max(numbers, default=0)
    is_numbered = any(0 < value < len(values) for value in values)  # and not spread out for show
    if top < listed + (ignore == "0") or (is_numbered and not listed and top < _MAX_CLASSES):
        return numbers
    advice = f"Give --ignore_index {top} if that is unlabelled, or 0 if the classes count from 1."
    refuse_if(0 < listed == top, f"{summary}, up to {top} for {listed} classes. {advice}")

    is_one_each = len(values) == listed if listed else _VOID not in values
    problem = f"but classes.txt lists {listed}" if listed else "and not all need be classes"
    advice = "List each class in classes.txt, and give the unlabelled value as --ignore_index."
    is_unclear = not is_one_each or (is_numbered and not ignore)
    refuse_if(is_unclear, f"{summary}, up to {_name(max(values, default=0))}, {problem}. {advice}")
    return values


def _read_classes(pictures: list[Image.Image], args: Namespace) -> tuple[list[Any], list[str]]:
    """Each mask as classes from 0, with -1 for none; and the name of each class."""
    listing, ignore = Path(args.probe_root, "classes.txt"), args.ignore_index
    listed = tables.read_lines(listing) if listing.is_file() else []
    masks = _values(pictures, as_stored=ignore == "rest")
    if ignore == "rest":
        values: Any = range(len(listed) or max(_count(masks).keys() - {_VOID}, default=0) + 1)
        masks = [np.where(mask == _VOID, -1, mask.astype(np.int32)) for mask in masks]
    else:
        masks = masks if len(listed) > 2 else _hardened(masks)
        values = _classes(masks, len(listed), ignore)
    refuse_if(len(values) > _MAX_CLASSES, f"--probe_root has over {_MAX_CLASSES} classes")
    ranks = (np.where(np.isin(mask, values), np.searchsorted(values, mask), -1) for mask in masks)

    # Only numbers say which line names them. If 0 is ignored, the list must plainly leave it out.
    top = max(values, default=0)
    is_named = top == len(listed) if ignore == "0" else top < len(listed)
    names = [listed[value - (ignore == "0")] if is_named else _name(value) for value in values]
    return [each.astype(np.int16) for each in ranks], names


class MiouProbe:
    """It holds the masks, so keep one for the whole run. All ranks make it and call it."""

    def __init__(self, args: Namespace) -> None:
        self.val = MaskedPhotos("val", args, set())
        self.train = MaskedPhotos("train", args, set() if args.allow_overlap else self.val.hashes)
        self.description = self.train.description | self.val.description

        masks, self.names = _read_classes(self.train.pictures + self.val.pictures, args)
        self.classes = len(self.names)
        count = len(self.train.paths)
        self.train.masks, self.val.masks = masks[:count], masks[count:]
        white = images.find_white(self.train.paths + self.val.paths, args.white)
        for split in (self.train, self.val):
            views = SingleViews(split.paths, args.image_size, white, whole=True)
            split.loader = EvalLoader(views, args)
        fitted, tested = (_count(each.masks).keys() - {-1} for each in (self.train, self.val))
        refuse_if(len(fitted) < 2 or not tested, "--probe_root: too few classes are in use")
        ignored = np.mean([(mask < 0).mean() for mask in masks])
        log.info(f"mIoU probe: {self.classes} classes; {ignored:.1%} of the pixels are ignored")

        # The baseline, which sees no photo, names each position's commonest class.
        shape = (self.classes, _MASK_SIDE, _MASK_SIDE)
        votes = torch.zeros(shape, dtype=torch.int16, device=distributed.device())
        for index in range(len(self.train.masks)):
            mask = self.train.labels(index)[None]
            votes.scatter_add_(0, mask.clamp(min=0), (mask >= 0).short())
        self.by_position = votes.argmax(0)

    def __call__(self, backbone: nn.Module) -> tuple[dict[str, float], list[Row]]:
        """The scores and a table, both of the classes that the scored masks hold."""
        rows = gather(self._examples(*photo) for photo in self.train.encoded(backbone))
        tokens = rows["tokens"].flatten(0, 1).to(distributed.device())  # [examples, D]
        shares = rows["shares"].flatten(0, 1).to(distributed.device())  # [examples, classes]
        classify = _fit(tokens, shares)

        counts = tokens.new_zeros(len(self.val.paths), 2, 3, self.classes)
        for index, tokens, mask in self.val.encoded(backbone):
            logits = classify(tokens).T.unflatten(1, (math.isqrt(len(tokens)), -1))
            large = F.interpolate(logits[None], mask.shape, mode="bilinear")[0]  # [classes, H, W]
            counts[index, 0] = _pixel_counts(large.max(0).indices, mask, self.classes)
            counts[index, 1] = _pixel_counts(self.by_position, mask, self.classes)
        right, guessed, true = distributed.all_sum(counts).cpu().double().unbind(2)

        union = guessed + true - right  # [photos, the probe and the baseline, classes]
        iou, baseline = (right.sum(0) / union.sum(0)).numpy()
        held = true[:, 0].any(0).nonzero().flatten().tolist()
        scores = mean_ratio("miou", right[:, 0, held], union[:, 0, held])
        table: list[Row] = [
            {"class": self.names[i], "IoU": iou[i], "by position alone": baseline[i]} for i in held
        ]
        return scores | {"miou_position": baseline[held].mean()}, table

    def _examples(self, index: int, tokens: Tensor, mask: Tensor) -> Batch:
        """Some tokens of a photo, always the same, and each class's share of their pixels.
        Ignored pixels leave a token's sum below 1, so it counts less."""
        side, grid = len(mask), math.isqrt(len(tokens))
        line = (2 * torch.arange(side, device=mask.device) + 1) * grid // (2 * side)  # by centres
        token = line[:, None] * grid + line  # [side, side]: the token that each pixel lies in
        pairs = (token * self.classes + mask)[mask >= 0]
        pixels = torch.bincount(pairs, minlength=len(tokens) * self.classes)
        shares = pixels.view(1, len(tokens), self.classes) / (side / grid) ** 2

        quota = _MAX_TOKENS // len(self.train.masks)
        kept = np.random.default_rng(index).permutation(len(tokens))[:quota].tolist()
        examples = {"tokens": tokens[None, kept], "shares": shares[:, kept]}
        return {"index": torch.tensor([index]), **examples}


def _fit(tokens: Tensor, shares: Tensor) -> Callable[[Tensor], Tensor]:
    """Logistic regression on standardised tokens. It starts from zero, and draws nothing."""
    mean = tokens.mean(0)
    deviation = tokens.std(0).clamp(min=1e-6)
    standardised = (tokens - mean) / deviation
    weight = tokens.new_zeros((shares.shape[1], tokens.shape[1]), requires_grad=True)
    bias = tokens.new_zeros(shares.shape[1], requires_grad=True)
    optimizer = LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        errors = F.cross_entropy(F.linear(standardised, weight, bias), shares, reduction="sum")
        loss = (errors + _PENALTY * weight.square().sum()) / len(tokens)
        loss.backward()
        return loss

    optimizer.step(objective)
    return lambda new: F.linear((new - mean) / deviation, weight, bias).detach()


def _pixel_counts(guess: Tensor, mask: Tensor, classes: int) -> Tensor:
    """[3, classes]: the labelled pixels that are guessed right, guessed, and truly of a class."""
    guess = guess[mask >= 0]
    truth = mask[mask >= 0]
    pixels = [truth[guess == truth], guess, truth]
    return torch.stack([torch.bincount(each, minlength=classes) for each in pixels])
