"""What the transformer starts from: saved weights, and the frozen VQGANs and text model."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.cli import Parser
from common.errors import UserError, some
from common.methods.mmvid.published import from_published
from common.methods.mmvid.text import (
    EMPTY_PROMPT,
    PACKED,
    LanguageModel,
    Tokenizer,
    learn_merges,
    read_merges,
)
from common.methods.mmvid.vqgan import VQGAN, load_vqgan, vqgan_from_weights
from common.methods.mmvid.vqgan_training import check_vqgan_flags

_FROZEN = ("vae.", "cvae.")
_LANGUAGE_MODEL_FILE = "language_model-{}.pt"  # in a run folder, with the model's fingerprint


def add_starting_flags(parser: Parser) -> None:
    add = parser.group("starting points", modes=["train"])
    add("--vae_path", None, "a VQGAN, ours or taming's; else one is trained", type=flags.path)
    towers = ["openai_clip_visual", "openai_clip_text", "scratch"]
    add("--which_transformer", towers[0], "where the blocks' weights come from", choices=towers)
    add("--openai_clip_model_path", None, "CLIP's weights; else timm's ViT-B/32", type=flags.path)
    add("--table_std", 1.0, "standard deviation of new embeddings", type=flags.positive_float)
    add("--bpe_merges", 8000, "most merges to learn from the captions", type=flags.non_negative_int)
    add("--start_iter", 0, "steps that --dalle_path has done", type=flags.non_negative_int)
    add = parser.group("starting points", modes=["train", "eval", "predict", "export"])
    add("--dalle_path", None, "a trained model, ours or a published dalle.pt", type=flags.path)
    add("--bpe_path", None, "CLIP's merge file; else merges are learned", type=flags.path)


class SavedModel:
    """The weights and BPE merges in a run's best.pt, a file of ours or a published dalle.pt."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self._file = checkpoint.find(path, best=True)
        saved = checkpoint.load(self._file)
        if "weights" not in saved and "format" not in saved:
            raise UserError(f"{path} is neither our checkpoint nor a published dalle.pt")
        if "weights" not in saved and "model" not in saved:
            raise UserError(f"{path} has no transformer yet: its run is still training the VQGAN")
        tensors = from_published(saved["weights"]) if "weights" in saved else saved["model"]
        self.weights = {name: x for name, x in tensors.items() if not name.startswith(PACKED)}
        self._packed = {name: x for name, x in tensors.items() if name.startswith(PACKED)}
        self.about: dict[str, Any] = saved.get("about", {})
        self.merges: list[str] | None = self.about.get("merges")
        self.language_model: str | None = self.about.get("language_model")  # its fingerprint
        source = saved.get("args", {}).get("fixed_language_model") or ""
        self.hub_name: str = "" if os.path.isabs(source) else source  # of the language model
        self.mask_sep: bool = "weights" in saved or saved.get("args", {}).get("mask_sep", False)
        self.has_transformer = "image_emb.weight" in self.weights

    def vqgan(self, prefix: str) -> VQGAN | None:
        found = any(key.startswith(prefix) for key in self.weights)
        return vqgan_from_weights(self.weights, self.path, prefix) if found else None

    def packed_language_model(self) -> dict[str, Tensor]:
        """Any language model in this export, or in this checkpoint's run folder."""
        if self._packed:
            return self._packed
        parent = self._file.parent
        folder = parent.parent if parent.name == "checkpoints" else parent
        files = list(folder.glob(_LANGUAGE_MODEL_FILE.format(self.language_model or "*")))
        return checkpoint.load(files[0]) if len(files) == 1 else {}

    def add_control_tables(self, model: Any) -> None:
        """For fine-tuning with more control images: take what is new from the untrained `model`."""
        fresh = model.state_dict()
        names = [name for name in fresh if name.startswith(("visual_emb.", "visual_pos_emb."))]
        added = {name: fresh[name] for name in names if name not in self.weights}
        if self.weights["image_emb.weight"].shape != fresh["image_emb.weight"].shape:
            return  # it is another model altogether, as `load_into` will say
        is_autoregressive = hasattr(model, "segments")
        if added and is_autoregressive:  # it also has an id for each new control slot
            table = self.weights["visual_emb.weight"]
            added["visual_emb.weight"] = torch.cat(
                [table, fresh["visual_emb.weight"][len(table) :]]
            )
            for name in ("to_logits.1.weight", "to_logits.1.bias"):  # text, controls, video
                prefix, video = self.weights[name].tensor_split([-model.codes])
                added[name] = torch.cat([prefix, fresh[name][len(prefix) : -model.codes], video])
        if added:
            log.info(f"the controls start with fresh weights in {some(added)}")
        self.weights |= added

    def load_into(self, model: nn.Module) -> None:
        """Load the trained weights strictly. The model keeps the VQGANs that it was built with."""
        frozen = {k: v for k, v in model.state_dict().items() if k.startswith(_FROZEN)}
        trained = {k: v for k, v in self.weights.items() if not k.startswith(_FROZEN)}
        checkpoint.load_weights(model, trained | frozen, self.path)


