"""The dense probe: how well a linear layer on frozen tokens segments the photos of --probe_root,
which has {train,val}/images/NAME.jpg and masks/NAME.png."""

import math
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from common import distributed, flags, log
from common.cli import Parser
from common.data.fingerprints import of_files
from common.data.images import read_size
from common.data.tables import read_lines
from common.errors import Unreadable, UserError, refuse_if, some
from common.loader import Batch, EvalLoader, gather
from common.methods.patch_contrast.data import Photos, SingleViews, read_files
from common.precision import evaluating

_MAX_TOKENS = 30_000  # that the linear layer is fitted to
_PENALTY = 50.0  # on the squared weights, beside the summed loss: scikit-learn's C = 0.01
_ITERATIONS = 100
MASK_SIDE = 256  # masks are squashed to this square, so that each photo counts alike
_IGNORED = 255
_MAX_IMAGES = 1000  # of each split
_MAX_CLASSES = 1000


class MaskedPhotos:
    """A dataset of one split: "image" [3, side, side], and "mask" with -1 for no class."""

    def __init__(self, root: Path, split: str, args: Namespace, scored: Photos | None) -> None:
        """Copies of the `scored` photos are left out."""
        self.split = split
        self.classes = _MAX_CLASSES  # `read_splits` sets it
        files = read_files(root / split / "images", "--probe_root", args)
        self.photos = Photos(files, np.arange(len(files.paths))).pick(_MAX_IMAGES)
        if len(self.photos) < len(files.paths):
            log.info(f"mIoU probe: using {_MAX_IMAGES} of the {len(files.paths)} in {files.root}")
        names = [path.relative_to(files.root) for path in self.photos.paths]
        self.masks = [root / split / "masks" / name.with_suffix(".png") for name in names]
        missing = [mask for mask in self.masks if not mask.is_file()]
        refuse_if(missing, f"--probe_root: {len(missing)} images have no mask: {some(missing)}")
        role = f"--probe_root {split}"
        self.description = self.photos.describe(role) | {f"{role} masks": of_files(self.masks)}

        if scored and not args.allow_overlap:
            kept = np.flatnonzero(~np.isin(self.photos.hashes, scored.hashes))
            if copies := len(self.masks) - len(kept):
                log.info(f"mIoU probe: {copies} images are scored, so it is not fitted to them")
            self.photos = self.photos.subset(kept)
            self.masks = [self.masks[index] for index in kept]
        self.views = SingleViews(self.photos.paths, args.image_size, whole=True)

    def __len__(self) -> int:
        return len(self.masks)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        return {**self.views.load(index, rng), "mask": self.mask(index)}

    def mask(self, index: int) -> np.ndarray:
        numbers = _read_mask(self.masks[index], self.photos.paths[index])
        has_class = (numbers < self.classes) & (numbers != _IGNORED)
        return np.where(has_class, numbers, -1)

    def numbers(self) -> set[int]:
        """Check all masks, and return the class numbers in them."""
        found: set[int] = set()
        for mask, photo in zip(self.masks, self.photos.paths, strict=True):
            with suppress(Unreadable):  # the loader names it, and leaves it out
                found.update(np.unique(_read_mask(mask, photo)).tolist())
        return found - {_IGNORED}


def read_splits(root: Path, args: Namespace) -> tuple[MaskedPhotos, MaskedPhotos]:
    """The photos that the probe is fitted to, and those that it is scored on."""
    val = MaskedPhotos(root, "val", args, None)
    train = MaskedPhotos(root, "train", args, val.photos)
    in_train = train.numbers()
    in_val = val.numbers()

    listing = root / "classes.txt"
    if listing.is_file():
        classes = sum(bool(line.strip()) for line in read_lines(listing))
    else:
        classes = max(in_train | in_val, default=0) + 1
        log.info(f"there is no {listing}, so every number but {_IGNORED} counts as a class")
    refuse_if(
        classes > _MAX_CLASSES,
        f"--probe_root: {classes} classes are over the limit of {_MAX_CLASSES}. List the classes "
        f"in {listing}, one a line; higher numbers are then ignored.",
    )
    for split, numbers, needed in ((train, in_train, 2), (val, in_val, 1)):
        known = [number for number in numbers if number < classes]
        refuse_if(
            len(known) < needed,
            f"--probe_root: the readable masks in {root / split.split} hold {len(known)} of the "
            f"classes, which is too few. Classes count from 0, and {_IGNORED} is ignored.",
        )
        split.classes = classes
    log.info(f"mIoU probe: {classes} classes, {len(train)} images to fit and {len(val)} to score")
    return train, val


