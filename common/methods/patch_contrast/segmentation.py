"""The dense probe: how well a linear layer on frozen tokens segments the photos of --probe_root."""

import math
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed, flags, log
from common.cli import Parser
from common.errors import Unreadable, refuse_if
from common.loader import Batch, EvalLoader, gather
from common.methods.patch_contrast.data import Photos
from common.methods.patch_contrast.masks import MASK_SIDE, MaskedPhotos, read_splits
from common.precision import evaluating

_MAX_TOKENS = 30_000  # that the linear layer is fitted to
_PENALTY = 50.0  # on the squared weights, beside the summed loss: scikit-learn's C = 0.01
_ITERATIONS = 100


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
