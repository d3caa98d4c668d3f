"""A study: its stimuli, and each subject's responses to them. All ranks read it together."""

import copy
import hashlib
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from common import checkpoint, distributed, log, precision
from common.cache import cache_folder
from common.data import splits
from common.data.demo import demo_folder
from common.data.files import PathList
from common.data.fingerprints import digest, hashes
from common.data.images import read_image
from common.errors import Unreadable, UserError, refuse_if, some
from common.loader import check_bad_share
from common.methods.neural import arrays, demo, layouts, splitting
from common.methods.neural.splitting import Subject
from common.row_cache import RowCache

_PLAIN = ["images", "responses", "stimulus_ids", "val_images", "val_responses", "val_stimulus_ids"]
_PLAIN += ["regions", "noise_ceiling", "features", "val_features", "mask"]
_HDF5 = ["neural_activity_path", "image_path", "double_mask_path", "volume_functional_path"]
_HDF5 += ["early_visual_path"]
DATA_FLAGS = [*_PLAIN, "algonauts", *_HDF5]
GROUP_WORDS = ("none", "time")
# Flags that leave an image's features alone, or show in the weights. A copy's own might not.
_NOT_IN_CACHE = {*DATA_FLAGS, "row_order", "groups", "group_by", "val_share", "subject_id", "seed"}
_NOT_IN_CACHE |= {"preset", "epochs", "gradient_accumulation_steps", "batch_size", "backbone"}
_NOT_IN_CACHE |= {"lr_init", "lr_decay", "weight_decay", "gain", "shift", "noise", "zscore"}
_NOT_IN_CACHE |= {"solver", "alphas", "cv", "folds"}
_NO_BYTES = (0, int(hashlib.sha256().hexdigest()[:16], 16))  # of unreadable and of empty files


@dataclass
class Stimuli:
    """`names` are paths, images in memory or, with an HDF5 `archive`, its uint8 [H, W, 3] datasets.
    `keys` stand for their content, and by default are the files' hashes."""

    names: Any
    keys: Any = ()
    archive: str | None = None

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int, least_side: int | None = None) -> Image.Image:
        if self.archive is None:
            return read_image(self.names[index], least_side)
        try:
            with arrays.open_hdf5(self.archive) as file:
                return read_image(file[str(self.names[index])][()])
        except (KeyError, OSError, UserError) as error:
            raise Unreadable(f"{self.names[index]} in {self.archive}", error) from error

    def cache(self, row: np.dtype, what: str, maker: object, args: Namespace) -> RowCache:
        """The entry with `what` the function `maker` makes of each. It is yet to be filled."""
        fixed = {name for name, kind in args._flags.kinds.items() if kind in ("model", "fixed")}
        chosen = [(name, getattr(args, name)) for name in sorted(fixed - _NOT_IN_CACHE)]
        identity = [what, chosen, precision.chosen(args), *(self.keys or hashes(self.names))]
        return RowCache(cache_folder("features", args.cache_dir), row, identity, [maker])


def _content_keys(names: list[str], archive: str | None, root: str) -> list[str]:
    """Of each image's bytes. If it has none, of its name below `root`: the loader will count it."""
    if not archive:
        found = zip((name.removeprefix(root) for name in names), hashes(names), strict=True)
        return [digest([name]) if key in _NO_BYTES else f"{key:016x}" for name, key in found]
    stimuli = Stimuli(names, archive=archive)

    def key_of(index: int) -> str:
        try:
            pixels = np.asarray(stimuli.read(index))
        except Unreadable:
            return digest([names[index]])
        return digest([pixels.shape, pixels])

    return distributed.shared_map(key_of, range(len(names)))


def smooth_resize(pixels: np.ndarray, side: int) -> np.ndarray:
    """Squash [H, W, C] to float32 [C, side, side], with scikit-image's arithmetic: a Gaussian blur
    against aliasing, then linear interpolation, both with mirrored edges."""
    factors = np.array(pixels.shape[:2]) / side
    planes = pixels.transpose(2, 0, 1).astype(np.float32)
    planes = ndimage.gaussian_filter(planes, [0, *(factors - 1).clip(0) / 2], mode="mirror")
    zoomed = [ndimage.zoom(x, 1 / factors, order=1, mode="mirror", grid_mode=True) for x in planes]
    return np.stack(zoomed)


