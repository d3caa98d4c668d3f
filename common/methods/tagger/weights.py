"""What a model takes from files: a stored model's tags and weights, and tags' vectors."""

import re
import statistics
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import backbones, checkpoint, flags, log
from common.data.label_files import tag_key, with_spaces
from common.data.tables import read_lines
from common.errors import UserError, refuse_if, some
from common.methods.tagger import published
from common.methods.tagger.data import read_vocabulary, without
from common.words import ImageText

_Weights = dict[str, Tensor]
_GROUPS = {"head.queries", "head.weight", "head.slots"}  # what places the tags in an ML-Decoder
_SHARED = ("backbone.", "head.decoder.", "head.norm", "head.projection")  # have no row for each tag
_ANYTHING = ["animal", "plant", "person", "face", "building", "vehicle", "machine", "tool"]
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Stored:
    """One of our checkpoints or exports, or a published file, with the weights under our names.

    `about` is what our files say of their model: tags, backbone, normalisation and thresholds.
    `sets` holds the "live" weights, the "ema" or both, and `chosen` are the model's own.
    A model that `is_tuned` from it may have other tags, and another backbone.
    """

    def __init__(self, path: str | Path, is_tuned: bool = False) -> None:
        self.path, self.is_tuned = checkpoint.find(path), is_tuned
        saved = checkpoint.load(self.path)
        self.about: dict[str, Any] = saved.get("about", {})
        self.flags: dict[str, Any] = saved["args"] if self.about else {}
        read = checkpoint.weights_in if self.about else published.translate
        choice = self.about.get("weights", "live")
        own, ema = read(saved), saved.get("ema")
        self.sets = {"live": own, "ema": read(ema)} if ema else {choice: own}
        if ema and not self.about:  # a published EMA skips BatchNorm
            self.sets["ema"] |= {name: own[name] for name in own if ".running_" in name}
        self.chosen = self.sets[choice]
        self.known: list[str] = self.about.get("tags", [])  # a published file names no tags
        has_groups = self.about and self.chosen.keys() >= _GROUPS  # a weight of [G, width, K]
        self.shape: Any = self.chosen["head.weight"].shape[::2] if has_groups else (1, 1)  # G, K

    def load_into(self, module: nn.Module, which: str, prefix: str = "") -> None:
        """The "live" or "ema" weights, or else the only ones, whose names start with `prefix`."""
        found = self.sets.get(which, self.chosen).items()
        own = {name.removeprefix(prefix): x for name, x in found if name.startswith(prefix)}
        checkpoint.load_weights(module, own, self.path)

    def has_backbone_of(self, args: Namespace) -> bool:
        """Except in fine-tuning, another path is a source that has moved."""
        is_same = self.flags.get("model_name") == args.model_name
        if self.about.get("backbone") and not (is_same or self.is_tuned):
            log.warn(f"--model_name has no effect: {self.path} holds its own backbone")
        return is_same if self.is_tuned else bool(self.about)

    def tags(self, class_map: str | None = None) -> tuple[list[str], list[str]]:
        """The outputs' names, and those with the excluded tags, in the order of the class numbers.

        A class map names outputs that only have numbers.
        """
        count = len(self.chosen.get("head.bias", [0]))
        outputs = self.about.get("tags") or [str(number) for number in range(count)]
        all_tags = self.about.get("all_tags") or outputs
        names = read_vocabulary(class_map) if class_map else all_tags
        if names in (outputs, all_tags):
            return outputs, all_tags
        refuse_if(
            all_tags != [str(number) for number in range(len(names))],
            f"--class_map: {class_map} has {len(names)} tags, which are not the {len(all_tags)} of "
            f"{self.path}, in their order. To change the tags, fine-tune with --model_path.",
        )
        return [names[int(number)] for number in outputs], names

    def choose(self, args: Namespace) -> None:
        """Apply the --weights, --class_map and --word_vectors of eval, predict or export."""
        choice = args.weights or self.about.get("weights", "live")
        refuse_if(choice not in self.sets, f"--weights: {self.path} has no {choice} weights")
        self.chosen, self.about["weights"] = self.sets[choice], choice
        class_map = args.class_map if "class_map" in args.given else None  # not the run's own
        if args.zsl and "word_vectors" in args.given:  # perhaps of tags that it never saw
            names = read_vocabulary(class_map) if class_map else None
            tags, vectors = read_word_vectors(args.word_vectors, names)
            for weights in self.sets.values():
                weights["head.vectors"] = vectors
            self.about.update(tags=tags, all_tags=None, thresholds=None)
        else:
            self.about["tags"], self.about["all_tags"] = self.tags(class_map)