def _read_mask(path: Path, photo: Path) -> np.ndarray:
    """The numbers as stored, in a palette file its indices: [MASK_SIDE, MASK_SIDE]."""
    size = read_size(photo)
    try:
        with Image.open(path) as file:
            mask = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise Unreadable(path, error) from error

    if len(mask.getbands()) > 1:
        raise UserError(
            f"--probe_root: {path} holds colours ({mask.mode}). A mask holds class numbers: save "
            "it as a grey or a palette PNG."
        )
    if mask.size != size:
        raise UserError(
            f"--probe_root: {path} is {mask.width}x{mask.height}, but {photo} is "
            f"{size[0]}x{size[1]} when upright, as its EXIF orientation has it"
        )
    small = mask.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.NEAREST)
    return np.asarray(small).astype(np.int64)


def add_probe_flag(parser: Parser) -> None:
    add = parser.group("data", modes=["train", "eval"])
    about = "folder with {train,val}/{images,masks}, for the mIoU of a linear probe"
    add("--probe_root", None, about, type=flags.path)


class MiouProbe:
    """Keep one for the whole run. Without --probe_root, it gives no values."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._splits: tuple[MaskedPhotos, ...] = ()
        if not args.probe_root:
            return
        root = Path(args.probe_root)
        if args.mode == "eval" and "probe_root" not in args.given and not root.exists():
            log.info(f"no mIoU probe: the run's --probe_root, {root}, is gone")
            return
        self._splits = train, val = read_splits(root, args)
        self._train_loader = EvalLoader(train, args)
        self._val_loader = EvalLoader(val, args)
        self._classes = train.classes
        self._by_position = _commonest_classes(train).to(distributed.device())

    def describe(self) -> dict[str, int | str]:
        return {name: value for split in self._splits for name, value in split.description.items()}

    def check_apart_from(self, photos: Photos, flag: str = "--data_root") -> None:
        """A folder of photos and masks is easily given as --data_root or --val_root too."""
        given = set(photos.paths)
        for split in self._splits:
            refuse_if(
                given.intersection(split.masks),
                f"{flag} {photos.root} holds the masks of --probe_root, which are no photos. "
                f"Give {split.photos.root} instead.",
            )
            both = np.isin(split.photos.hashes, photos.hashes).sum()
            if both and split.split == "val" and flag == "--data_root":
                log.info(f"{both} images that the mIoU probe scores are trained on, without masks")

    def __call__(self, backbone: nn.Module) -> dict[str, float]:
        """All ranks call this. `backbone` turns uint8 images into patch tokens."""
        if not self._splits:
            return {}
        device = distributed.device()
        rows = gather(self._examples(backbone, batch) for batch in self._train_loader)
        tokens = rows["tokens"].flatten(0, 1).to(device)  # [examples, D]
        shares = rows["shares"].flatten(0, 1).to(device)  # [examples, classes]
        classifier = _fit(tokens, shares)

        counts = torch.zeros(2, 3, self._classes, dtype=torch.int64, device=device)
        for batch in self._val_loader:
            logits = classifier(self._tokens(backbone, batch))  # [B, N, classes]
            grid = math.isqrt(logits.shape[1])
            maps = logits.mT.unflatten(2, (grid, grid))  # [B, classes, grid, grid]
            for small, mask in zip(maps, batch["mask"], strict=True):  # one by one, to save memory
                large = F.interpolate(small[None], mask.shape, mode="bilinear")[0]
                counts[0] += _pixel_counts(large.max(0).indices, mask, self._classes)
                counts[1] += _pixel_counts(self._by_position, mask, self._classes)
        probe, baseline = distributed.all_sum(counts)
        return {"miou": _mean_iou(probe), "miou_position": _mean_iou(baseline)}

    def _tokens(self, backbone: nn.Module, batch: Batch) -> Tensor:
        with evaluating(backbone, self._args):
            return backbone(batch["image"]).float()  # [B, N, D]

    def _examples(self, backbone: nn.Module, batch: Batch) -> Batch:
        """Some tokens of each image, always the same, and each class's share of their pixels."""
        tokens = self._tokens(backbone, batch)
        count = tokens.shape[1]
        quota = _MAX_TOKENS // len(self._splits[0])
        kept_tokens, kept_shares = [], []
        for row, index in enumerate(batch["index"].tolist()):
            kept = np.random.default_rng(index).permutation(count)[:quota].tolist()
            shares = _class_shares(batch["mask"][row], math.isqrt(count), self._classes)
            kept_tokens.append(tokens[row, kept])
            kept_shares.append(shares[kept])
        return {
            "index": batch["index"],
            "tokens": torch.stack(kept_tokens),  # [B, kept, D]
            "shares": torch.stack(kept_shares),  # [B, kept, classes]
        }


