"""Predictions, Algonauts submissions and exports. `restore` and `extract` are the script's."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import checkpoint, flags, log
from common.data.arrays import write_array
from common.data.files import output_file
from common.data.images import list_images
from common.data.tables import write_csv
from common.errors import UserError, some
from common.methods.neural.checks import checked_read_out
from common.methods.neural.layouts import HEMISPHERES, algonauts_images, algonauts_subjects
from common.methods.neural.model import CLIP
from common.methods.neural.stimuli import Stimuli
from common.resume import stored_args


def write_predictions(restore: Callable, extract: Callable, args: Namespace) -> None:
    """Write each subject's responses to the images in --input, and a table that names the rows."""
    source = flags.path(args.input)
    if folders := algonauts_subjects(source):
        return write_submission(restore, extract, folders, args)
    stimuli = Stimuli(list_images(source, "--input"))
    model, subjects = restore(args)

    # Measured responses may be called subj01.npy too. Only a prediction has the table beside it.
    paths = output_paths(args, list(subjects), ".npy")
    for path in paths.values():
        table = path.with_suffix(".images.csv")
        if path.exists() and not table.exists():
            raise UserError(f"--output: {path} exists, and is no prediction. Choose another name.")
        output_file(table, table.name, signature=b"row,image")

    features = extract(model, stimuli, stimuli.content_keys(), args)  # [images, features]
    for name, path in paths.items():
        responses = model.respond(name, features).cpu().numpy()  # [images, voxels]
        table = path.with_suffix(".images.csv")
        write_array(path, responses)
        write_csv(table, ["row", "image"], enumerate(map(str, stimuli.names)))
        log.info(f"wrote {path}, of shape {responses.shape}; {table.name} names the rows")


def write_submission(
    restore: Callable, extract: Callable, folders: dict[str, Path], args: Namespace
) -> None:
    """Write the responses to the test images in Algonauts' `folders`, a file a hemisphere."""
    model, subjects = restore(args)
    names = [name for name in subjects if name in folders and subjects[name].get("hemispheres")]
    if not names:
        raise UserError(f"a submission needs a model trained with --algonauts on {some(folders)}")
    for name in names:
        stimuli = Stimuli(algonauts_images(folders[name], "test"))
        features = extract(model, stimuli, stimuli.content_keys(), args)
        responses = model.respond(name, features).cpu()  # [images, voxels]
        halves = responses.split(subjects[name]["hemispheres"], dim=1)
        for side, half in zip(HEMISPHERES, halves, strict=True):
            write_array(Path(args.output, name, f"{side}_pred_test.npy"), half.numpy())
        log.info(f"wrote the predictions for {len(stimuli)} images to {Path(args.output, name)}")


def write_read_outs(model: Any, subjects: dict[str, Any], args: Namespace) -> None:
    """Write a .chkpt for each subject. The published code reads its "network". The other entries
    let the script build and check the tower again."""
    extras = {"format": 1, "args": stored_args(args), "tower": model.tower.fingerprint()}
    for name, path in output_paths(args, list(subjects), ".chkpt").items():
        weight, bias = checked_read_out(model, name)
        network = {"linear.weight": weight.cpu(), "linear.bias": bias.cpu()}
        checkpoint.save(path, {"network": network, "subjects": {name: subjects[name]}, **extras})
        log.info(f"wrote {path}")
    if args.layers or model.tower.width != 512 or model.tower.spec["name"] != CLIP:
        log.warn("the published code cannot use this read-out: it has CLIP ViT-B/32 features only")


def output_paths(args: Namespace, subjects: list[str], suffix: str) -> dict[str, Path]:
    """Each subject's file. --output is a folder, or the file of a model's only subject."""
    paths = {name: output_file(args.output, name + suffix) for name in subjects}
    if len(set(paths.values())) < len(paths):
        raise UserError(f"--output must be a folder, since the model has {len(paths)} subjects")
    inputs = [*(args.responses or []), *(args.val_responses or []), args.checkpoint]
    inputs = [Path(name).resolve() for name in inputs]
    for path in paths.values():
        if path.resolve() in inputs:
            raise UserError(f"--output would overwrite {path}. Choose another name.")
    return paths
