"""The data flags, and which of them go together."""

import copy
from argparse import Namespace

from common import checkpoint, flags
from common.cli import Parser
from common.data import splits
from common.data.demo import demo_folder
from common.errors import UserError, refuse_if
from common.methods.neural.demo import write_simulated_voxels

_PLAIN = ["images", "responses", "stimulus_ids", "val_images", "val_responses", "val_stimulus_ids"]
_PLAIN += ["regions", "noise_ceiling", "features", "val_features", "mask"]
_HDF5 = ["neural_activity_path", "image_path", "double_mask_path", "volume_functional_path"]
_HDF5 += ["early_visual_path"]
DATA_FLAGS = [*_PLAIN, "algonauts", *_HDF5]
GROUP_WORDS = ("none", "time")
_NEEDS = {  # one of these
    "images": ["responses"],
    "features": ["responses"],
    "responses": ["images", "features"],
    "stimulus_ids": ["images", "features"],
    "val_images": ["val_responses"],
    "val_features": ["val_responses"],
    "val_responses": ["val_images", "val_features"],
    "val_stimulus_ids": ["val_images", "val_features"],
    "neural_activity_path": ["image_path"],
    "image_path": ["neural_activity_path"],
    "early_visual_path": ["volume_functional_path"],
    "volume_functional_path": ["early_visual_path"],
}


def add_data_flags(parser: Parser) -> None:
    path = {"type": flags.path}
    paths = {"type": flags.path, "nargs": "+"}
    add = parser.group("data (several files are several subjects)", modes=["train", "eval"])
    add("--images", None, "the folder of stimuli", **path)
    add("--features", None, "your own (stimuli, features), in place of a backbone", **path)
    help = "(images, voxels), or a volume or surface for each; FILE:NAME picks an array"
    add("--responses", None, help, **paths)
    help = "each row's image name, for repeats or another order; FILE:COLUMN picks a column"
    add("--stimulus_ids", None, help, **paths)
    help = "what rows without ids follow, if several fit; natural has img2 before img10"
    add("--row_order", None, help, choices=["natural", "sorted", "trials"])
    help = "FILE[:COLUMN] with each row's run or session; none for independent rows; or time"
    add("--groups", None, help, type=lambda text: text if text in GROUP_WORDS else flags.path(text))
    add("--mask", None, "a map of the voxels to model: those above 0", **paths)
    add("--val_images", None, "folder of the stimuli to score on", **path)
    add("--val_features", None, "the features of the stimuli to score on", **path)
    add("--val_responses", None, "the responses to --val_images", **paths)
    add("--val_stimulus_ids", None, "the image name of each row of --val_responses", **paths)
    add("--val_share", 0.1, "share of stimuli held out if there is no scored set", type=flags.share)
    add("--regions", None, "a region label for each voxel, or an atlas; 0 is no region", **paths)
    help = "each voxel's explainable share of variance, 0 to 1; by default from the repeats"
    add("--noise_ceiling", None, help, **paths)
    splits.add_flags(parser)

    add = parser.group("data in other layouts", modes=["train", "eval"])
    add("--algonauts", None, "the Algonauts 2023 folder, or one subject's folder in it", **path)
    add("--subject_id", None, "subjects, as in 1,2; by default all in --algonauts, or 1", nargs="+")
    add("--neural_activity_path", None, "HDF5 responses, as in cortex_subj_{}.npy", **path)
    add("--image_path", None, "HDF5 images, as in image_data.h5py", **path)
    add("--double_mask_path", None, "the voxels to model, as in double_mask_HCP.pkl", **path)
    help = "the modelled voxels' places in the volume, as in volume_to_functional.pkl"
    add("--volume_functional_path", None, help, **path)
    add("--early_visual_path", None, "voxels to drop, as in subj0{}/prf-visualrois.nii.gz", **path)


def choose_sources(args: Namespace) -> Namespace:
    """A copy of `args` whose data flags name one whole layout: the demo's, if they named none.

    It also has the run that is resumed or scored, as `saved`, and whether the data `are_own`.
    """
    sources = copy.copy(args)
    given = args.given
    training = args.mode != "eval"

    # Data on the command line of --mode eval replaces the run's own.
    new_sets = {"val_images", "val_features", "algonauts", "neural_activity_path"} & given
    sources.are_own = training or not new_sets
    if not sources.are_own:
        inherited = _HDF5 if "neural_activity_path" in given else []
        inherited = ["mask"] if "val_responses" in given else inherited
        for name in {*DATA_FLAGS, "folds", "groups", "row_order"} - {*given, *inherited}:
            setattr(sources, name, None)
    elif not training and {"images", "features", "responses", "stimulus_ids"} & given:
        problem = "--mode eval takes the set to score as --val_images and --val_responses"
        refuse_if(not args.config, f"{problem}, or --val_features")

    source = args.resume_from if training else args.checkpoint
    sources.saved = checkpoint.load(checkpoint.find(source), verify=False) if source else {}
    own = sources.saved if sources.are_own else {}
    sources.is_older = own.get("seen", {}).get("is_older", False)
    is_regrouped = not training and "groups" in given
    sources.own_facts = {} if is_regrouped else own.get("about", own).get("subjects", {})

    if not any(getattr(sources, name) for name in DATA_FLAGS):
        if not training and args.preset != "tiny":
            raise UserError("--mode eval needs data: --val_images and --val_responses, or a layout")
        real_flags = "--images FOLDER --responses FILE.npy [--solver ridge], or --algonauts FOLDER"
        folder = demo_folder("simulated-voxels-1", write_simulated_voxels, real_flags)
        sources.images, sources.responses = folder / "train", [folder / "train.npy"]
        sources.val_images, sources.val_responses = folder / "val", [folder / "val.npy"]
        sources.regions = [folder / "regions.txt"]
        sources.noise_ceiling = [folder / "ceiling.npy"]
    _check_layout([name for name in DATA_FLAGS if getattr(sources, name)], training)
    problem = "--groups FILE needs rows, and --neural_activity_path holds its trials by name"
    refuse_if(sources.neural_activity_path and sources.groups not in (None, *GROUP_WORDS), problem)
    return sources


def _check_layout(given: list[str], training: bool) -> None:
    first_flags = []  # one for each layout that is in use
    for layout in (_PLAIN, ["algonauts"], _HDF5):
        first_flags += [f"--{name}" for name in given if name in layout][:1]
    mixed = " and ".join(first_flags)
    refuse_if(len(first_flags) > 1, f"{mixed} belong to different layouts. Give one of them.")
    for flag, needed in _NEEDS.items():
        is_alone = flag in given and not set(needed) & set(given)
        refuse_if(is_alone, f"--{flag} needs --{' or --'.join(needed)}")

    if "responses" in given and "val_responses" in given:
        for flag in ("images", "features"):
            is_alone = (flag in given) != (f"val_{flag}" in given)
            refuse_if(
                is_alone, f"with a set to score, give both --{flag} and --val_{flag}, or none"
            )
    has_plain_files = "responses" in given or ("val_responses" in given and not training)
    if not (has_plain_files or "algonauts" in given or "neural_activity_path" in given):
        raise UserError(f"--{given[0]} needs data too: give --images and --responses, or a layout")