def fixed_tags(start: Stored | None, args: Namespace) -> list[str] | None:
    """The tags of --ckpt, or those of a resumed run whose --class_map is gone, excluded or not."""
    if start and args.resume_from and args.class_map and not Path(args.class_map).exists():
        return start.tags()[1]
    if not (start and args.ckpt):
        return None
    outputs, all_tags = start.tags(args.class_map)
    refuse_if(
        without(all_tags, args.exclude_tags or []) != outputs,
        f"--exclude_tags would change the tags of --ckpt {start.path}: fine-tune with --model_path",
    )
    return all_tags


# ---------------------------------------------------------------------------------- fine-tuning


@torch.no_grad()
def start_from(model: Any, start: Stored) -> None:
    """Load every tensor that fits, whatever the head. Of those that have a row for each tag, a tag
    that `start` knows keeps its own."""
    own, old = model.state_dict(), dict(start.chosen)  # `own` shares the model's memory
    table, stem = "backbone.net.pos_embed", "backbone.net.patch_embed.proj.weight"
    if {table, stem} <= own.keys() & old.keys() and own[stem].shape == old[stem].shape:
        old[table] = backbones.fit_positions(old[table], model.backbone.net)  # for another size
    if ("head.names" in own) != ("head.names" in old):  # beside names, a probe only corrects them
        old.pop("head.weight", None)

    old_tags = start.tags()[0]
    places = {tag_key(tag): place for place, tag in enumerate(old_tags) if start.about}
    now = [place for place, tag in enumerate(model.tags) if tag_key(tag) in places]
    before = [places[tag_key(model.tags[place])] for place in now]
    if own.keys() & old.keys() >= _GROUPS:
        _keep_groups(own, old, now, before)
    is_zero_shot = own.pop("head.vectors", None) is not None  # then no weight belongs to one tag
    placed = _GROUPS if own.keys() >= _GROUPS else set()

    loaded, fresh = [], []
    for name in sorted(own.keys() - placed):
        value, stored = own[name], old.get(name, torch.empty(0))
        is_shared = is_zero_shot or name.startswith(_SHARED)
        rows = (value.shape[:1], stored.shape[:1]) == ((len(model.tags),), (len(old_tags),))
        if rows and not is_shared and value.shape[1:] == stored.shape[1:]:
            if value.ndim == 1 and now:  # at a bias of 0, a new tag would be on half of all images
                value.fill_(stored.mean())
            value[now] = stored[before].to(value)
        elif value.shape == stored.shape:
            loaded.append(value.copy_(stored))
        else:
            fresh.append(name)
    fits = any(value.ndim > 1 for value in loaded)
    refuse_if(not fits, f"--model_path: no weight in {start.path} fits this --model_name")
    log.info(f"{start.path}: loaded {len(loaded)} tensors, and it knows {len(now)} of the tags")
    if fresh:
        log.warn(f"{len(fresh)} tensors start afresh: {some(fresh)}")


def _keep_groups(own: _Weights, old: _Weights, now: list[int], before: list[int]) -> None:
    """In an ML-Decoder head, a known tag stays in its group and column. New ones take free slots.

    `now` and `before` are the known tags' places in the new and the old vocabulary.
    """
    groups, width, per_group = own["head.weight"].shape
    old_groups, old_width, old_per_group = old["head.weight"].shape
    if not now or width != old_width:
        log.warn("the head's groups start afresh: no tag is known, or the width has changed")
        return
    group = old["head.slots"][before] // old_per_group
    column = old["head.slots"][before] % old_per_group
    own["head.queries"][:old_groups] = old["head.queries"]
    own["head.weight"][group, :, column] = old["head.weight"][group, :, column]

    # Going column by column spreads the new tags over the groups.
    slots, taken = own["head.slots"], group * per_group + column
    by_column = torch.arange(groups * per_group).view(groups, per_group).T.flatten()
    free = by_column[~torch.isin(by_column, taken)]
    is_new = ~torch.isin(torch.arange(len(slots)), torch.tensor(now))
    slots[now] = taken
    slots[is_new] = free[: int(is_new.sum())]


# --------------------------------------------------------------------------------- word vectors


