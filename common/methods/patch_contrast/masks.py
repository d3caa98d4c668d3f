"""The photos and masks of --probe_root: {train,val}/images/NAME.jpg and masks/NAME.png."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common import log
from common.data.fingerprints import of_files
from common.data.images import read_size
from common.data.tables import read_lines
from common.errors import Unreadable, UserError, refuse_if, some
from common.methods.patch_contrast.data import Photos, SingleViews, read_files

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
