"""Folders of photos without labels: which to train on, which to probe, and any class folders."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common import checkpoint, flags, log
from common.augment import Box
from common.cli import Parser
from common.data.demo import demo_folder
from common.data.files import PathList
from common.data.fingerprints import digest, of_files
from common.data.images import list_images, read_image, to_tensor
from common.errors import UserError, some
from common.methods.patch_contrast.demo import write_scenes
from common.methods.patch_contrast.splits import find_splits


def add_data_flags(parser: Parser) -> None:
    add = parser.group("data", modes=["train", "eval"])
    add("--data_root", None, "folder of photos; val/ and test/ in it are held out", type=flags.path)
    add("--val_root", None, "folder of photos for the probes", type=flags.path)
    about = "without --val_root or val/, hold out a tenth of the photos, but at most this many"
    add("--val_images", 1000, about, type=flags.non_negative_int)
    about = "most training photos that vote in the kNN probe; 0 turns it off"
    add("--knn_images", 20000, about, type=flags.non_negative_int)


class Photos:
    """Images below `root`. An image's class is the first folder on the way down to it."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.root = root
        self.paths = PathList(paths)
        names = [path.parts[len(root.parts) :] for path in paths]
        self.classes = np.array([parts[0] if len(parts) > 1 else "" for parts in names])
        # Fingerprints of the names, so that neither the seed nor moving the folder changes a pick.
        self._keys = np.array([int(digest(parts), 16) for parts in names], np.uint64)

    def __len__(self) -> int:
        return len(self.paths)

    def pick(self, count: int) -> "Photos":
        """`count` of the images, or all if there are no more."""
        return self._subset(np.argsort(self._keys)[:count])

    def without_pick(self, count: int) -> "Photos":
        return self._subset(np.argsort(self._keys)[count:])

    def describe(self, role: str) -> dict[str, int | str]:
        """What the images are, wherever `root` lies."""
        return {
            f"{role} images": len(self),
            f"{role} file names": digest([self._keys]),
            f"{role} file contents": of_files(self.paths),
        }

    def _subset(self, indices: np.ndarray) -> "Photos":
        indices = np.sort(indices)
        subset = Photos(self.root, [self.paths[index] for index in indices])
        subset.classes = self.classes[indices]
        return subset

    def by_split(self) -> dict[str, "Photos"]:
        """The images of "train", "val" and "test", with their classes, if folders name splits."""
        folders = [path.parts[len(self.root.parts) : -1] for path in self.paths]
        places = find_splits(set(folders))
        if not places:
            return {}
        splits, classes = np.array([places[folder] for folder in folders]).T
        parts = {}
        for split in np.unique(splits).tolist():
            parts[split] = self._subset(np.flatnonzero(splits == split))
            parts[split].classes = classes[splits == split]
        return parts


class SingleViews:
    """A dataset: the centre of each image or, if `whole`, all of it squashed to a square.

    In place of `Photos`, it takes a list of whatever `read_image` does.
    """

    def __init__(self, photos: Photos | list[Any], side: int, whole: bool = False) -> None:
        self.photos = photos
        self.side = side
        self.whole = whole

    def __len__(self) -> int:
        return len(self.photos)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        inputs = self.photos if isinstance(self.photos, list) else self.photos.paths
        image = read_image(inputs[index], least_side=self.side)
        if self.whole:
            return {"image": to_tensor(Box(0, 0, *image.size).view(image, self.side))}
        return {"image": to_tensor(_centre_view(image, self.side))}


def read_photos(root: str | Path, flag: str) -> Photos:
    return Photos(Path(root), list_images(root, flag))


