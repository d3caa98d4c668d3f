"""Checks that the flags agree with each other, and that a checkpoint fits the flags and data."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import flags
from common.cli import note_idle
from common.errors import UserError, refuse_if, some
from common.methods.neural.layouts import Recording
from common.methods.neural.model import Tower, is_local

_ADAMW_FLAGS = (
    "epochs lr_init lr_decay weight_decay gain shift noise zscore compile stop_after profile "
    "gradient_accumulation_steps shard_optimizer log_every eval_every save_every"
)


def check_flags(args: Namespace) -> None:
    if args.mode in ("predict", "interpret"):
        refuse_if(not args.output, f"--mode {args.mode} needs --output")
    refuse_if(args.mode == "interpret" and not args.bank, "--mode interpret needs --bank")
    if is_local(args.backbone):
        refuse_if(not args.pretrained, "--pretrained 0 needs a timm name as --backbone")
    else:
        refuse_if(args.quick_gelu is not None, "--quick_gelu is for a file of CLIP weights")
    if not args.layers:
        refuse_if("grid" in args.given and not args.config, "--grid needs --layers")
    idle = _ADAMW_FLAGS if args.solver == "ridge" else "alphas cv"
    note_idle(args, idle, f"with --solver {args.solver}")
    if args.mode == "compare":
        refuse_if(not (args.against and args.output), "--mode compare needs --against and --output")
    if args.folds is not None:
        is_typed = "folds" in args.given and not args.config
        problem = "--folds is for training. --mode eval repeats the run's own folds, if it has any"
        refuse_if(args.mode == "eval" and is_typed, problem)
        refuse_if(args.folds < 2, "--folds: expected at least 2")
        refuse_if(args.solver != "ridge", "--folds needs --solver ridge")
        note_idle(args, "val_share", "with --folds")
    if args.bank_tags:
        note_idle(args, "sidecar_suffix", "with --bank_tags")
    if args.features:
        problem = "--mode interpret needs a backbone, and this model was fitted on --features"
        refuse_if(args.mode == "interpret", problem)
        idle = "backbone pretrained quick_gelu layers grid image_size cache_dir gain shift noise"
        note_idle(args, idle, "with --features")


def check_tower_flags(args: Namespace, stored: dict[str, Any], path: Path) -> None:
    """Refuse flags for other features than the checkpoint's. A local --backbone may have moved."""
    if "image_size" not in args.given:
        args.image_size = stored["image_size"]  # the backbone may have chosen it
    names = ["pretrained", "quick_gelu", "image_size", "layers", "grid"]
    if not (is_local(args.backbone) and is_local(stored["backbone"])):
        names.insert(0, "backbone")
    for name in names:
        if getattr(args, name) != stored[name]:
            raise UserError(f"{path} was fitted with --{name} {stored[name]}")


def check_moved_backbone(args: Namespace, stored: dict[str, Any], tower: Tower, path: Path) -> None:
    """The checkpoint's own `tower` is used, so a new --backbone must not hold other weights."""
    # A relative path to a folder that is gone reads like a name on Hugging Face.
    is_new = stored["backbone"] not in (args.backbone, flags.path(args.backbone))
    is_gone = Path(args.backbone).is_absolute() and not Path(args.backbone).exists()
    if is_new and not is_gone and Tower(args).fingerprint() != tower.fingerprint():
        raise UserError(f"{path} was fitted with other weights than --backbone {args.backbone} has")


def tower_for_read_out(
    build: Callable[[Namespace], Tower], args: Namespace, fingerprint: str | None, path: Path
) -> Tower:
    """The tower that the flags give the .chkpt at `path`. An export holds its `fingerprint`."""
    try:
        tower = build(args)
    except UserError as error:
        raise UserError(
            f"{path} holds only a read-out, and needs the backbone {args.backbone}. Make that "
            f"available, or use the run's checkpoint, which includes it. {error}"
        ) from error
    if fingerprint and fingerprint != tower.fingerprint():
        raise UserError(
            f"{path} was fitted on other features than --backbone {args.backbone} gives"
        )
    return tower


def responds_with(model: Any, subject: str, features: Tensor, expected: Tensor) -> bool:
    """Whether `model.respond` gives `expected`, apart from rounding, which is 0.001 in TF32."""
    largest_error = (model.respond(subject, features) - expected).nan_to_num().abs().max()
    return bool(largest_error <= 0.01 * expected.nan_to_num().abs().max())


def checked_read_out(model: Any, subject: str) -> tuple[Tensor, Tensor]:
    """`model.read_out(subject)`, unless an edited model computes something else."""
    weight, bias = model.read_out(subject)
    features = F.normalize(torch.randn(4, weight.shape[1], device=weight.device), dim=1)
    linear = F.linear(features, weight, bias)  # [4, voxels]
    if not responds_with(model, subject, features, linear):
        raise UserError(
            "export and interpret need a linear model, but Encoder.read_out does not give what "
            "Encoder.forward computes. Edit it to match, or use the checkpoint with --mode predict."
        )
    return weight, bias


def subjects_to_score(
    found: list[Recording], fitted: dict[str, Any], args: Namespace
) -> list[Recording]:
    """Those `found` in the data that are among the `fitted` ones of --checkpoint."""
    path = args.checkpoint
    subjects = [subject for subject in found if subject.name in fitted]
    if not subjects or ("subject_id" in args.given and len(subjects) < len(found)):
        in_data = some(subject.name for subject in found)
        raise UserError(f"the model is of {some(fitted)}, the data of {in_data}: set --subject_id")
    for subject in subjects:
        facts = fitted[subject.name]
        problem = f"{path} has {facts['voxels']} voxels, but {subject.name}'s responses have"
        refuse_if(facts["voxels"] != subject.voxels, f"{problem} {subject.voxels}")
        if subject.space and facts.get("space") and not subject.space.matches(facts["space"]):
            raise UserError(
                f"{subject.name}'s responses have another grid, affine or mask than those that "
                f"{path} was fitted on, so their voxels lie elsewhere"
            )
    return subjects