class FrozenModels:
    """The video's VQGAN `vae`, the controls' `cvae`, and the tokeniser or language model `text`.

    They come from `saved` and from the flags. `vae` is None if it is yet to be trained. A new
    vocabulary is learned from `captions`, which are also checked for their length.
    """

    def __init__(
        self, args: Namespace, saved: SavedModel | None, captions: Sequence[str] = ()
    ) -> None:
        if saved and not saved.has_transformer:
            raise UserError(f"{saved.path} holds only a VQGAN: train on it with --vae_path")
        self.vae = saved.vqgan("vae.") if saved else None
        self.cvae = saved.vqgan("cvae.") if saved else None
        if args.mode == "train" and not args.resume_from:
            if saved and (args.vae_path or args.cvae_path):
                log.info(f"--vae_path or --cvae_path replaces the VQGAN in {saved.path}")
            if args.vae_path:
                self.vae = load_vqgan(args.vae_path, args.image_size)
            if args.cvae_path:
                self.cvae = load_vqgan(args.cvae_path, args.image_size)

        if self.vae:
            codes, stride = self.vae.codes, self.vae.stride
        else:
            check_vqgan_flags(args)
            codes, stride = args.n_embed, 2 ** (len(args.ch_mult) - 1)
        if self.cvae and (self.cvae.codes, self.cvae.stride) != (codes, stride):
            raise UserError(f"--cvae_path needs the video's {codes} codes and stride of {stride}")
        self.grid: int = args.image_size // stride  # a frame has grid x grid tokens

        self.text = _text_model(args, saved, captions)
        warn_of_long_captions(captions, self.text, args)

    @property
    def about(self) -> dict[str, Any]:
        """What a checkpoint or an export says of the text model."""
        if isinstance(self.text, LanguageModel):
            return {"merges": None, "language_model": self.text.fingerprint}
        return {"merges": self.text.merges}

    def packed_language_model(self) -> dict[str, Tensor]:
        """Any language model, so that our files need neither its folder nor the hub."""
        return self.text.pack() if isinstance(self.text, LanguageModel) else {}

    def store_language_model(self, folder: Path) -> None:
        """Once for the run, since it may be far larger than a checkpoint."""
        if distributed.is_main():
            path = folder / _LANGUAGE_MODEL_FILE.format(self.text.fingerprint)
            if not path.exists() and (packed := self.packed_language_model()):
                checkpoint.save(path, packed)


def warn_of_long_captions(
    captions: Sequence[str], text: Tokenizer | LanguageModel, args: Namespace
) -> None:
    limit = args.text_seq_len
    if long := [caption for caption in captions if len(text.encode(caption)) > limit]:
        log.warn(f"{len(long)} captions are cut to --text_seq_len {limit}: {some(long, 3)}")


def _language_model(args: Namespace, saved: SavedModel | None) -> LanguageModel:
    """The one that the command line names, or else the copy that `saved` has."""
    name = args.fixed_language_model
    is_given = "fixed_language_model" in args.given
    is_gone = os.path.isabs(name) and not os.path.isdir(name)
    starts_a_run = args.mode == "train" and not args.resume_from
    if not saved or (starts_a_run and is_given and not is_gone):  # fine-tuning may change it
        return LanguageModel(name, args.text_seq_len)

    is_another_name = saved.hub_name and name != saved.hub_name and not is_gone
    is_replaced = is_given and (os.path.isdir(name) or is_another_name)
    packed = {} if is_replaced else saved.packed_language_model()
    if packed and is_given and name != saved.hub_name:
        log.warn(f"--fixed_language_model: {name} is no folder, so {saved.path}'s copy is used")
    lacks_a_copy = f"{saved.path} has no {_LANGUAGE_MODEL_FILE.format('*')} of its run beside it"
    if is_gone and not packed:
        remedy = "give its new path as --fixed_language_model"
        raise UserError(f"{name} is gone, and {lacks_a_copy}: {remedy}")
    if not packed and not is_given and saved.language_model:
        log.info(f"{lacks_a_copy}, so {name} is read")
    model = LanguageModel(name, args.text_seq_len, packed)
    if saved.language_model and saved.language_model != model.fingerprint:
        raise UserError(
            f"--fixed_language_model: {name} has other weights or another tokeniser than "
            f"{saved.path} was trained with"
        )
    return model


def _text_model(
    args: Namespace, saved: SavedModel | None, captions: Sequence[str]
) -> Tokenizer | LanguageModel:
    if args.fixed_language_model:
        return _language_model(args, saved)
    if saved and saved.merges is not None:
        has_own_file = args.bpe_path and "bpe_path" in args.given
        if has_own_file and not os.path.exists(args.bpe_path):
            log.warn(f"--bpe_path: there is no {args.bpe_path}, so {saved.path}'s copy is used")
        elif has_own_file and read_merges(args.bpe_path) != saved.merges:
            raise UserError(f"--bpe_path: {saved.path} was trained with another vocabulary")
        return Tokenizer(saved.merges)
    if args.bpe_path:
        return Tokenizer(read_merges(args.bpe_path))
    if saved:
        raise UserError(f"{saved.path} holds no vocabulary: give CLIP's merge file as --bpe_path")
    null = [EMPTY_PROMPT] if args.caption_dropout else []
    return Tokenizer(learn_merges([*captions, *null], args.bpe_merges))