class Study:
    """What the data flags name. --mode eval reads no more than it needs to score.

    `stimuli` are those of all subjects, each once, and `features` [stimuli, D] are from --features.
    `split` turns the `recordings` into `subjects`, and into `tests` that score a test/ folder.
    """

    def __init__(self, args: Namespace) -> None:
        source = args.checkpoint if args.mode == "eval" else args.resume_from
        saved = checkpoint.load(checkpoint.find(source), verify=False) if source else {}
        # Data on the command line of --mode eval replaces the run's own.
        new_sets = {"val_images", "val_features", "algonauts", "neural_activity_path"} & args.given
        is_own = args.mode != "eval" or not new_sets
        self._facts = saved.get("about", saved).get("subjects", {}) if is_own else {}
        self._args = args = _choose_sources(args, is_own)
        args.reads_split_names = not is_own or saved.get("seen", {}).get("reads_split_names", True)

        self.recordings = layouts.read(args)
        self.subjects: list[Subject] = []
        self.tests: list[Subject] = []
        # A run's subjects keep their names, whatever their Algonauts folders are called now.
        is_whole_folder = args.algonauts and "subject_id" not in args.given
        if is_whole_folder and "step" in saved and len(self._facts) == len(self.recordings):
            for recording, name in zip(self.recordings, self._facts, strict=True):
                recording.name = name
        for recording in self.recordings:
            _check_voxels(recording)
            # --groups names the runs of the training rows, or of a new set to score.
            trials = recording.train if is_own else recording.val or recording.train
            if trials and args.groups not in (None, *GROUP_WORDS):
                trials.runs = layouts.read_runs(args.groups, len(trials.names))
        self._gather_stimuli()

    def _gather_stimuli(self) -> None:
        """Stimuli are known by content, so two names may be one."""
        sets = [trials for each in self.recordings for trials in (each.train, each.val) if trials]
        archive = self._args.image_path
        self.has_images = not sets[0].keys
        name_of: dict[str, str] = {}
        features_of: dict[str, np.ndarray] = {}
        for trials in sets:
            root = trials.root if self._args.reads_split_names else ""  # as older runs had it
            trials.keys = trials.keys or _content_keys(trials.names, archive, root)
            name_of |= zip(trials.keys, trials.names, strict=True)
            if trials.features is not None:
                features_of |= zip(trials.keys, trials.features, strict=True)
        index_of = {key: index for index, key in enumerate(name_of)}
        for trials in sets:
            trials.shown = [index_of[key] for key in trials.keys]
            trials.ids = [key if self.has_images else digest([name_of[key]]) for key in trials.keys]
        self.stimuli = Stimuli(PathList(name_of.values()), list(name_of), archive)
        self.description = {"the stimuli's checksum": digest(name_of)}  # for `Run`
        self.features: Tensor | None = None
        if features_of:
            widths = {len(row) for row in features_of.values()}
            refuse_if(len(widths) > 1, f"--features and --val_features differ in width: {widths}")
            self.features = torch.from_numpy(np.stack(list(features_of.values())))
            self.description["the features' checksum"] = digest(self.features.numpy())

    def split(self, features: Tensor) -> None:
        """`features` [stimuli, D] show how the trials are related, and which images can be read."""
        args = self._args
        facts = {} if args.mode == "eval" and "groups" in args.given else self._facts
        while self.recordings:  # one at a time, so that only one subject's responses are held twice
            recording = self.recordings.pop(0)
            gap = facts.get(recording.name, {}).get("gap")
            subject, test = splitting.split(recording, features.numpy(), gap, args)
            self.subjects.append(subject)
            self.tests += [test] if test else []
            self.description |= subject.describe()
        for subject in [*self.subjects, *self.tests]:
            images, subject.val = subject.val.images, subject.val.readable(features)
            unread = [str(self.stimuli.names[i]) for i in np.setdiff1d(images, subject.val.images)]
            problem = f"that {subject.name} is scored on cannot be read"
            check_bad_share(unread, len(images), problem, args)
            refuse_if(len(subject.val.images) < 3, f"each set of {subject.name} needs 3 images")

    def seen(self) -> dict[str, Any]:
        """For `Run`. What another script may take from it is the backbone, which saw no labels."""
        trained = splits.pack(*(splitting.as_hashes(each.train.keys) for each in self.subjects))
        reads = self._args.reads_split_names
        return {"trained": trained, "with_labels": False, "reads_split_names": reads}

    def keep_fitted(self, fitted: dict[str, Any]) -> None:
        """For --mode eval: keep the recordings of the subjects that --checkpoint has `fitted`."""
        names = [each.name for each in self.recordings]
        self.recordings = [each for each in self.recordings if each.name in fitted]
        is_missed = "subject_id" in self._args.given and len(self.recordings) < len(names)
        problem = f"the model is of {some(fitted)}, and the data of {some(names)}: set --subject_id"
        refuse_if(is_missed or not self.recordings, problem)
        for recording in self.recordings:
            facts, space = fitted[recording.name], recording.space
            problem = f"the model has {facts['voxels']} voxels of {recording.name}, and the data"
            refuse_if(facts["voxels"] != recording.voxels, f"{problem} {recording.voxels}")
            if space and facts.get("space") and not space.matches(facts["space"]):
                raise UserError(f"{problem} as many, which lie elsewhere: check grid, affine, mask")
            recording.regions = recording.regions or facts["regions"]


