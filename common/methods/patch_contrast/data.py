"""Folders of photos without labels: which to train on and which to probe, and views of them."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common import log
from common.data import demo, fingerprints, images, splits
from common.data.files import PathList
from common.errors import refuse_if, some
from common.methods.patch_contrast.demo import write_scenes


class Photos:
    """Some of the `files`, by their indices. A photo in no class folder has the class ""."""

    def __init__(self, files: splits.Files, indices: np.ndarray) -> None:
        self.files = files
        self.indices = indices
        self.paths = PathList(files.paths[index] for index in indices)
        self.classes = np.array(files.classes)[indices]
        self.hashes = files.hashes[indices]
        self.voters: Photos | None = None  # of a scored set: the training photos of its kNN probe
        # Fingerprints of the names, so that neither the seed nor moving the folder changes a pick.
        names = [files.names[index].split("/") for index in indices]
        self._keys = np.array([int(fingerprints.digest(parts), 16) for parts in names], np.uint64)

    def __len__(self) -> int:
        return len(self.paths)

    def pick(self, count: int) -> "Photos":
        """`count` of the images, or all if there are no more."""
        return Photos(self.files, self.indices[np.sort(np.argsort(self._keys)[:count])])

    def describe(self, role: str) -> dict[str, int | str]:
        """What the images are, wherever their folder lies."""
        return {
            f"{role} images": len(self),
            f"{role} file names": fingerprints.digest([self._keys]),
            f"{role} file contents": fingerprints.of_files(self.paths, self.hashes),
        }


def read_files(root: str | Path, flag: str, args: Namespace) -> splits.Files:
    return splits.Files(images.list_images(root, flag), root, args)


def read_sets(args: Namespace) -> tuple[Photos, Photos, Photos, dict[str, Any]]:
    """The training, validation and test photos, and `seen`. A hold-out spares a batch."""
    data_root, val_root = args.data_root, args.val_root
    if args.demo:
        refuse_if(val_root, "--val_root needs training data too: give --data_root")
        real_flags = "--data_root FOLDER [--val_root FOLDER]"
        folder = demo.demo_folder("scenes-1", write_scenes, real_flags)
        data_root, val_root = folder / "train", folder / "val"
    files = read_files(data_root, "--data_root", args)
    named = read_files(val_root, "--val_root", args) if val_root else None
    if "val_images" in args.given and not args.config and (named or "val" in files.sides):
        log.warn("--val_images has no effect, since there is a validation folder")

    total = files.sides.count("train")
    count = min(args.val_images, total // 10, total - args.batch_size)
    share = count / total if count > 0 else 0
    options: dict[str, Any] = {"least": 0, "with_labels": False, "parents": [args.init]}
    split = splits.split(files, args, share, images.thumbnail, named, files.classes, **options)
    train = Photos(files, split.train)
    val = Photos(named, split.val - len(files.paths)) if named else Photos(files, split.val)
    if not val and args.allow_overlap:
        val = train.pick(1000)
    test = Photos(files, split.test)
    for scored in filter(None, [val, test]):
        scored.voters = knn_bank(train, scored, args.knn_images)
    return train, val, test, split.seen()


def read_validation_data(args: Namespace) -> Photos:
    """For --mode eval: the photos to score, by default the run's own."""
    has_root = args.data_root and ("data_root" in args.given or Path(args.data_root).exists())
    is_own_data = not args.val_root and (args.data_root or args.preset == "tiny")
    if has_root or is_own_data:
        return read_sets(args)[1]

    refuse_if(not (args.val_root or args.probe_root), "--mode eval needs --val_root")
    log.info("no kNN probe: it needs the training images, as --data_root")
    files = read_files(args.val_root or Path(args.probe_root, "val/images"), "--val_root", args)
    return Photos(files, splits.unseen(files, args))


def knn_bank(train: Photos, scored: Photos, limit: int) -> Photos | None:
    """The training images that vote in the kNN probe, if the two sets allow one."""
    known, wanted = set(train.classes.tolist()), set(scored.classes.tolist())
    if not limit or "" in known | wanted or len(known) < 2 or not known & wanted:
        log.info("no kNN probe: it needs class folders, and --knn_images above 0")
        return None
    if unknown := sorted(wanted - known):
        log.warn(f"kNN cannot get these classes right, as training lacks them: {some(unknown)}")
    bank = train.pick(limit)
    log.info(f"kNN probe: {len(bank)} images vote for {len(known)} classes ({some(sorted(known))})")
    return bank


@dataclass
class SingleViews:
    """A dataset: the centre of each image or, if `whole`, all of it squashed to a square."""

    photos: Any
    side: int
    white: images.Levels
    whole: bool = False

    def __len__(self) -> int:
        return len(self.photos)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = images.read_image(self.photos[index], white=self.white)
        size = (self.side, self.side)
        if self.whole:
            return {"image": images.to_tensor(image.resize(size, Image.Resampling.BILINEAR))}
        # The usual evaluation crop: the middle 224/256 of the short side, resized bicubically.
        return {"image": images.to_tensor(ImageOps.fit(image, size, bleed=16 / 256))}