def _commonest_classes(train: MaskedPhotos) -> Tensor:
    """The baseline, which sees no photo: [MASK_SIDE, MASK_SIDE]."""
    votes = np.zeros((MASK_SIDE**2, train.classes), np.int16)
    for index in range(len(train)):
        with suppress(Unreadable):  # the loader names it
            mask = train.mask(index).flatten()
            labelled = np.flatnonzero(mask >= 0)
            votes[labelled, mask[labelled]] += 1
    return torch.from_numpy(votes.argmax(1)).view(MASK_SIDE, MASK_SIDE)


def _class_shares(mask: Tensor, grid: int, classes: int) -> Tensor:
    """[grid * grid, classes]. Ignored pixels leave a token's sum below 1, so it counts less."""
    side = len(mask)
    line = (2 * torch.arange(side, device=mask.device) + 1) * grid // (2 * side)  # by pixel centre
    token = line[:, None] * grid + line  # [side, side]
    pairs = (token * classes + mask)[mask >= 0]
    pixels = torch.bincount(pairs, minlength=grid * grid * classes)
    return pixels.view(grid * grid, classes) / (side / grid) ** 2


def _fit(tokens: Tensor, shares: Tensor) -> nn.Module:
    """Logistic regression on standardised tokens. It starts from zero, and draws nothing."""
    mean = tokens.mean(0)
    deviation = tokens.std(0).clamp(min=1e-6)
    standardised = (tokens - mean) / deviation
    layer = nn.utils.skip_init(nn.Linear, tokens.shape[1], shares.shape[1], device=tokens.device)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    optimizer = torch.optim.LBFGS(
        layer.parameters(), max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        errors = F.cross_entropy(layer(standardised), shares, reduction="sum")
        loss = (errors + _PENALTY * layer.weight.square().sum()) / len(tokens)
        loss.backward()
        return loss

    optimizer.step(objective)
    layer.requires_grad_(False)
    layer.weight /= deviation  # so that it takes tokens as they come
    layer.bias -= layer.weight @ mean
    return layer


def _pixel_counts(guess: Tensor, mask: Tensor, classes: int) -> Tensor:
    """[3, classes]: the labelled pixels that are guessed right, guessed, and truly of a class."""
    guess = guess[mask >= 0]
    truth = mask[mask >= 0]
    pixels = [truth[guess == truth], guess, truth]
    return torch.stack([torch.bincount(each, minlength=classes) for each in pixels])


def _mean_iou(counts: Tensor) -> float:
    """Over the classes that the scored masks hold."""
    right, guessed, true = counts.double()
    iou = right / (guessed + true - right)
    return iou[true > 0].mean().item()
