"""Folders of photos without labels: which to train on, which to probe, and any class folders."""

import copy
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from common import flags, log
from common.augment import Box
from common.cli import Parser
from common.data import splits
from common.data.demo import demo_folder
from common.data.files import PathList
from common.data.fingerprints import digest, of_files
from common.data.images import list_images, read_image, thumbnail, to_tensor
from common.errors import refuse_if, some
from common.methods.patch_contrast.demo import write_scenes


def add_data_flags(parser: Parser) -> None:
    add = parser.group("data", modes=["train", "eval"])
    add("--data_root", None, "folder of photos; val/ and test/ in it are held out", type=flags.path)
    add("--val_root", None, "folder of photos for the probes", type=flags.path)
    about = "without --val_root or val/, hold out a tenth of the photos, but at most this many"
    add("--val_images", 1000, about, type=flags.non_negative_int)
    about = "most training photos that vote in the kNN probe; 0 turns it off"
    add("--knn_images", 20000, about, type=flags.non_negative_int)
    splits.add_flags(parser)


class Photos:
    """Some of the `files`, by their indices. A photo in no class folder has the class ""."""

    def __init__(self, files: splits.Files, indices: np.ndarray) -> None:
        self.root = files.root
        self.paths = PathList(files.paths[index] for index in indices)
        self.classes = np.array(files.classes)[indices]
        self.hashes = files.hashes[indices]
        # Fingerprints of the names, so that neither the seed nor moving the folder changes a pick.
        names = [files.names[index].split("/") for index in indices]
        self._keys = np.array([int(digest(parts), 16) for parts in names], np.uint64)

    def __len__(self) -> int:
        return len(self.paths)

    def pick(self, count: int) -> "Photos":
        """`count` of the images, or all if there are no more."""
        return self.subset(np.sort(np.argsort(self._keys)[:count]))

    def subset(self, indices: np.ndarray) -> "Photos":
        subset = copy.copy(self)
        subset.paths = PathList(self.paths[index] for index in indices)
        subset.classes = self.classes[indices]
        subset.hashes = self.hashes[indices]
        subset._keys = self._keys[indices]
        return subset

    def describe(self, role: str) -> dict[str, int | str]:
        """What the images are, wherever `root` lies."""
        return {
            f"{role} images": len(self),
            f"{role} file names": digest([self._keys]),
            f"{role} file contents": of_files(self.paths, self.hashes),
        }


class Sets(NamedTuple):
    train: Photos
    val: Photos  # these two may be empty
    test: Photos
    seen: dict[str, Any]


class SingleViews:
    """A dataset: the centre of each image or, if `whole`, all of it squashed to a square."""

    def __init__(self, images: PathList | list[Any], side: int, whole: bool = False) -> None:
        self.images = images
        self.side = side
        self.whole = whole

    def __len__(self) -> int:
        return len(self.images)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = read_image(self.images[index], least_side=self.side)
        if self.whole:
            return {"image": to_tensor(Box(0, 0, *image.size).view(image, self.side))}
        return {"image": to_tensor(_centre_view(image, self.side))}


def read_files(root: str | Path, flag: str, args: Namespace) -> splits.Files:
    return splits.Files(list_images(root, flag), root, args)


def read_sets(args: Namespace) -> Sets:
    """From --data_root, --val_root and --val_images. The share to hold out spares a batch, but
    whole groups and scenes may exceed it."""
    data_root, val_root = args.data_root, args.val_root
    if args.demo:
        refuse_if(val_root, "--val_root needs training data too: give --data_root")
        folder = demo_folder("scenes-1", write_scenes, "--data_root FOLDER [--val_root FOLDER]")
        data_root, val_root = folder / "train", folder / "val"
    files = read_files(data_root, "--data_root", args)
    named = read_files(val_root, "--val_root", args) if val_root else None
    if "val_images" in args.given and not args.config and (named or "val" in files.sides):
        log.warn("--val_images has no effect, since there is a validation folder")

    total = files.sides.count("train")
    count = min(args.val_images, total // 10, total - args.batch_size)
    split = splits.split(
        files,
        args,
        share=count / total if count > 0 else 0,
        thumbnail=thumbnail,
        named=named,
        classes=files.classes,
        least=0,
        with_labels=False,
        parents=[args.init],
    )
    train = Photos(files, split.train)
    val = Photos(named, split.val - len(files.paths)) if named else Photos(files, split.val)
    if not val and args.allow_overlap:
        val = train.pick(1000)
    return Sets(train, val, Photos(files, split.test), split.seen())


def read_validation_data(args: Namespace) -> tuple[Photos, Photos | None]:
    """The photos to score, which by default are the run's own, and those that vote in kNN."""
    if args.data_root and ("data_root" in args.given or Path(args.data_root).exists()):
        has_training_data = True
    else:
        has_training_data = not args.val_root and (not args.demo or args.preset == "tiny")
    if has_training_data:
        sets = read_sets(args)
        return sets.val, knn_bank(sets.train, sets.val, args.knn_images)

    needs = "--mode eval needs --val_root, and --data_root too for the kNN probe"
    refuse_if(not (args.val_root or args.probe_root), needs)
    log.info("no kNN probe: it needs the training images, as --data_root")
    if args.val_root:
        files = read_files(args.val_root, "--val_root", args)
    else:
        files = read_files(Path(args.probe_root, "val/images"), "--probe_root", args)
    return Photos(files, splits.unseen(files, args)), None


def knn_bank(train: Photos, val: Photos, limit: int) -> Photos | None:
    """The training images that vote in the kNN probe, if the two sets allow one."""
    known, wanted = set(train.classes.tolist()), set(val.classes.tolist())
    if not limit or "" in known | wanted:
        log.info("no kNN probe: it needs --knn_images above 0, and every image in a class folder")
        return None
    if len(known) < 2 or not known & wanted:
        log.info("no kNN probe: it needs two training classes or more, and one in both sets")
        return None
    if unknown := sorted(wanted - known):
        log.warn(f"kNN cannot get these classes right, as training lacks them: {some(unknown)}")
    bank = train.pick(limit)
    log.info(f"kNN probe: {len(bank)} images vote for {len(known)} classes ({some(sorted(known))})")
    return bank


def _centre_view(image: Image.Image, side: int) -> Image.Image:
    """The usual evaluation crop: the middle 224/256 of the short side, resized bicubically."""
    half = min(image.size) * 224 / 256 / 2
    x, y = image.width / 2, image.height / 2
    box = (x - half, y - half, x + half, y + half)
    return image.resize((side, side), Image.Resampling.BICUBIC, box)
