"""What the transformer starts from: saved weights, and the frozen VQGANs and text model."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from common import checkpoint, flags, log
from common.cli import Parser
from common.errors import UserError, some
from common.methods.mmvid.published import from_published
from common.methods.mmvid.text import LanguageModel, Tokenizer, learn_merges, read_merges
from common.methods.mmvid.vqgan import VQGAN, load_vqgan, vqgan_from_weights
from common.methods.mmvid.vqgan_training import check_vqgan_flags

_FROZEN = ("vae.", "cvae.")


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
    """The weights and BPE merges in a run folder, a file of ours or a published dalle.pt."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        saved = checkpoint.load(checkpoint.find(path))
        if "weights" not in saved and "format" not in saved:
            raise UserError(f"{path} is neither our checkpoint nor a published dalle.pt")
        if "weights" not in saved and "model" not in saved:
            raise UserError(f"{path} has no transformer yet: its run is still training the VQGAN")
        self.weights = from_published(saved["weights"]) if "weights" in saved else saved["model"]
        self.merges: list[str] | None = saved.get("about", {}).get("merges")
        self.mask_sep: bool = "weights" in saved or saved.get("args", {}).get("mask_sep", False)
        self.has_transformer = "image_emb.weight" in self.weights

    def vqgan(self, prefix: str) -> VQGAN | None:
        found = any(key.startswith(prefix) for key in self.weights)
        return vqgan_from_weights(self.weights, self.path, prefix) if found else None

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
        self.merges = self.text.merges if isinstance(self.text, Tokenizer) else None
        limit = args.text_seq_len
        if long := [caption for caption in captions if len(self.text.encode(caption)) > limit]:
            log.warn(f"{len(long)} captions are cut to --text_seq_len {limit}: {some(long, 3)}")


def _text_model(
    args: Namespace, saved: SavedModel | None, captions: Sequence[str]
) -> Tokenizer | LanguageModel:
    if args.fixed_language_model:
        return LanguageModel(args.fixed_language_model, args.text_seq_len)
    if saved and saved.merges is not None:
        has_own_file = args.bpe_path and "bpe_path" in args.given
        if has_own_file and read_merges(args.bpe_path) != saved.merges:
            raise UserError(f"--bpe_path: {saved.path} was trained with another vocabulary")
        return Tokenizer(saved.merges)
    if args.bpe_path:
        return Tokenizer(read_merges(args.bpe_path))
    if saved:
        raise UserError(f"{saved.path} holds no vocabulary: give CLIP's merge file as --bpe_path")
    null = ["null"] if args.caption_dropout else []
    return Tokenizer(learn_merges([*captions, *null], args.bpe_merges))


Saved = SavedModel  # the released name
Parts = FrozenModels  # the released name