def names_of(start: Stored | None, tags: list[str], args: Namespace) -> tuple[Tensor, Tensor]:
    """`embed_names` for --use_names. Only tags that `start` lacks need the text tower."""
    if start and "head.names" in start.chosen and (tags == start.known or not start.is_tuned):
        return start.chosen["head.names"].clone(), start.chosen["head.projection"].clone()
    return embed_names(args.model_name, "--use_names", tags)


def embed_names(source: str, flag: str, tags: Sequence[str]) -> tuple[Tensor, Tensor]:
    """A vector for each tag, and the matrix from the image tower's pooled output to their space.
    Some images match all texts well, so the mean vector of some broad words is subtracted."""
    log.info(f"{source} reads the names of {len(tags):,} tags")
    model = ImageText(source, flag)
    texts = model.texts([f"a photo of a {with_spaces(tag)}." for tag in [*_ANYTHING, *tags]])
    anything, names = (model.scale * texts.cpu()).tensor_split([len(_ANYTHING)])
    return names - anything.mean(0), model.projection().cpu()


def file_or_model(text: str) -> str:
    """The type of --word_vectors. A model's name has an owner, and no file's suffix."""
    is_file = "/" not in text or Path(text).suffix[1:].isalpha()
    return flags.path(text) if is_file else backbones.name_or_path(text)


def word_vectors(start: Stored | None, tags: list[str], args: Namespace) -> Tensor:
    """[tags, vector size] for --zsl. A stored model has its own, so a run's file may go."""
    has_file = Path(args.word_vectors).is_file()  # not a model, whose last bits vary by machine
    reads_again = args.mode == "train" and not args.ckpt and (has_file or not args.resume_from)
    if start and "head.vectors" in start.chosen and not reads_again:
        return start.chosen["head.vectors"].clone()
    return read_word_vectors(args.word_vectors, tags)[1]


def read_word_vectors(path: str | Path, tags: Sequence[str] | None) -> tuple[list[str], Tensor]:
    """Tags and their vectors, from lines of `tag 0.1 -0.2 ...` (GloVe, word2vec) or from a .npy
    array with a row for each of `tags`. With `tags` None, all that the file names.
    In place of a file, a CLIP or a SigLIP reads the `tags`."""
    if Path(path).is_dir() or not Path(path).is_absolute():
        if tags is None:
            raise UserError(f"--word_vectors {path} needs the tags' names, as --class_map")
        vectors = embed_names(str(path), "--word_vectors", tags)[0].numpy()
    elif Path(path).suffix.lower() == ".npy":
        try:
            vectors = np.load(path).astype(np.float32)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"cannot read {path} as an array of numbers: {error}") from error
        if tags is None or vectors.ndim != 2 or len(vectors) != len(tags):
            order = "in the order of --class_map or else alphabetical"
            raise UserError(f"{path} has shape {vectors.shape}. It needs a row a tag, {order}.")
    else:
        table = _read_named_vectors(path)
        tags = list(table) if tags is None else tags
        table = {tag_key(name): vector for name, vector in reversed(table.items())} | table
        missing = [tag for tag in tags if tag not in table and tag_key(tag) not in table]
        refuse_if(missing, f"{path} has no vector for {len(missing)} tags: {some(missing)}")
        vectors = np.stack([table[tag] if tag in table else table[tag_key(tag)] for tag in tags])
    refuse_if(not np.isfinite(vectors).all(), f"{path} holds values that are not finite")
    return list(tags), torch.from_numpy(vectors)


def _read_named_vectors(path: str | Path) -> dict[str, np.ndarray]:
    lines = [line.split() for line in read_lines(path)]
    if lines and len(lines[0]) == 2 and "".join(lines[0]).isdigit():
        del lines[0]  # word2vec's header
    # A tag may contain spaces and numbers, so the width is the usual count of numbers after it.
    counts = [len(list(filter(_NUMBER.fullmatch, words[1:]))) for words in lines[:100]]
    width = statistics.mode(counts or [0])
    refuse_if(not width, f"{path}: expected lines of a tag, then its numbers")
    table = {}
    for words in lines:
        is_whole = len(words) > width and all(map(_NUMBER.fullmatch, words[-width:]))
        refuse_if(not is_whole, f"{path}: expected {width} numbers after {words[0]}")
        table[" ".join(words[:-width])] = np.array(words[-width:], np.float32)
    return table
