"""What a model takes from a stored file: its tags, its word vectors and the weights that fit."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint, distributed, log
from common.backbones import fit_positions
from common.data.tags.tag_cells import tag_key
from common.errors import UserError, refuse_if, some
from common.methods.tagger.labels import read_vocabulary, read_word_vectors, without
from common.methods.tagger.published import TaggerFile


def restore_model(
    build: Callable[..., Any], args: Namespace
) -> tuple[Any, TaggerFile, dict[str, Any]]:
    """The model in --checkpoint, its file, and its `about`. `build` is the script's Tagger."""
    start = TaggerFile(args.checkpoint)
    about = dict(start.about)
    class_map = args.class_map if _is_to_be_read("class_map", start, args) else None
    vectors = start.live.get("head.vectors")
    if args.zsl and _is_to_be_read("word_vectors", start, args):  # perhaps tags never trained on
        names = read_vocabulary(class_map) if class_map else None
        about["tags"], array = read_word_vectors(args.word_vectors, names)
        about.pop("thresholds", None)
        about.pop("all_tags", None)
        vectors = torch.from_numpy(array)
        start.live["head.vectors"] = start.ema["head.vectors"] = vectors
    else:
        all_tags = start.all_tags(class_map)
        about["tags"] = start.outputs_among(all_tags)
        if about.get("all_tags"):
            about["all_tags"] = all_tags

    args.pretrained = False  # the file has every weight, so download none
    sizes = [(args.image_size, 2 * args.image_size)] if args.arb else []  # a ViT must expect any
    model = build(args, about["tags"], start, vectors, sizes)
    if args.weights and start.ema is start.live:
        log.warn(f"--weights has no effect: {start.path} holds only one set")
    about["weights"] = start.choice if start.ema is start.live else args.weights or start.choice
    chosen = start.ema if about["weights"] == "ema" else start.live
    checkpoint.load_weights(model, chosen, start.path)
    return model.to(distributed.device()).eval(), start, about


def _is_to_be_read(flag: str, start: TaggerFile, args: Namespace) -> bool:
    """Whether the flag is given, unless it only repeats the run's own path to a file now gone."""
    path = getattr(args, flag)
    if flag not in args.given or not path:
        return False
    return Path(path).exists() or path != start.settings.get(flag)


def fixed_tags(start: TaggerFile | None, args: Namespace) -> list[str] | None:
    """The tags of --ckpt, or those of a resumed run whose --class_map is gone, excluded or not."""
    if start and args.resume_from and args.class_map and not Path(args.class_map).exists():
        log.info(f"--class_map: {args.class_map} is gone, so the run uses the tags that it stored")
        return start.about.get("all_tags") or start.about["tags"]
    if not (start and args.ckpt):
        return None
    tags = start.all_tags(args.class_map)
    refuse_if(
        without(tags, args.exclude_tags or []) != start.outputs_among(tags),
        f"--exclude_tags would change the tags of --ckpt {start.path}: fine-tune with --model_path",
    )
    return tags


def word_vectors(start: TaggerFile | None, tags: list[str], args: Namespace) -> Tensor:
    """[tags, vector size] for --zsl. A resumed run has stored its own, and needs no file."""
    path = args.word_vectors
    if not (start and args.resume_from):
        return torch.from_numpy(read_word_vectors(path, tags)[1])
    stored = start.live["head.vectors"]
    if not Path(path).exists():
        log.info(f"--word_vectors: {path} is gone, so the run uses the vectors that it stored")
    elif not args.ckpt and tags == start.about["tags"]:  # --ckpt brings its own; `Run` checks tags
        today = torch.from_numpy(read_word_vectors(path, tags)[1])
        refuse_if(
            not torch.equal(today, stored),
            f"--word_vectors: {path} has changed since {start.path}. "
            "Restore it, or start anew in another --out_dir.",
        )
    return stored.clone()


@torch.no_grad()
def start_from(model: Any, start: TaggerFile) -> None:
    """Load what fits. A tag that `start` knows keeps its query, its weights and its bias."""
    own, old = model.state_dict(), start.chosen
    table, stem = "backbone.net.pos_embed", "backbone.net.patch_embed.proj.weight"
    if {table, stem} <= own.keys() & old.keys() and own[stem].shape == old[stem].shape:
        old = old | {table: fit_positions(old[table], model.backbone.net)}  # for another size
    is_zero_shot = "head.vectors" in own
    per_tag = ["head.queries", "head.slots", "head.vectors"]
    if not is_zero_shot:
        per_tag += ["head.weight", "head.bias"]
    shared = [name for name in own if name not in per_tag]
    fresh = [name for name in shared if name not in old or old[name].shape != own[name].shape]
    fitting = {name: old[name] for name in shared if name not in fresh}
    if not any(value.ndim > 1 for value in fitting.values()):
        raise UserError(f"--model_path: no weight in {start.path} fits this --model_name")
    model.load_state_dict(fitting, strict=False)
    log.info(f"{start.path}: loaded {len(fitting)} of {len(shared)} tensors that all tags share")
    if fresh:
        log.warn(f"{len(fresh)} tensors start afresh: {some(fresh)}")
    if not is_zero_shot:
        _keep_known_tags(model.head, model.tags, start)


def _keep_known_tags(head: Any, tags: list[str], start: TaggerFile) -> None:
    old_index = {tag_key(tag): index for index, tag in enumerate(start.about.get("tags", []))}
    kept = [(i, old_index[tag_key(tag)]) for i, tag in enumerate(tags) if tag_key(tag) in old_index]
    weight = start.chosen.get("head.weight", torch.empty(0))
    if not kept or weight.ndim != head.weight.ndim or weight.shape[1] != head.weight.shape[1]:
        log.warn(f"no tag keeps its weights: {start.path} has other tags, no names or another head")
        return
    now, before = torch.tensor(kept).T  # each kept tag's index in the new and the old vocabulary
    head.bias[now] = start.chosen["head.bias"][before]
    if hasattr(head, "slots"):
        _keep_slots(head, start.chosen, now, before)
    else:
        head.weight[now] = weight[before]
    log.info(f"{len(kept)} tags keep what they learned, and {len(tags) - len(kept)} are new")


def _keep_slots(head: Any, old: dict[str, Tensor], now: Tensor, before: Tensor) -> None:
    """In an ML-Decoder head, a kept tag stays in its group and column. New tags take free slots."""
    groups, _, per_group = head.weight.shape
    old_groups, _, old_per_group = old["head.weight"].shape
    log.info(f"the head has {groups} groups: --num_of_groups cannot remove old ones")
    group = old["head.slots"][before] // old_per_group
    column = old["head.slots"][before] % old_per_group
    taken = group * per_group + column
    head.queries[:old_groups] = old["head.queries"]
    head.weight[group, :, column] = old["head.weight"][group, :, column]
    head.slots[now] = taken

    # Going column by column spreads the new tags over the groups.
    by_column = torch.arange(groups * per_group).view(groups, per_group).T.flatten()
    free = by_column[~torch.isin(by_column, taken)]
    is_new = ~torch.isin(torch.arange(len(head.slots)), now)
    head.slots[is_new] = free[: int(is_new.sum())]