def _check_voxels(recording: layouts.Recording) -> None:
    """Warn of unusable voxels, and refuse a file that has no others."""
    for what, trials in (("responses", recording.train), ("scored responses", recording.val)):
        if trials and len(unusable := np.flatnonzero(~splitting.usable_voxels(trials.responses))):
            problem = f"{recording.name}'s {what} have {len(unusable)} constant or NaN voxels"
            refuse_if(len(unusable) == recording.voxels, f"{problem}, and no others")
            log.warn(f"{problem}, which stay NaN: {some(unusable)}")
    if (ceiling := recording.ceiling) is not None:
        is_bad = ceiling.shape != (recording.voxels,) or (ceiling < 0).any() or (ceiling > 1).any()
        problem = f"{recording.name} needs {recording.voxels} noise ceilings from 0 to 1"
        refuse_if(is_bad, f"{problem}. Divide percentages by 100.")


def _choose_sources(args: Namespace, is_own: bool) -> Namespace:
    """A copy of `args` whose data flags name one layout: the demo's, if they named none."""
    args = copy.copy(args)
    if not is_own:
        inherited = _HDF5 if "neural_activity_path" in args.given else []
        inherited = ["mask"] if "val_responses" in args.given else inherited
        for name in {*DATA_FLAGS, "folds", "groups", "row_order"} - {*args.given, *inherited}:
            setattr(args, name, None)
    if not any(getattr(args, name) for name in DATA_FLAGS):
        problem = "--mode eval needs data: --val_images and --val_responses, or a layout"
        refuse_if(args.mode == "eval" and args.preset != "tiny", problem)
        real_flags = "--images FOLDER --responses FILE.npy [--solver ridge], or --algonauts FOLDER"
        folder = demo_folder("simulated-voxels-1", demo.write_simulated_voxels, real_flags)
        args.images, args.responses = f"{folder}/train", [f"{folder}/train.npy"]
        args.val_images, args.val_responses = f"{folder}/val", [f"{folder}/val.npy"]
        args.regions, args.noise_ceiling = [f"{folder}/regions.txt"], [f"{folder}/ceiling.npy"]

    given = {name for name in DATA_FLAGS if getattr(args, name)}
    is_mixed = not any(given <= {*layout} for layout in (_PLAIN, ["algonauts"], _HDF5))
    refuse_if(is_mixed, f"--{', --'.join(sorted(given))} belong to different layouts. Give one.")
    return args
