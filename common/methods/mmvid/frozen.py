"""The parts of a text-to-video model that are never trained with it: VQGANs and the vocabulary."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from common import checkpoint, log
from common.errors import UserError, some
from common.methods.mmvid.published import _from_published
from common.methods.mmvid.text import LanguageModel, Tokenizer, learn_merges, read_merges
from common.methods.mmvid.vqgan import VQGAN, _vqgan_from_weights, load_vqgan
from common.methods.mmvid.vqgan_training import check_vqgan_flags

_FROZEN = ("vae.", "cvae.")


class Saved:
    """The weights and BPE merges in a run folder, a file of ours or a published dalle.pt."""

    def __init__(self, path: str | Path) -> None:
        self.path, saved = path, checkpoint.load(checkpoint.find(path))
        if "weights" not in saved and "format" not in saved:
            raise UserError(f"{path} is neither our checkpoint nor a published dalle.pt")
        if "weights" not in saved and "model" not in saved:
            raise UserError(f"{path} has no transformer yet: its run is still training the VQGAN")
        self.weights = _from_published(saved["weights"]) if "weights" in saved else saved["model"]
        self.merges: list[str] | None = saved.get("about", {}).get("merges")
        self.has_transformer = "image_emb.weight" in self.weights

    def vqgan(self, prefix: str) -> VQGAN | None:
        found = any(key.startswith(prefix) for key in self.weights)
        return _vqgan_from_weights(self.weights, self.path, prefix) if found else None

    def load_into(self, model: nn.Module) -> None:
        """Load strictly, but for the VQGANs: the model has those that `Parts` chose."""
        frozen = {k: v for k, v in model.state_dict().items() if k.startswith(_FROZEN)}
        trained = {k: v for k, v in self.weights.items() if not k.startswith(_FROZEN)}
        checkpoint.load_weights(model, trained | frozen, self.path)


class Parts:
    """Takes the parts from `saved` and from the flags. `vae` is None if it is yet to be trained.

    `captions` are what a new vocabulary is learned from, and are checked for their length.
    """

    def __init__(self, args: Namespace, saved: Saved | None, captions: Sequence[str] = ()) -> None:
        if saved and not saved.has_transformer:
            raise UserError(f"{saved.path} holds only a VQGAN: train on it with --vae_path")
        self.vae, self.cvae = (saved.vqgan(prefix) if saved else None for prefix in _FROZEN)
        if args.mode == "train" and not args.resume_from:
            if saved and (args.vae_path or args.cvae_path):
                log.info(f"--vae_path or --cvae_path replaces the VQGAN in {saved.path}")
            self.vae = load_vqgan(args.vae_path, args.image_size) if args.vae_path else self.vae
            self.cvae = load_vqgan(args.cvae_path, args.image_size) if args.cvae_path else self.cvae
        if self.vae:
            codes, stride = self.vae.codes, self.vae.stride
        else:
            check_vqgan_flags(args)
            codes, stride = args.n_embed, 2 ** (len(args.ch_mult) - 1)
        if self.cvae and (self.cvae.codes, self.cvae.stride) != (codes, stride):
            raise UserError(f"--cvae_path needs the video's {codes} codes and stride of {stride}")
        self.grid: int = args.image_size // stride

        self.text = _text_model(args, saved, captions)
        self.merges = self.text.merges if isinstance(self.text, Tokenizer) else None
        limit = args.text_seq_len
        if long := [caption for caption in captions if len(self.text.encode(caption)) > limit]:
            log.warn(f"{len(long)} captions are cut to --text_seq_len {limit}: {some(long, 3)}")


def _text_model(
    args: Namespace, saved: Saved | None, captions: Sequence[str]
) -> Tokenizer | LanguageModel:
    if args.fixed_language_model:
        return LanguageModel(args.fixed_language_model, args.text_seq_len)
    if saved and saved.merges is not None:
        if (
            args.bpe_path
            and "bpe_path" in args.given
            and read_merges(args.bpe_path) != saved.merges
        ):
            raise UserError(f"--bpe_path: {saved.path} was trained with another vocabulary")
        return Tokenizer(saved.merges)
    if args.bpe_path:
        return Tokenizer(read_merges(args.bpe_path))
    if saved:
        raise UserError(f"{saved.path} holds no vocabulary: give CLIP's merge file as --bpe_path")
    null = ["null"] if args.caption_dropout else []
    return Tokenizer(learn_merges([*captions, *null], args.bpe_merges))