def read_training_data(args: Namespace, batch_size: int | None = None) -> tuple[Photos, Photos]:
    """Training and validation photos, from --data_root, --val_root and --val_images.

    Holding out leaves a whole batch to train on: of `batch_size`, or else of --batch_size.
    """
    data_root, val_root = args.data_root, args.val_root
    if args.demo:
        if val_root:
            raise UserError("--val_root needs training data too: give --data_root")
        folder = demo_folder("scenes-1", write_scenes, "--data_root FOLDER [--val_root FOLDER]")
        data_root, val_root = folder / "train", folder / "val"
    train, val = _train_and_val(read_photos(data_root, "--data_root"), args)
    if val_root:
        val = read_photos(val_root, "--val_root")
        if both := sorted(set(val.paths) & set(train.paths)):
            log.warn(f"{len(both)} validation images are training images too: {some(both)}")
    if val:
        return train, val

    spare = len(train) - (batch_size or args.batch_size)
    held_out = min(args.val_images, len(train) // 10, spare)
    if held_out <= 0:
        log.warn("no --val_root, and no image held out: the probe scores training images")
        return train, train.pick(1000)
    log.info(f"no --val_root given: holding out {held_out} training images (--val_images)")
    return train.without_pick(held_out), train.pick(held_out)


def _train_and_val(photos: Photos, args: Namespace) -> tuple[Photos, Photos | None]:
    """The photos of --data_root to train on, and those in its val/ folder."""
    parts = photos.by_split()
    if not parts:
        return photos, None
    if parts.keys() != {"train"} and _run_ignored_splits(photos, args):
        log.warn(
            f"this run has trained on the val/ or test/ folder in {photos.root} too, so the folder "
            "is still read as one set, and kNN may take splits for classes. A new run holds them "
            "out: start one in another --out_dir."
        )
        return photos, None
    if "train" not in parts:
        raise UserError(
            f"--data_root: {photos.root} has only validation or test folders, which are not "
            "trained on. To train on one, give that folder itself."
        )
    uses = {"train": "for training", "val": "for the probes", "test": "left out"}
    if args.val_root:
        uses["val"] = "left out for --val_root"
    for split, part in parts.items():
        example = part.paths[0].relative_to(photos.root)
        log.info(f"--data_root has splits: {len(part)} images such as {example} are {uses[split]}")
    if "val" in parts and "val_images" in args.given and not args.config:
        log.warn(f"--val_images has no effect, since {photos.root} has a validation folder")
    return parts["train"], parts.get("val")


def _run_ignored_splits(photos: Photos, args: Namespace) -> bool:
    """Whether the run that is resumed or scored drew its training images from all of `photos`."""
    path = getattr(args, "resume_from", None)
    if args.mode == "eval":
        path = checkpoint.find(args.checkpoint)
    stored = checkpoint.load(path, verify=False).get("data", {}) if path else {}
    if "training images" not in stored:
        return False
    held_out = len(photos) - stored["training images"]
    described = photos.without_pick(held_out).describe("training")
    # The names alone decide, since the first release stored no contents.
    return described["training file names"] == stored.get("training file names")


def read_validation_data(args: Namespace) -> tuple[Photos, Photos | None]:
    """The photos to score, which by default are the run's own, and those that vote in kNN."""
    can_vote = args.data_root and ("data_root" in args.given or Path(args.data_root).exists())
    if args.val_root and not can_vote:
        log.info("no kNN probe: it needs the training images, as --data_root")
        return read_photos(args.val_root, "--val_root"), None
    if args.demo and args.preset != "tiny":
        if probe_root := getattr(args, "probe_root", None):
            return read_photos(Path(probe_root, "val/images"), "--probe_root"), None
        raise UserError("--mode eval needs --val_root, and --data_root too for the kNN probe")
    stored = checkpoint.load(checkpoint.find(args.checkpoint), verify=False).get("args", {})
    train, val = read_training_data(args, stored.get("batch_size"))  # hold out what the run did
    return val, knn_bank(train, val, args.knn_images)


def knn_bank(train: Photos, val: Photos, limit: int) -> Photos | None:
    """The training images that vote in the kNN probe, if the two sets allow one."""
    known, wanted = set(train.classes.tolist()), set(val.classes.tolist())
    if not limit or "" in known | wanted:
        log.info("no kNN probe: it needs --knn_images above 0, and every image in a class folder")
        return None
    if len(known) < 2 or not known & wanted:
        log.info("no kNN probe: it needs two training classes or more, and one in both sets")
        return None
    if set(val.paths) <= set(train.paths):
        log.info("no kNN probe: every validation image would find itself")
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
