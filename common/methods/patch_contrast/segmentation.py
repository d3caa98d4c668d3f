"""The dense probe: how well a linear layer on frozen tokens segments the photos of --probe_root,
which has {train,val}/images/NAME.jpg and masks/NAME.png."""

import math
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from common import distributed, log
from common.data.fingerprints import of_files
from common.data.images import read_size
from common.data.tables import read_lines
from common.errors import Unreadable, refuse_if, some
from common.loader import Batch, EvalLoader, check_bad_share, gather
from common.methods.patch_contrast.data import Photos, SingleViews, read_files
from common.precision import evaluating

_MAX_IMAGES = 1000  # of each split
_MAX_TOKENS = 30_000  # that the linear layer is fitted to
_MAX_CLASSES = 1000
_PENALTY = 50.0  # on the squared weights, beside the summed loss: scikit-learn's C = 0.01
_MASK_SIDE = 256  # masks are squashed to this square, so that each photo counts alike
_IGNORED = 255


class MaskedPhotos:
    """One split's readable photos, without copies of those whose hashes are `left_out`."""

    def __init__(self, split: str, args: Namespace, left_out: set[int]) -> None:
        folder = Path(args.probe_root, split)
        files = read_files(folder / "images", "--probe_root", args)
        photos = Photos(files, np.arange(len(files.paths))).pick(_MAX_IMAGES)
        names = [path.relative_to(files.root) for path in photos.paths]
        masks = [folder / "masks" / name.with_suffix(".png") for name in names]
        missing = [mask for mask in masks if not mask.is_file()]
        refuse_if(missing, f"--probe_root: {len(missing)} images have no mask: {some(missing)}")
        role = f"--probe_root {split}"
        self.description = photos.describe(role) | {f"{role} masks": of_files(masks)}
        self.hashes = set(photos.hashes.tolist())

        paths, self.masks, damaged = [], [], []
        for photo, mask, content in zip(photos.paths, masks, photos.hashes.tolist(), strict=True):
            if content in left_out:
                continue
            try:
                self.masks.append(_read_mask(mask, photo))
                paths.append(photo)
            except Unreadable as error:
                log.warn(f"cannot read {error.path} ({error.reason}), so it is left out")
                damaged.append(error.path)
        check_bad_share(damaged, len(masks), "cannot be read", args)
        self.loader = EvalLoader(SingleViews(paths, args.image_size, whole=True), args)
        numbers = {int(number) for mask in self.masks for number in np.unique(mask)}
        self.numbers = numbers - {_IGNORED}
        log.info(f"mIoU probe: using {len(paths)} of the {len(files.paths)} in {files.root}")

    def labels(self, index: int, classes: int) -> Tensor:
        """A photo's mask on the device, with -1 for no class."""
        mask = torch.from_numpy(self.masks[index].astype(np.int64)).to(distributed.device())
        return mask.where((mask < classes) & (mask != _IGNORED), -1)


def _read_mask(path: Path, photo: Path) -> np.ndarray:
    """The numbers as stored, in a palette file its indices: [_MASK_SIDE, _MASK_SIDE]."""
    size = read_size(photo)
    try:
        with Image.open(path) as file:
            mask = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise Unreadable(path, error) from error
    problem = "holds colours. Save its class numbers as a grey or a palette PNG."
    refuse_if(len(mask.getbands()) > 1, f"--probe_root: {path} {problem}")
    problem = f"is {mask.size}, but {photo} is {size} when upright"
    refuse_if(mask.size != size, f"--probe_root: {path} {problem}")
    return np.asarray(mask.resize((_MASK_SIDE, _MASK_SIDE), Image.Resampling.NEAREST))


class MiouProbe:
    """It holds the masks, so keep one for the whole run. All ranks make it and call it."""

    def __init__(self, args: Namespace, trained_on: Photos | None = None) -> None:
        self.args = args
        self.val = MaskedPhotos("val", args, set())
        self.train = MaskedPhotos("train", args, set() if args.allow_overlap else self.val.hashes)
        self.description = self.train.description | self.val.description
        if trained_on and (both := self.val.hashes.intersection(trained_on.hashes.tolist())):
            log.info(f"{len(both)} images that the mIoU probe scores are trained on, without masks")

        listing = Path(args.probe_root, "classes.txt")
        if listing.is_file():
            self.classes = sum(bool(line.strip()) for line in read_lines(listing))
        else:
            self.classes = max(self.train.numbers | self.val.numbers, default=0) + 1
        problem = f"--probe_root has over {_MAX_CLASSES} classes. List those to score in {listing}."
        refuse_if(self.classes > _MAX_CLASSES, problem)
        known = set(range(self.classes))
        is_enough = len(known & self.train.numbers) > 1 and known & self.val.numbers
        refuse_if(not is_enough, f"--probe_root: too few of the {self.classes} classes are in use")

        # The baseline, which sees no photo, names each position's commonest class.
        shape = (self.classes, _MASK_SIDE, _MASK_SIDE)
        votes = torch.zeros(shape, dtype=torch.int16, device=distributed.device())
        for index in range(len(self.train.masks)):
            mask = self.train.labels(index, self.classes)[None]
            votes.scatter_add_(0, mask.clamp(min=0), (mask >= 0).short())
        self.by_position = votes.argmax(0)

    def __call__(self, backbone: nn.Module) -> dict[str, float]:
        device = distributed.device()
        rows = gather(self._examples(backbone, batch) for batch in self.train.loader)
        tokens = rows["tokens"].flatten(0, 1).to(device)  # [examples, D]
        shares = rows["shares"].flatten(0, 1).to(device)  # [examples, classes]
        classifier = _fit(tokens, shares)

        counts = torch.zeros(2, 3, self.classes, dtype=torch.int64, device=device)
        for batch in self.val.loader:
            logits = classifier(self._tokens(backbone, batch))  # [B, N, classes]
            grid = math.isqrt(logits.shape[1])
            maps = logits.mT.unflatten(2, (grid, grid))  # [B, classes, grid, grid]
            for small, index in zip(maps, batch["index"].tolist(), strict=True):  # to save memory
                mask = self.val.labels(index, self.classes)
                large = F.interpolate(small[None], mask.shape, mode="bilinear")[0]
                counts[0] += _pixel_counts(large.max(0).indices, mask, self.classes)
                counts[1] += _pixel_counts(self.by_position, mask, self.classes)
        probe, baseline = distributed.all_sum(counts)
        return {"miou": _mean_iou(probe), "miou_position": _mean_iou(baseline)}

    def _tokens(self, backbone: nn.Module, batch: Batch) -> Tensor:
        with evaluating(backbone, self.args):
            return backbone(batch["image"]).float()  # [B, N, D]

    def _examples(self, backbone: nn.Module, batch: Batch) -> Batch:
        """Some tokens of each image, always the same, and each class's share of their pixels."""
        quota = _MAX_TOKENS // len(self.train.masks)
        tokens, shares = [], []
        for own, index in zip(self._tokens(backbone, batch), batch["index"].tolist(), strict=True):
            kept = np.random.default_rng(index).permutation(len(own))[:quota].tolist()
            mask = self.train.labels(index, self.classes)
            tokens.append(own[kept])  # [kept, D]
            shares.append(_class_shares(mask, math.isqrt(len(own)), self.classes)[kept])
        index = batch["index"]
        return {"index": index, "tokens": torch.stack(tokens), "shares": torch.stack(shares)}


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
        layer.parameters(), max_iter=100, history_size=10, line_search_fn="strong_wolfe"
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
