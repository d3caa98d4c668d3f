"""MMVID: a VQGAN and a masked transformer that make a video from a prompt and control images.

    bash launch.sh train_mmvid.py                              # the demo: seven minutes on a CPU
    bash launch.sh train_mmvid.py --image_text_folder clips/   # a.txt describes a.mp4
    bash launch.sh train_mmvid.py --mode train_vae --image_text_folder clips/
    bash launch.sh train_mmvid.py --image_text_folder clips/ --captions clips.csv --vae_path RUN
    bash launch.sh train_mmvid.py --mode predict --checkpoint RUN --input "a prompt" --output out/

Han et al., "Show Me What and Tell Me How", arXiv:2203.02573. The manual is docs/mmvid.md.
"""

# A frozen VQGAN turns each frame into tokens. The transformer reads a prefix (a caption and control
# images) and a partly masked target clip. It learns to fill in the masked tokens (MSM), to judge
# whether prefix and clip match (REL), and to judge whether the clip is coherent (VID).
#
# Shapes: B clips of T frames, each of S x S pixels or n tokens; K codes; L caption tokens;
# V control images; D is the transformer's width.

import math
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator as Rng
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import backbones, cli, distributed, flags, launch, log, optim, precision, predictor
from common.data import outputs, splits
from common.errors import UserError, refuse_if
from common.job import Job
from common.loader import Batch, EvalLoader, TrainLoader, as_batch, examples, gather
from common.methods.mmvid import data, demo, footage, published, vqgan, vqgan_stage
from common.methods.mmvid import model as layers
from common.methods.mmvid import predict as predictions
from common.methods.mmvid.text import EMPTY_PROMPT, PAD, LanguageModel
from common.report import Picture, animation
from common.run import Run, print_metrics
from common.sampler import seed_everything

# ---------------------------------------------------------------------------------------- flags

TINY: dict[str, Any] = {
    # The VQGAN
    "ch": 16, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1, "attn_resolutions": [],
    "z_channels": 8, "embed_dim": 8, "n_embed": 128, "norm_groups": 4,
    "vae_iters": 1600, "vae_batch_size": 8, "vae_learning_rate": 1e-3,
    "pixel_loss": "l2", "disc_weight": 0.0, "disc_width": 16,
    "disc_activation": "silu",  # leaky ReLU magnifies rounding, so that world sizes drift apart
    # The transformer
    "image_size": 32, "num_targets": 4, "frame_step": 1, "text_seq_len": 6,
    "which_transformer": "scratch", "dim": 64, "depth": 2, "heads": 4, "table_std": 0.1,
    "iters": 1400, "batch_size": 16, "learning_rate": 3e-3,
    "lr_scheduler": "warmupdecaylr", "lr_scheduler_warmup": 100,
    "eval_num": 256, "eval_every": 700, "log_every": 50, "workers": 0,
}  # fmt: skip
DEMO = TINY | {
    "image_size": 40, "n_embed": 512, "vae_iters": 1800, "vae_learning_rate": 2e-3,
    "codebook_weight": 0.02,  # at 1, that loss outweighs an l2 pixel loss, and digits blur
    "iters": 2000, "eval_every": 1000, "table_std": 0.2, "temperature": 0.6,
    "msm_strategy_prob": "5,3,1,1", "msm_bernoulli_prob": "0.05,0.7",
    "pc_prob": 0.2, "caption_dropout": 0.1,  # for --long_mode, and for --guidance
}  # fmt: skip
SMALL = DEMO | {"image_size": 64, "frame_step": 4, "eval_every": 250, "workers": None}
SMALL |= {"text_seq_len": 77, "vae_iters": 1000, "iters": 1000}  # until `fit_to_data`


def floats(text: str) -> np.ndarray:
    """The numbers in a flag like 7,1,1,1, or none if it holds anything else."""
    is_valid = re.fullmatch(r"((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?,)+", text.replace(" ", "") + ",")
    return np.array(text.split(",") if is_valid else [], float)


def new_parser() -> cli.Parser:
    parser = cli.Parser(
        __doc__,
        method="mmvid",
        presets={"small": SMALL, "tiny": TINY, "demo": DEMO},
        demo_preset="demo",
        data_flags=["image_text_folder", "captions"],
        modes=["train", "train_vae", "eval", "predict", "export"],
        train_modes=["train", "train_vae"],
        length="iters",
        checkpoint_flags=["checkpoint", "dalle_path"],
    )
    parser.set_defaults(iters=200_000, batch_size=48, seed=42)
    parser.set_defaults(log_every=200, eval_every=5000, save_every=5000)
    parser.most_needed = """--image_text_folder --captions --val_folder --preset --image_size
        --num_targets --frame_step --iters --vae_iters --vae_path --controls --out_dir"""
    parser.run_files += [layers.LANGUAGE_MODEL_FILE.format("*")]
    size, count, share = flags.positive_int, flags.non_negative_int, flags.share
    positive, weight, switch = flags.positive_float, flags.non_negative_float, flags.boolean

    add = parser.group("data", kind="fixed", modes=["train", "eval"])
    add("--image_text_folder", None, "your videos, GIFs or folders of frames", type=flags.path)
    add("--captions", None, "a table of captions; else a.txt describes a.mp4", type=flags.path)
    add("--metadata", "metadata.jsonl", "the table to find in a folder with no other captions")
    add("--dataset_keys", None, "a file that lists the videos to keep", type=flags.path)
    add("--val_share", 0.05, "share to hold out if there is no validation set", type=share)
    add("--val_folder", None, "validation videos; else some are held out", type=flags.path)
    add("--val_captions", None, "a table of the validation videos' captions", type=flags.path)
    add("--frame_num", None, "frames a clip; by default --num_targets", type=size)
    add("--deterministic", False, "always take the first caption and frames", type=switch)
    add("--video_only", False, "every caption is 'a video'", type=switch)
    splits.add_flags(parser)
    flags.add_white(parser)
    add = parser.group("data", kind="free", modes=["train", "eval"])
    add("--frame_pattern", None, "the images in a folder that are frames, such as 'img_*'")
    add = parser.group("data", kind="fixed", modes=["train"])
    add("--limit_train_batches", 1.0, "share of the training videos to use", type=share)
    add("--random_resize_crop_lower_ratio", 1.0, "least area share of a crop", type=share)
    add("--drop_sentence", False, "drop random sentences of a caption", type=switch)
    add("--caption_dropout", 0.0, "chance that the caption is 'null', for --guidance", type=share)
    add = parser.group("data", kind="fixed", modes=["train", "eval", "predict"])
    add("--frame_step", 4, "a clip takes every Xth frame; small may lower it", type=size)
    add("--path_column", None, "a table's column of videos, or in --input of control images")
    add("--caption_column", None, "a table's column of captions or prompts: its title or number")
    parser.alias("--label_column", "--caption_column")

    add = parser.group("starting points", kind="fixed", modes=["train"])
    add("--vae_path", None, "a VQGAN's run or file; else one is trained first", type=flags.path)
    add("--cvae_path", None, "a second VQGAN, for the control images alone", type=flags.path)
    towers = ["openai_clip_visual", "openai_clip_text", "scratch"]
    add("--which_transformer", towers[0], "where the blocks' weights come from", choices=towers)
    add("--openai_clip_model_path", None, "CLIP's weights; else timm's ViT-B/32", type=flags.path)
    add("--table_std", 1.0, "standard deviation of new embeddings", type=positive)
    add("--bpe_merges", 8000, "most merges to learn from the captions", type=count)
    add("--start_iter", 0, "steps that --dalle_path has done", type=count)
    add = parser.group("starting points", kind="fixed")
    add("--dalle_path", None, "a trained model, ours or a published dalle.pt", type=flags.path)
    add("--bpe_path", None, "CLIP's merge file; else merges are learned", type=flags.path)
    vqgan_stage.add_flags(parser)

    add = parser.group("model")
    add("--image_size", 128, "side of the square frames, in pixels", type=size)
    add("--num_targets", 8, "frames in a clip that the model makes", type=size)
    add("--ar", False, "use the autoregressive variant", type=switch)
    add("--dim", 768, "transformer width; CLIP's text tower has 512", type=size)
    add("--depth", 12, "transformer blocks", type=size)
    add("--heads", None, "attention heads; by default --dim / 64", type=size)
    add("--text_seq_len", 50, "tokens that a caption is cut to", type=size)
    encoder = "a frozen Hugging Face text encoder in place of BPE: its name or folder"
    add("--fixed_language_model", None, encoder, type=backbones.name_or_path)
    add("--text_emb_bottleneck", None, "bottleneck after the text encoder", type=size)

    add = parser.group("control images")
    add("--controls", [], "images beside the prompt: frame, clip:N or a folder each", nargs="*")
    add("--insert_sep", False, "put a [SEP] token after each control image", type=switch)
    add("--mask_sep", False, "with no control, mask [SEP] too, as published", type=switch)
    add("--use_separate_visual_emb", False, "give controls their own embedding", type=switch)
    add = parser.group("control images", kind="fixed")
    add("--visual", False, "short for --controls frame", type=switch)
    add("--num_visuals", None, "control images that --visual gives", type=count)
    add("--attr_mode", "object", "a published choice of controls", choices=published.ATTR_MODES)
    add("--rand_visual", False, "hide a random box; in sampling, the bottom", type=switch)
    add("--vc_mode", None, "keep only a fixed part of each control", choices=data.VC_MODES)
    add("--face_mode", None, "what face_8x8 keeps; else either", choices=["eyes_nose", "mouth"])
    add = parser.group("control images", kind="fixed", modes=["train"])
    add("--dropout_vc", 0.1, "chance that a sample's controls are all hidden", type=share)
    add("--fullvc", False, "switch --dropout_vc off, and require controls", type=switch)
    add("--visual_aug_mode", None, "tint all controls but the first", choices=["motion_color"])

    add = parser.group("losses", kind="fixed", modes=["train", "eval"])
    add("--beta_msm", 7.0, "weight of MSM: filling in masked tokens", type=weight)
    add("--beta_rel", 0.5, "weight of REL: judging whether prefix and clip match", type=weight)
    add("--beta_vid", 0.5, "weight of VID: judging whether the clip is coherent", type=weight)
    add("--beta_dis", 0.0, "weight of DIS: resembling the true clip more than others", type=weight)
    add("--loss_img_weight", 7.0, "with --ar, the video's weight against the prefix", type=weight)
    add("--msm_strategy_prob", "7,1,1,1", "odds of the masks random, all, box, outside")
    add("--msm_bernoulli_prob", "0.2,0.2", "range of the share a random mask keeps")
    add("--pc_prob", 0.0, "chance that some whole frames are left unmasked", type=share)
    add("--vid_strategy_prob", "1,1,1,1", "odds of VID's swap, shuffle, colour, affine")
    add("--rel_no_fully_masked", True, "REL and VID skip fully masked clips", type=switch)
    add("--negvc", False, "load REL's negatives, not take them from the batch", type=switch)

    add = parser.group("training", kind="fixed", modes=["train"])
    add("--learning_rate", 1e-4, "the peak learning rate", type=positive)
    add("--optimizer", "adam", "adamw also sets beta2 to 0.95", choices=["adam", "adamw"])
    add("--weight_decay", 0.0, "weight decay on all parameters", type=weight)
    add("--clip_grad_norm", 1.0, "largest gradient norm; 0 is off", type=weight)
    schedules = ["warmuplr", "warmupdecaylr", "steplr", "cosineannealinglr", "reducelronplateau"]
    add("--lr_scheduler", schedules[0], "the schedule; warm-up is logarithmic", choices=schedules)
    add("--lr_scheduler_warmup", 5000, "scheduler steps of warm-up", type=count)
    add("--lr_scheduler_step_size", 10_000, "period of steplr and cosineannealinglr", type=size)
    add("--lr_scheduler_every", None, "updates a scheduler step: 1, or for plateaus 200", type=size)
    add("--no_lr_decay", False, "keep the learning rate constant", type=switch)
    flags.add_grad_checkpointing(parser)
    add = parser.group("machine", kind="machine", modes=["train", "eval"])
    add("--token_cache", True, "encode each frame once, and keep its tokens", type=switch)
    add("--cache_dir", None, "where to cache the index and tokens; else ~/.cache", type=flags.path)

    add = parser.group("sampling", kind="free")
    add("--n_per_sample", 4, "clips to generate for each prompt", type=size)
    add("--fps", 4.0, "the samples' rate; by default the data's, or else", type=positive)
    add("--temperature", 1.0, "lower gives safer and less varied clips", type=positive)
    add("--top_k", None, "draw from this many best codes; 1 is greedy", type=size)
    add("--guidance", 1.0, "above 1, follow the prompt more, at twice the cost", type=weight)
    add("--mp_T", 20, "mask-predict passes", type=size)
    add("--mp_B", 1, "candidates in each pass, judged by REL and VID", type=size)
    add("--pnag_dynamic", False, "keep the best pass; stop after 5 worse ones", type=switch)
    # Two schedules of three phases: a straight line, and then two constant values.
    places = ["at the start of phase 1", "at the end of phase 1", "in phase 2", "in phase 3"]
    for letter, what, kind, lengths, values in [
        ("n", "share masked again", share, [10, 10, 30], [0.9, 0.1, 0.125, 0.0625]),
        ("t", "Gumbel noise", weight, [10, 5, 35], [0.0] * 4),
    ]:
        for phase, passes in enumerate(lengths, 1):
            add(f"--mp_T{phase}{letter}", passes, f"{what}: passes in phase {phase}", type=count)
        for number, value in enumerate(values):
            add(f"--mp_N{number + 1}{letter}", value, f"{what} {places[number]}", type=kind)

    add = parser.group("evaluation", kind="free", modes=["train", "eval"])
    add("--eval_num", 2048, "most validation clips, or frames, to score", type=size)
    add("--kid_backbone", None, "log val/kid on its features, or none", type=backbones.name_or_path)
    add = parser.group("evaluation", kind="free", modes=["train"])
    add("--n_sample", 4, "validation clips on the sample page", type=count)

    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--control", [], "control images for every prompt", type=flags.path, nargs="+")
    modes = ["long", "interp", "interp_real"]
    add("--long_mode", None, "extend a clip, or put new frames between its frames", choices=modes)
    add("--t_repeat", None, "rounds, the first clip included: 10 for long, or else 2", type=size)
    add("--t_overlap", 1, "with long, the frames that a window keeps of the last", type=size)
    add("--source_clip", None, "a video whose start serves as the first clip", type=flags.path)
    published.add_spellings(parser)
    return parser


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = new_parser()
    given = parser.read(argv)
    args = parser.resolve(published.implied_flags(given) | given)
    if args.needs_preset:
        parser.choose_preset(args, *fitting_preset(args, parser))
    if not args.is_stored:
        source = args.checkpoint or args.dalle_path
        if args.mode == "train_vae":
            cli.derive(args, vqgan_stage.recipe(args))
        elif source:
            parser.inherit(args, source)
            cli.derive(args, published.architecture(source, args))
        elif args.which_transformer != "scratch":  # CLIP's sizes, whatever the preset says
            is_text = args.which_transformer == "openai_clip_text"
            cli.derive(args, {"heads": None, "dim": 512 if is_text else args.dim})
        cli.derive(args, published.ATTR_MODES[args.attr_mode])
        if args.mode in ("predict", "export"):
            cli.derive(args, {"video_only": False})  # published weights need their prompt
    if args.visual and not args.controls:  # from here on, `controls` alone lists them
        args.controls = ["frame"] * (1 if args.num_visuals is None else args.num_visuals)
    args.use_separate_visual_emb |= bool(args.cvae_path) and not args.ar
    args.kid_backbone = None if args.kid_backbone == "none" else args.kid_backbone
    args.frame_num = args.frame_num or args.num_targets
    check_flags(args)
    note_idle_flags(args)
    return args


def fitting_preset(args: Namespace, parser: cli.Parser) -> tuple[str, str]:
    """The preset of a new run that names none, and the reason."""
    names_blocks = args.given & {"which_transformer", "openai_clip_model_path"}
    if not names_blocks and (start := args.dalle_path or args.vae_path or args.cvae_path):
        stored = {} if vqgan.foreign_classes(start) else parser.stored(start)
        return "small" if stored.get("preset") == "small" else "paper", f"a start from {start}"
    has_published_text = args.bpe_path or args.fixed_language_model == "roberta-large"
    if names_blocks or has_published_text or args.vc_mode or args.attr_mode != "object":
        return "paper", "flags of the published recipes. The one for few videos is --preset small"
    if (videos := data.count_videos(args, at_most=5000)) < 5000:
        return "small", f"{videos} videos. The published recipe is --preset paper"
    return "paper", f"{videos} videos or more. A cheaper recipe is --preset small"


def fit_to_data(args: Namespace, sets: data.Sets, text: Any) -> None:
    """Settle what depends on the data of a new run."""
    cli.derive(args, sets.flags)
    if rate := sets.train.main_footage.frame_rate():
        cli.derive(args, {"fps": round(rate / args.frame_step, 3)})
    if args.preset == "small":
        cli.derive(args, dict.fromkeys(["iters", "vae_iters"], max(1000, 3 * len(sets.train))))
    if args.preset == "small" and not args.dalle_path:
        captions = sets.train.captions + sets.val.captions
        longest = max(len(text.encode(caption)) for lines in captions for caption in lines)
        cli.derive(args, {"text_seq_len": min(longest, args.text_seq_len)})
    pace = f"clips have --frame_step {args.frame_step}, and play at {args.fps:g} fps"
    log.info(f"a caption has up to {args.text_seq_len} tokens; {pace}")


def check_flags(args: Namespace) -> None:
    terms = loss_weights(args)
    refuse_if(not terms, "--beta_msm or another loss weight must be above 0")
    for name in ("msm_strategy_prob", "vid_strategy_prob"):
        odds = floats(vars(args)[name])
        refuse_if(len(odds) != 4 or not odds.any(), f"--{name} needs four odds, as in 7,1,1,1")
    kept = floats(args.msm_bernoulli_prob)
    is_range = len(kept) == 2 and kept[0] <= kept[1] <= 1
    refuse_if(not is_range, "--msm_bernoulli_prob needs LOW,HIGH with LOW <= HIGH <= 1")
    refuse_if(args.negvc and "rel" not in terms, "--negvc needs --beta_rel, captions and no --ar")
    if args.mode == "train" and args.batch_size == 1:
        refuse_if("rel" in terms and not args.negvc, "--batch_size 1 needs --negvc for REL")
        swaps = "vid" in terms and floats(args.vid_strategy_prob)[0]
        refuse_if(swaps, "--batch_size 1 has no clip to swap: pass --vid_strategy_prob 0,1,1,1")

    for name in ("beta_dis", "insert_sep", "use_separate_visual_emb"):
        refuse_if(args.ar and vars(args)[name], f"--{name} does not apply to --ar")
    for name in ("cvae_path", "vc_mode", "rand_visual", "insert_sep", "use_separate_visual_emb"):
        refuse_if(vars(args)[name] and not args.controls, f"--{name} needs --controls or --visual")
    is_miscounted = "num_visuals" in args.given and args.num_visuals != len(args.controls)
    refuse_if(args.controls and is_miscounted, f"--num_visuals: the controls are {args.controls}")
    positions = [data.Control(source).position or 0 for source in args.controls]
    needed = max(args.num_targets, max(positions, default=0) + 1)
    refuse_if(args.frame_num < needed, f"--num_targets and --controls need --frame_num {needed}")
    refuse_if(args.start_iter and not args.dalle_path, "--start_iter needs --dalle_path")
    refuse_if(args.start_iter >= args.iters, "--start_iter must be below --iters")
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")
    if args.mode == "train_vae" or not (args.vae_path or args.dalle_path or args.checkpoint):
        vqgan_stage.check_flags(args)

    has_judge, needs_judge = "rel" in terms or "vid" in terms, args.mp_B > 1 or args.pnag_dynamic
    refuse_if(needs_judge and not has_judge, "--mp_B and --pnag_dynamic need REL or VID")
    is_resumed = args.is_stored and args.mode == "train"
    if "guidance" in args.given and args.guidance != 1 and not (args.caption_dropout or is_resumed):
        raise UserError("--guidance needs a model that was trained with --caption_dropout")
    mode, frames = args.long_mode, args.num_targets
    added = (args.t_repeat or 1) - 1  # rounds
    most = added * (frames - args.t_overlap) if mode == "long" else frames * 2 ** min(added, 64)
    refuse_if(mode and most > 100_000, f"--t_repeat {args.t_repeat} gives over 100,000 frames")
    refuse_if(args.source_clip and not mode, "--source_clip needs --long_mode")
    if mode == "long":
        refuse_if(args.t_overlap >= frames, f"--t_overlap must be below the {frames} --num_targets")
    elif mode:
        refuse_if(args.ar, f"--long_mode {mode} does not apply to --ar, which sees no later frame")
        step = 4 if mode == "interp_real" else 2
        refuse_if(frames % step, f"--long_mode {mode}: --num_targets must be a multiple of {step}")
    if mode == "interp_real" and (not args.source_clip or args.t_repeat == 1):
        raise UserError(f"--long_mode {mode} needs --source_clip, and a --t_repeat above 1")


def note_idle_flags(args: Namespace) -> None:
    """Name each flag that the user set, and that other flags leave unused."""
    schedule, has_encoder = args.lr_scheduler, args.fixed_language_model
    has_vqgan = args.mode == "train" and (args.vae_path or args.dalle_path)
    has_table = args.captions or args.val_captions or data.own_tables(args.image_text_folder, args)
    for names, reason, applies in [
        ("*_path dim depth heads beta_* lr_sched*", "for a VQGAN", args.mode == "train_vae"),
        (vqgan_stage.FLAGS, "with a given VQGAN", has_vqgan),
        ("which_transformer openai_clip* bpe_merges", "with --dalle_path", args.dalle_path),
        ("openai_clip*", "for blocks from scratch", args.which_transformer == "scratch"),
        ("beta_* *_prob rel_no_* mp_*", "with --ar", args.ar),
        ("loss_img_weight", "without --ar", not args.ar),
        ("bpe_*", "with --fixed_language_model", has_encoder),
        ("text_emb_bottleneck", "without --fixed_language_model", not has_encoder),
        ("num_visuals dropout_vc", "without --controls or --visual", not args.controls),
        ("visual_aug_mode", "without two --controls", len(args.controls) < 2),
        ("face_mode", "without --vc_mode face_8x8", args.vc_mode != "face_8x8"),
        ("lr_scheduler_warmup", f"with {schedule}", "warmup" not in schedule),
        ("disc_start disc_width", "with --disc_weight 0", not args.disc_weight),
        ("perceptual_weight", "without --perceptual", not args.perceptual),
        ("*_column", "without a table", not (has_table or args.input)),
        ("metadata", "with --captions or --video_only", args.captions or args.video_only),
        ("t_repeat t_overlap", "without --long_mode", not args.long_mode),
    ]:
        cli.note_idle(args, names if applies else "", reason)


# -------------------------------------------------------------------------------------- samples


def choose(options: Sequence[str], odds: str, rng: Rng) -> str:
    """One of `options`, drawn with odds such as "7,1,1,1"."""
    limits = floats(odds).cumsum()
    return options[np.searchsorted(limits, rng.random() * limits[-1], "right")]


def draw_mask(grid: int, args: Namespace, rng: Rng) -> dict[str, Any]:
    """Which of the target's tokens MSM masks. A box is the same in every frame."""
    strategy = choose(["random", "all", "box", "outside"], args.msm_strategy_prob, rng)
    masked = np.ones((args.num_targets, grid, grid), bool)
    if strategy == "random":
        noise = rng.random(masked.shape)
        kept_share = rng.uniform(*floats(args.msm_bernoulli_prob))
        masked[:] = noise >= kept_share
    elif strategy in ("box", "outside"):
        box = data.random_cells(grid, 0.2, 0.8, rng)  # 20 to 80% of the frame
        masked[:] = box if strategy == "box" else ~box
    if args.num_targets > 1 and rng.random() < args.pc_prob:
        revealed = rng.integers(1, args.num_targets // 2 + 1)
        masked[rng.permutation(args.num_targets)[:revealed]] = False
    return {"masked": masked.flatten(), "informative": strategy != "all"}


def shift_colour(pixels: Tensor, rng: Rng) -> Tensor:
    """Add one amount to all channels of uint8 [..., 3, S, S], or to a single one."""
    channels = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 0, 1]][rng.integers(4)])
    shift = 255 * rng.uniform(-0.5, 0.5) * channels[:, None, None]
    return (pixels + shift).clamp(0, 255).round().byte()


def warp(frame: Tensor, angle: float, x: float, y: float, scale: float) -> Tensor:
    """Rotate, shift and zoom [C, H, W], mirroring it at the edges."""
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    matrix = torch.tensor([[[cos, -sin, x], [sin, cos, y]]], dtype=torch.float32)
    places = F.affine_grid(matrix, [1, *frame.shape], align_corners=False)
    return F.grid_sample(frame[None].float(), places, "bilinear", "reflection", False)[0]


def random_warp(frame: Tensor, rng: Rng) -> Tensor:
    """uint8 [3, S, S], slightly rotated, shifted and zoomed."""
    angle = math.radians(rng.uniform(-30, 30))
    x, y = rng.uniform(-0.1, 0.1, 2)
    return warp(frame, angle, x, y, scale=rng.uniform(0.9, 1.1)).round().byte()


class Samples:
    """A batch of these holds the following. After `cache_tokens`, tokens [n] replace the pixels
    [3, S, S] of `target` and `controls`.

    target       uint8 [B, T, 3, S, S]  the clip
    text         [B, L]                 the ids of `caption`, filled up with PAD
    controls     uint8 [B, V, 3, S, S]  if there are any, with their `visible` tokens [B, V * n]
    masked       bool [B, T * n]        `informative` [B] is false where the mask was "all"
    and VID's negative (see `corruption`), and with --negvc REL's (`negative_text` and so on).
    """

    def __init__(self, videos: data.Captioned, parts: Any, args: Namespace, training: bool) -> None:
        self.videos, self.args, self.training = videos, args, training
        self.text, self.grid = parts.text, parts.grid
        self.controls = [data.Control(source) for source in args.controls]
        self.least_share = args.random_resize_crop_lower_ratio if training else 1  # of a crop
        self.targets: Any = videos.main_footage
        self.sources: dict[str, Any] = dict(videos.footage)  # of the controls
        if training and args.negvc:
            refuse_if(len(videos.topics) < 2, "--negvc needs videos with two different captions")
        if args.kid_backbone and not training:
            refuse_if(len(self) < 4, f"--kid_backbone needs 4 clips to score, not {len(self)}")
            is_older = splits.is_older(args)
            self.kid_net = layers.FrozenBackbone(args.kid_backbone, "--kid_backbone", 224, is_older)

    def cache_tokens(self, model: "VideoModel") -> None:
        self.targets = footage.TokenCache(self.videos.main_footage, model.vae, self.args)
        if not self.args.visual_aug_mode:  # which tints the controls' pixels
            for folder in sorted({control.folder for control in self.controls}):
                pixels, vae = self.videos.footage[folder], model.cvae or model.vae
                self.sources[folder] = footage.TokenCache(pixels, vae, self.args)

    def __len__(self) -> int:
        return len(self.videos) if self.training else min(len(self.videos), self.args.eval_num)

    def load(self, index: int, rng: Rng) -> dict[str, Any]:
        args = self.args
        index = index * len(self.videos) // len(self)  # spreads --eval_num clips over the set
        frames, crop = self.draw_clip(index, rng)
        sample = self.prefix(index, frames, crop, rng)
        sample["target"] = self.targets.read(index, frames[: args.num_targets], crop)
        if not args.ar:
            sample |= draw_mask(self.grid, args, rng)
        if "vid" in loss_weights(args):
            sample |= self.corruption(index, frames, crop, rng)
        if args.negvc and self.training:  # negative_text, negative_controls, negative_visible
            other = self.videos.unlike(index, rng)
            negative = self.prefix(other, *self.draw_clip(other, rng), rng)
            sample |= {f"negative_{name}": value for name, value in negative.items()}
        return sample

    def draw_clip(self, index: int, rng: Rng) -> tuple[range, footage.Crop]:
        """The numbers of a clip's frames within video `index`, and their crop."""
        span = (self.args.frame_num - 1) * self.args.frame_step + 1
        starts = self.videos.main_footage.lengths[index] - span + 1
        start = 0 if self.args.deterministic else int(rng.integers(starts))
        crop = footage.random_crop(self.least_share, rng)
        return range(start, start + span, self.args.frame_step), crop

    def prefix(self, index: int, frames: range, crop: footage.Crop, rng: Rng) -> Batch:
        args = self.args
        caption = self.videos.caption(index, rng, args, self.training)
        prefix = {"caption": caption, "text": np.array(self.text.row(caption, args.text_seq_len))}
        if self.controls:
            images = torch.cat([self.control(x, index, frames, crop, rng) for x in self.controls])
            if self.training and args.visual_aug_mode and rng.random() < 0.9:
                images[1:] = shift_colour(images[1:], rng)
            prefix["controls"] = images
            prefix["visible"] = data.visible_cells(self.grid, args, rng, self.training)
        return prefix

    def control(
        self, control: data.Control, index: int, frames: range, crop: footage.Crop, rng: Rng
    ) -> Tensor:
        """uint8 [1, 3, S, S], or cached tokens [1, n]."""
        source = self.sources[control.folder]
        if control.position is not None:  # a frame of the clip itself, with the clip's crop
            return source.read(index, [frames[control.position]], crop)
        if rng.random() < control.sibling_chance:
            index = int(rng.choice(self.videos.siblings[index]))
        length = self.videos.footage[control.folder].lengths[index]
        frame = int(rng.integers(1 if self.args.deterministic else length))
        return source.read(index, [frame], footage.random_crop(self.least_share, rng))

    def corruption(self, index: int, frames: range, crop: footage.Crop, rng: Rng) -> Batch:
        """A plan for VID's negative, which `corrupt_clips` carries out. `order` [T] picks frames:
        0 to T - 1 are the clip's own, T is one of another clip, and T + 1 is `altered`."""
        count = self.args.num_targets
        kind = choose(["swap", "shuffle", "colour", "affine"], self.args.vid_strategy_prob, rng)
        order = np.arange(count)
        changed = rng.integers(count)
        altered = torch.zeros(3, self.args.image_size, self.args.image_size, dtype=torch.uint8)
        if kind == "swap":
            order[changed] = count
        elif kind == "shuffle":
            while (order == np.arange(count)).all():
                rng.shuffle(order)
        else:
            order[changed] = count + 1
            frame = self.videos.main_footage.read(index, [frames[changed]], crop)[0]
            alter = shift_colour if kind == "colour" else random_warp
            altered = alter(frame, rng)
        donor = rng.integers([2**31, count])  # which other clip of the batch, and which frame
        return {"corruption": kind, "order": order, "altered": altered, "donor": donor}


def as_tokens(frames: Tensor, vqgan: Any) -> Tensor:
    return vqgan.encode(frames) if frames.dtype == torch.uint8 else frames


def prefix_ids(batch: Batch, model: "VideoModel", which: str = "") -> Tensor:
    """[B, L + V * n]: the caption's ids, then the controls' tokens, with PAD for hidden ones.
    With `which="negative_"`, this reads negative_text, negative_controls and negative_visible."""
    batch = {key.removeprefix(which): batch[key] for key in batch if key.startswith(which)}
    if "controls" not in batch:
        return batch["text"]
    tokens = as_tokens(batch["controls"], model.cvae or model.vae).flatten(1)  # [B, V * n]
    return torch.cat([batch["text"], tokens.where(batch["visible"], PAD)], 1)


def corrupt_clips(batch: Batch, all_clips: Tensor, rows: Tensor, vqgan: Any) -> Tensor:
    """VID's negatives [B, T * n], for the clips at `rows` of the global batch's tokens."""
    donor_draw, donor_frame = batch["donor"].unbind(1)
    distance = 1 + donor_draw % max(1, len(all_clips) - 1)  # never the clip itself
    swapped = all_clips[(rows + distance) % len(all_clips), donor_frame]  # [B, n]

    altered = torch.zeros_like(swapped)  # [B, n]
    to_encode = [i for i, kind in enumerate(batch["corruption"]) if kind in ("colour", "affine")]
    if to_encode:  # a list as the index would make the host wait for the GPU
        index = torch.tensor(to_encode).to(rows.device, non_blocking=True)
        altered[index] = vqgan.encode(batch["altered"][index])

    choices = torch.cat([all_clips[rows], swapped[:, None], altered[:, None]], 1)  # [B, T + 2, n]
    return choices.take_along_dim(batch["order"][..., None], 1).flatten(1)


def prepare(batch: Batch, model: "VideoModel", training: bool) -> dict[str, Tensor]:
    """The `x` that the model and the losses read: `prefix`, `target` and `masked` [B, T * n], with
    a `wrong_prefix` for REL and a `wrong_target` for VID, which draw on the batch's other clips."""
    prefix = prefix_ids(batch, model)  # [B, L + V * n]
    clips = as_tokens(batch["target"], model.vae)  # [B, T, n]
    inputs = {"prefix": prefix, "target": clips.flatten(1)}
    if "masked" not in batch:  # --ar predicts every token, and needs no negatives
        return inputs | {"masked": torch.ones_like(inputs["target"], dtype=torch.bool)}

    pool = distributed.all_cat if training else torch.clone  # training pools all ranks' clips
    all_clips = pool(clips)  # [global B, T, n]
    first_row = distributed.rank() * len(clips) if training else 0
    rows = first_row + torch.arange(len(clips), device=clips.device)  # this rank's, in all_clips
    inputs |= {"masked": batch["masked"], "informative": batch["informative"]}
    inputs |= {"all_targets": all_clips.flatten(1), "rows": rows}  # for DIS
    if "negative_text" in batch:
        inputs["wrong_prefix"] = prefix_ids(batch, model, "negative_")
    elif "rel" in model.terms:
        half_a_batch_on = (rows + len(all_clips) // 2) % len(all_clips)
        inputs["wrong_prefix"] = pool(prefix)[half_a_batch_on]
    if "order" in batch:
        inputs["wrong_target"] = corrupt_clips(batch, all_clips, rows, model.vae)
    return inputs


# ---------------------------------------------------------------------------------------- model


class VideoModel(nn.Module):
    """What both variants have: frozen VQGANs, the caption's embedding, positions and blocks."""

    def __init__(self, args: Namespace, parts: Any, blocks: layers.Transformer) -> None:
        super().__init__()
        self.vae, self.cvae = parts.vae, parts.cvae  # for the video, and perhaps for the controls
        self.transformer = blocks
        self.terms = loss_weights(args)  # the losses that are switched on
        self.codes = self.vae.codes  # K
        self.grid = grid = parts.grid  # n = grid * grid
        self.text_slots = args.text_seq_len  # L
        self.target_slots = args.num_targets * grid**2  # T * n
        self.visuals = max(len(args.controls), int(args.ar))  # V; --ar has slots for at least one

        axes = [grid, grid] if args.ar and args.num_targets == 1 else [args.num_targets, grid, grid]
        self.target_pos_emb = layers.AxialPositions(axes, args.dim, args.table_std)
        self.visual_pos_emb = nn.ModuleList(
            layers.AxialPositions(axes[-2:], args.dim, args.table_std) for _ in range(self.visuals)
        )
        self.text = parts.text  # a Tokenizer, or a frozen LanguageModel
        if args.fixed_language_model:
            widths = self.text.width, args.text_emb_bottleneck, args.dim
            self.text_feature_mapping = layers.text_projection(*widths)
        else:  # each slot has a padding id of its own, and --ar has one more slot, for [BOS]
            self.text_emb = layers.table(self.text.size + args.text_seq_len, args)
            self.text_pos_emb = layers.table(args.text_seq_len + int(args.ar), args)

    def embed_text(self, prefix: Tensor, start_token: bool = False) -> Tensor:
        """[B, L, D] from BPE ids, or [B, 1, D] from a language model."""
        ids = prefix[:, : self.text_slots]
        if isinstance(self.text, LanguageModel):
            return self.text_feature_mapping(self.text.embed(ids))[:, None].float()
        ids = layers.number_gaps(ids, self.text.size)  # PAD becomes the padding id of its slot
        if start_token:
            ids = F.pad(ids, (1, 0))  # [BOS] is id 0
        return self.text_emb(ids) + self.text_pos_emb.weight

    def control_ids(self, prefix: Tensor) -> Tensor:
        """[B, V * n], all PAD if the prefix is a caption alone."""
        ids = prefix[:, self.text_slots :]
        return F.pad(ids, (0, self.visuals * self.grid**2 - ids.shape[1]), value=PAD)


class MaskedModel(VideoModel):
    """Reads [REL] caption controls [ST1] [VID] target. Ids K and K + 1 are [MASK] and [SEP].
    The states at [REL] and [VID] give those two logits. [ST1] is a spare slot, with no loss."""

    def __init__(self, args: Namespace, parts: Any, blocks: layers.Transformer) -> None:
        super().__init__(args, parts, blocks)
        self.insert_sep = args.insert_sep
        self.mask_sep = args.mask_sep
        self.special_emb = layers.table(5, args)  # [REL], [ST1], [VID], two unused as published
        self.special_pos_emb = layers.table(5, args)
        size = self.codes + 2  # with [MASK] and [SEP]
        self.image_emb = layers.table(size, args)
        self.visual_emb = layers.table(size, args) if args.use_separate_visual_emb else None

        # A head without a loss is frozen, since DDP fails on a parameter that gets no gradient.
        predicts_tokens = "msm" in self.terms or "dis" in self.terms
        self.to_logits = layers.head(self.codes, args).requires_grad_(predicts_tokens)
        self.to_logits_rel = layers.head(1, args).requires_grad_("rel" in self.terms)
        self.to_logits_vid = layers.head(1, args).requires_grad_("vid" in self.terms)

        text_slots = 1 if args.fixed_language_model else args.text_seq_len
        control_slots = self.visuals * (self.grid**2 + int(args.insert_sep))
        self.vid_slot = 1 + text_slots + control_slots + 1
        slots = self.vid_slot + 1 + self.target_slots
        allowed = torch.ones(slots, slots, dtype=torch.bool)
        for row in (self.vid_slot - 1, self.vid_slot):  # [ST1] and [VID] see no earlier slot
            allowed[row, :row] = False
        self.allowed = nn.Buffer(allowed, persistent=False)  # where a row may attend to a column

    def embed_prefix(self, prefix: Tensor) -> Tensor:
        """Ids [B, L + V * n] -> all slots before the target [B, vid_slot + 1, D]"""
        special = self.special_emb.weight + self.special_pos_emb.weight
        special = special.expand(len(prefix), -1, -1)  # [B, 5, D]
        pieces = [special[:, :1], self.embed_text(prefix)]
        embedding = self.visual_emb or self.image_emb
        images = self.control_ids(prefix).unflatten(1, (self.visuals, self.grid**2))  # [B, V, n]
        for ids, positions in zip(images.unbind(1), self.visual_pos_emb, strict=True):
            ids = ids.where(ids != PAD, self.codes)  # a hidden token is [MASK]
            pieces.append(embedding(ids) + positions())
            if self.insert_sep:
                sep = embedding.weight[-1].expand(len(prefix), 1, -1)  # [B, 1, D]
                if self.mask_sep:
                    has_no_control = (images == PAD).all((1, 2), keepdim=True)  # [B, 1, 1]
                    sep = torch.where(has_no_control, embedding.weight[self.codes], sep)
                pieces.append(sep)
        return torch.cat([*pieces, special[:, 1:3]], 1)

    def read(self, prefix: Tensor, target: Tensor, masked: Tensor, rows: slice) -> Tensor:
        """The last states at the slots `rows`, for an embedded prefix and the target's tokens."""
        tokens = target.masked_fill(masked, self.codes)  # [B, T * n]
        video = self.image_emb(tokens) + self.target_pos_emb()  # [B, T * n, D]
        return self.transformer(torch.cat([prefix, video], 1), self.allowed, rows)

    def fill(self, prefix: Tensor, target: Tensor, masked: Tensor) -> dict[str, Tensor]:
        states = self.read(prefix, target, masked, slice(None))  # [B, slots, D]
        return {
            "msm": self.to_logits(states[:, self.vid_slot + 1 :]),  # [B, T * n, K]
            "rel": self.to_logits_rel(states[:, 0])[:, 0],  # [B]
            "vid": self.to_logits_vid(states[:, self.vid_slot])[:, 0],  # [B]
        }

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        """The logits of the true pass, and of one more pass for each kind of negative."""
        prefix = self.embed_prefix(x["prefix"])
        logits = self.fill(prefix, x["target"], x["masked"])
        if "rel" in self.terms:
            wrong_prefix = self.embed_prefix(x["wrong_prefix"])
            state = self.read(wrong_prefix, x["target"], x["masked"], slice(0, 1))
            logits["wrong_rel"] = self.to_logits_rel(state).flatten()  # [B]
        if "vid" in self.terms:
            vid_row = slice(self.vid_slot, self.vid_slot + 1)
            state = self.read(prefix, x["wrong_target"], x["masked"], vid_row)
            logits["wrong_vid"] = self.to_logits_vid(state).flatten()  # [B]
        return logits


class CausalModel(VideoModel):
    """Reads [BOS] caption controls target, and predicts each next id. The head has a range of
    outputs for each of these three `segments`. The target's is called "msm" here too."""

    def __init__(self, args: Namespace, parts: Any, blocks: layers.Transformer) -> None:
        super().__init__(args, parts, blocks)
        self.image_emb = layers.table(self.codes, args)
        self.visual_emb = layers.table(self.codes + self.visuals * self.grid**2, args)
        words = 0 if args.fixed_language_model else self.text_emb.num_embeddings
        self.segments = {"text": words, "control": len(self.visual_emb.weight), "msm": self.codes}
        self.to_logits = layers.head(sum(self.segments.values()), args)

    def labels(self, prefix: Tensor) -> dict[str, Tensor]:
        vocabulary = self.segments["text"] - self.text_slots
        text = layers.number_gaps(prefix[:, : self.text_slots], vocabulary)
        return {"text": text, "control": layers.number_gaps(self.control_ids(prefix), self.codes)}

    def embed_prefix(self, prefix: Tensor) -> Tensor:
        positions = torch.cat([positions() for positions in self.visual_pos_emb])  # [V * n, D]
        images = self.visual_emb(self.labels(prefix)["control"]) + positions  # [B, V * n, D]
        return torch.cat([self.embed_text(prefix, start_token=True), images], 1)

    def logits(self, states: Tensor, segment: str) -> Tensor:
        """Only this segment's outputs of the head are computed."""
        norm, linear = self.to_logits
        sizes = list(self.segments.values())
        number = list(self.segments).index(segment)
        weight, bias = (values.split(sizes)[number] for values in linear.parameters())
        return F.linear(norm(states), weight, bias)

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        video = self.image_emb(x["target"]) + self.target_pos_emb()  # [B, T * n, D]
        sequence = torch.cat([self.embed_prefix(x["prefix"]), video[:, :-1]], 1)
        states = self.transformer(sequence, "causal")
        control_slots = self.visuals * self.grid**2
        text_slots = states.shape[1] - control_slots - self.target_slots
        parts = states.split([text_slots, control_slots, self.target_slots], 1)
        return {name: self.logits(x, name) for name, x in zip(self.segments, parts, strict=True)}


def new_blocks(args: Namespace) -> layers.Transformer:
    heads = args.heads or max(1, args.dim // 64)
    refuse_if(args.dim % heads, f"--heads {heads} must divide --dim")
    return layers.Transformer(args.dim, args.depth, heads)


def new_model(args: Namespace, parts: Any, blocks: layers.Transformer) -> VideoModel:
    return (CausalModel if args.ar else MaskedModel)(args, parts, blocks)


def restore(args: Namespace, saved: layers.SavedModel) -> VideoModel:
    model = new_model(args, layers.FrozenModels(args, saved), new_blocks(args))
    saved.load_into(model)
    return model.to(distributed.device()).eval()


# ----------------------------------------------------------------------------------------- loss

Term = tuple[Tensor, Tensor]  # a value for each token or clip, and whether it counts in the mean


def loss_weights(args: Namespace) -> dict[str, float]:
    """The terms that are switched on. The loss is their weighted sum."""
    if args.ar:  # (text + control + w * video) / (2 + w), each a cross-entropy
        shares = {"text": not args.fixed_language_model, "control": 1, "msm": args.loss_img_weight}
        return {name: share / sum(shares.values()) for name, share in shares.items() if share}
    rel = args.beta_rel if args.controls or not args.video_only else 0  # prefixes must differ
    vid = args.beta_vid if args.num_targets > 1 else 0
    weights = {"msm": args.beta_msm, "rel": rel, "vid": vid, "dis": args.beta_dis}
    return {name: weight for name, weight in weights.items() if weight}


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view_as(labels)


def dis_loss(logits: Tensor, x: dict[str, Tensor], codebook: Tensor) -> Term:
    """InfoNCE at temperature 0.1: a clip's expected codes must be nearest to its own true ones."""
    with precision.full_precision(logits.device):
        codes = F.normalize(codebook - codebook.mean(0), dim=1)  # [K, code width]
        expected = logits.float().softmax(-1) @ codes * x["masked"][..., None]  # 0 if not masked
        sums = expected.flatten(1) @ codes[x["all_targets"]].flatten(1).T  # [B, global B]
        counts = x["masked"].sum(1)
        similarities = sums / counts.clamp(min=1)[:, None]
        return F.cross_entropy(similarities / 0.1, x["rows"], reduction="none"), counts > 0


def loss_terms(logits: Batch, x: Batch, model: Any, skip_all_masked: bool) -> dict[str, Term]:
    """MSM, which evaluation always needs, and the other terms that are switched on."""
    terms = {}
    if isinstance(model, CausalModel):
        for name, labels in model.labels(x["prefix"]).items():
            if name in model.terms:
                terms[name] = cross_entropies(logits[name], labels), torch.ones_like(labels)
    terms["msm"] = cross_entropies(logits["msm"], x["target"]), x["masked"]
    for name in sorted({"rel", "vid"} & model.terms.keys()):
        true, wrong = logits[name].float(), logits[f"wrong_{name}"].float()
        counted = x["informative"] | (not skip_all_masked)
        if name == "rel":  # an equal prefix is no negative
            counted &= (x["prefix"] != x["wrong_prefix"]).any(1)
        terms[name] = F.softplus(-true) + F.softplus(wrong), counted  # binary cross-entropies
    if "dis" in model.terms:
        terms["dis"] = dis_loss(logits["msm"], x, model.vae.quantize.embedding.weight)
    return terms


def training_loss(terms: dict[str, Term], args: Namespace) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and the means to log. A new term goes into `loss_terms` and `loss_weights`.
    Each mean is scaled so that its average over the ranks is the global batch's mean."""
    sums = torch.stack([(values * counted).sum() for values, counted in terms.values()])
    counts = distributed.all_sum(torch.stack([counted.sum() for _, counted in terms.values()]))
    means = dict(zip(terms, sums * distributed.world_size() / counts.clamp(min=1), strict=True))
    weights = loss_weights(args)
    loss = sum((weight * means[name] for name, weight in weights.items()), sums.new_zeros(()))
    return loss, {name: means[name] for name in weights}


# ------------------------------------------------------------------------------------- sampling

PATIENCE = 5  # with --pnag_dynamic, a clip is done after this many passes without a better score
# cuDNN's attention makes a new plan for each length, and in autoregression no length repeats.
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def embed_prefixes(model: Any, prefix: Tensor, args: Namespace) -> list[Tensor]:
    """The embedded prefix; with --guidance, also one with the same controls and no prompt."""
    if args.guidance == 1:
        return [model.embed_prefix(prefix)]
    empty = prefix.clone()
    empty[:, : model.text_slots] = prefix.new_tensor(model.text.row(EMPTY_PROMPT, model.text_slots))
    return [model.embed_prefix(prefix), model.embed_prefix(empty)]


def guided(logits: list[Tensor], args: Namespace) -> Tensor:
    """Classifier-free guidance (arXiv:2207.12598), from the logits of each of those prefixes."""
    if len(logits) == 1:
        return logits[0]
    prompted, empty = (each.float() for each in logits)
    return empty + args.guidance * (prompted - empty)


def gumbel(like: Tensor, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(like.shape, generator=generator, device=like.device).clamp(min=1e-20)
    return -(-uniform.log()).log()


def draw_tokens(
    logits: Tensor, noise: float, args: Namespace, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A token for each row of logits, and the logarithm of its probability."""
    logits = logits.float() / args.temperature
    if args.top_k and args.top_k < logits.shape[-1]:
        kth_best = logits.topk(args.top_k).values[..., -1:]
        logits = logits.where(logits >= kth_best, -math.inf)
    if noise:
        logits = logits + noise * gumbel(logits, generator)
    tokens = (logits + gumbel(logits, generator)).argmax(-1)  # a draw from the softmax
    return tokens, logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def pass_schedule(args: Namespace, letter: str) -> list[float]:
    """For each pass, the share to mask again (`letter` "n") or the noise ("t")."""
    lengths = [getattr(args, f"mp_T{phase}{letter}") for phase in "123"]
    start, end, second, third = (getattr(args, f"mp_N{place}{letter}") for place in "1234")
    values = np.linspace(start, end, lengths[0]).tolist()
    values += [second] * lengths[1] + [third] * lengths[2]
    last = values[-1] if values else third  # which serves all further passes
    return (values + [last] * args.mp_T)[: args.mp_T]


def mask_predict(
    model: Any, prefix: Tensor, given: Tensor, args: Namespace, generator: torch.Generator
) -> Tensor:
    """Draw all tokens [B, T * n]; then, pass by pass, mask less confident ones and draw them again
    (arXiv:1904.09324). `given` holds tokens to keep, and PAD at the others, alike in all clips."""
    batch_size, beams = len(prefix), args.mp_B
    is_free = given == PAD
    free_slots = int(is_free[0].sum())
    noises = pass_schedule(args, "t")

    def guided_logits(prefixes: list[Tensor], tokens: Tensor, masked: Tensor) -> dict[str, Tensor]:
        filled = [model.fill(each, tokens, masked) for each in prefixes]
        return filled[0] | {"msm": guided([each["msm"] for each in filled], args)}

    # The first pass sees only the prefix and the given tokens.
    prefixes = embed_prefixes(model, prefix, args)
    logits = guided_logits(prefixes, given, is_free)
    tokens, confidence = draw_tokens(logits["msm"], noises[0], args, generator)  # each [B, T * n]
    tokens = tokens.where(is_free, given)
    confidence = confidence.where(is_free, math.inf)  # so that a given token is never masked

    best_tokens = tokens
    best_score = confidence.new_full([batch_size], -1)
    passes_since_best = prefix.new_zeros(batch_size)
    prefixes = [each.repeat_interleave(beams, 0) for each in prefixes]
    for number, share in enumerate(pass_schedule(args, "n")[:-1]):
        count = max(int(free_slots * share), int(number >= args.mp_T1n))  # after phase 1, never 0
        # Each beam keeps its own draw of the tokens. The top of log(p) + Gumbel noise is a draw
        # without replacement, in proportion to p.
        tokens = tokens.repeat_interleave(beams, 0)  # [B * beams, T * n]
        confidence = confidence.repeat_interleave(beams, 0)
        kept_slots = model.target_slots - min(count, free_slots - 1)
        kept = (confidence + gumbel(confidence, generator)).topk(kept_slots).indices
        masked = torch.ones_like(tokens, dtype=torch.bool).scatter(1, kept, False)
        logits = guided_logits(prefixes, tokens, masked)
        drawn, drawn_confidence = draw_tokens(logits["msm"], noises[number + 1], args, generator)

        # The beam with the best REL and VID score goes on.
        judges = [logits[name].float().sigmoid() for name in ("rel", "vid") if name in model.terms]
        scores = sum(judges, confidence.new_zeros(batch_size * beams))
        score, beam = scores.view(batch_size, beams).max(1)
        chosen = beam + beams * torch.arange(batch_size, device=beam.device)
        tokens = drawn.where(masked, tokens)[chosen]  # [B, T * n]
        confidence = drawn_confidence.where(masked, confidence)[chosen]

        if args.pnag_dynamic:
            better = (score > best_score) & (passes_since_best < PATIENCE)
            best_tokens = tokens.where(better[:, None], best_tokens)
            best_score = score.where(better, best_score)
            passes_since_best = (passes_since_best + 1).masked_fill(better, 0)
            if passes_since_best.min() >= PATIENCE:
                break
    return best_tokens if args.pnag_dynamic else tokens


def autoregress(
    model: Any, prefix: Tensor, given: Tensor, args: Namespace, generator: torch.Generator
) -> Tensor:
    """Draw [B, T * n] token by token. A cache holds earlier slots, so a pass computes just one."""
    prefixes = embed_prefixes(model, prefix, args)
    inputs = torch.cat(prefixes)  # [B or 2 * B, prefix slots, width]
    cache: layers.Cache = {}
    tokens = []
    for place, position in enumerate(model.target_pos_emb()):
        with sdpa_kernel(NOT_CUDNN):
            state = model.transformer(inputs, "causal", slice(-1, None), cache)
        logits = guided(model.logits(state, "msm").split(len(prefix)), args)
        token, _ = draw_tokens(logits, 0, args, generator)  # [B, 1]
        token = token.where(given[:, place, None] == PAD, given[:, place, None])
        tokens.append(token)
        inputs = model.image_emb(token.repeat(len(prefixes), 1)) + position
    return torch.cat(tokens, 1)


def generate(model: VideoModel, prefix: Tensor, args: Namespace, seed: int) -> Tensor:
    """One clip for each prefix: uint8 [B, T, 3, S, S]. With --long_mode it grows, by windows of T
    frames in which some are kept, and the others are PAD."""
    generator = torch.Generator(prefix.device).manual_seed(args.seed * 1_000_003 + seed)
    sampler = autoregress if isinstance(model, CausalModel) else mask_predict
    blank = prefix.new_full([len(prefix), args.num_targets, model.grid**2], PAD)  # [B, T, n]

    def complete(places: slice, kept: Tensor) -> Tensor:
        window = blank.clone()
        window[:, places] = kept
        return sampler(model, prefix, window.flatten(1), args, generator).view_as(window)

    def interpolate(video: Tensor) -> Tensor:
        """A new frame after each. The windows overlap by half, and each gives only what lies before
        the next, so that a new frame has seen the kept frame that follows it."""
        half = args.num_targets // 2
        last = video.shape[1] - half  # the last window is aligned with the end
        pieces = []
        for start, end in pairwise([*range(0, last, max(1, half // 2)), last, video.shape[1]]):
            window = complete(slice(0, None, 2), video[:, start : start + half])
            pieces.append(window[:, : 2 * (end - start)])
        return torch.cat(pieces, 1)

    mode = args.long_mode if args.mode == "predict" else None
    if mode and args.source_clip:
        video = model.vae.encode(footage.read_source(args).to(prefix.device)).expand_as(blank)
    else:
        video = complete(slice(None), blank)
    rounds = args.t_repeat or (10 if mode == "long" else 2)
    for _ in range(rounds - 1 if mode else 0):
        if mode == "long":
            window = complete(slice(args.t_overlap), video[:, -args.t_overlap :])
            video = torch.cat([video, window[:, args.t_overlap :]], 1)
        else:  # interp_real ends with a real frame
            video = interpolate(video)[:, : -1 if mode == "interp_real" else None]
    return model.vae.decode(video)


# ----------------------------------------------------------------------------------- evaluation

CHANCES = {"rel": 0.5, "vid": 0.5, "colour": 0.25, "direction": 0.25, "digit": 0.1}
SCORES = {  # a run shows those that it has
    "msm": "Cross-entropy on the masked tokens of held-out clips. Lower is better.",
    "best_msm": "Its lowest value, that of best.pt, which predicts. A gap shows overfitting.",
    "rel_acc": "How often the model tells a clip's own caption and controls from another's.",
    "digit_acc": "The share of generated frames in which a classifier finds the prompt's digit.",
    "kid": "The distance from generated clips to real ones. Lower is better.",
}


def clip_features(backbone: nn.Module, clips: Tensor) -> Tensor:
    """uint8 [B, T, 3, S, S] -> [B, 2 * width]: the mean of the frames' features, for a clip's
    looks, and the sum of their absolute changes from frame to frame, for its motion."""
    with precision.full_precision(clips.device):
        parts = [backbone(part / 255) for part in clips.flatten(0, 1).split(32)]
    frames = torch.cat(parts).unflatten(0, clips.shape[:2])  # [B, T, width]
    return torch.cat([frames.mean(1), frames.diff(dim=1).abs().sum(1)], 1)


def kid(real: Tensor, other: Tensor, paired: bool = False) -> float:
    """The kernel distance (Binkowski et al., arXiv:1801.01401) between two sets of features. It is
    unbiased, so it can be negative. If `paired`, row i of both comes from one clip or prefix."""

    def mean_kernel(x: Tensor, y: Tensor, skip_diagonal: bool) -> float:
        kernel = (x.double() @ y.double().T / x.shape[1] + 1) ** 3
        return float((kernel[~torch.eye(len(x)).bool()] if skip_diagonal else kernel).mean())

    within = mean_kernel(real, real, True) + mean_kernel(other, other, True)
    return within - 2 * mean_kernel(real, other, paired)


def evaluate(model: VideoModel, samples: Samples, about: dict, args: Namespace) -> dict[str, float]:
    """`msm_baseline` is the loss of ignoring the input, and predicting each code's frequency by
    the training set's `code_counts` in `about`, plus one for the sake of unseen codes."""
    odds = torch.tensor(about.get("code_counts", []), device=distributed.device()) + 1
    surprise = -(odds / odds.sum()).log()  # [K]
    is_demo = args.demo and not (args.val_folder or args.val_captions)

    def score(batch: Batch) -> Batch:
        """For each clip, the sum and the count [B, 2] of each score, and any features for KID."""
        x = prepare(batch, model, training=False)
        logits = model(x)
        terms = loss_terms(logits, x, model, skip_all_masked=True)
        scores = {"msm": terms["msm"]}
        for name in sorted(terms.keys() & {"rel", "vid"}):
            hits = (logits[name] > 0).float() + (logits[f"wrong_{name}"] <= 0).float()
            scores[f"{name}_acc"] = hits / 2, terms[name][1]
        if not args.ar:
            scores["dis"] = dis_loss(logits["msm"], x, model.vae.quantize.embedding.weight)
        if "code_counts" in about:
            scores["msm_baseline"] = surprise[x["target"]], x["masked"]

        rows, real = {"index": batch["index"]}, batch["target"]
        if is_demo or args.kid_backbone:
            generated = generate(model, x["prefix"], args, int(batch["index"][0]))
            reconstructed = model.vae.decode(x["target"].unflatten(1, (args.num_targets, -1)))
        if is_demo:  # colour, direction and digit
            scores |= demo.scores(generated, reconstructed, real, batch["caption"], args)
        if args.kid_backbone:
            kinds = generated, reconstructed, real
            rows["kid"] = torch.stack([clip_features(samples.kid_net, x) for x in kinds], 1)
        for name, (values, counted) in scores.items():
            pairs = torch.stack([values.double() * counted, counted], 1)
            rows[name] = pairs.view(len(real), 2, -1).sum(2)
        return rows

    with precision.evaluating(model, args):  # the batches are equal on any world size
        rows = gather(map(score, EvalLoader(samples, args, args.batch_size)))
    metrics: dict[str, float] = {"clips": len(rows.pop("index"))}
    if args.kid_backbone:
        generated, reconstructed, real = rows.pop("kid").unbind(1)
        metrics["kid"] = kid(real, generated, paired=True)
        metrics["kid_reconstructed"] = kid(real, reconstructed, paired=True)
        metrics["kid_real"] = kid(real[::2], real[1::2])  # every other clip against the rest
    metrics |= {name: float(x[:, 0].sum() / x[:, 1].sum()) for name, x in rows.items()}
    for name in sorted(rows.keys() & SCORES):
        metrics |= vqgan_stage.pooled_mean(name, *rows[name].T, is_share=name != "msm")
    return metrics


def sample_page(model: VideoModel, batch: Batch, args: Namespace) -> list[Picture]:
    """For each clip and kind of prefix, an animation of clips that play side by side."""
    real, prefix = batch["target"], prefix_ids(batch, model)

    def drawn(ids: Tensor) -> Tensor:
        clips = generate(model, ids.repeat_interleave(args.n_per_sample, 0), args, seed=0)
        return clips.unflatten(0, (len(ids), -1))  # [B, clips, T, 3, S, S]

    known = torch.stack([real, model.vae.decode(model.vae.encode(real))], 1)
    columns = {"controls": batch["controls"][:, :, None]} if args.controls else {}
    columns["real, reconstructed, and then generated"] = torch.cat([known, drawn(prefix)], 1)
    text, images = prefix.tensor_split([model.text_slots], 1)
    if args.controls:
        columns["with the next clip's controls"] = drawn(torch.cat([text, images.roll(-1, 0)], 1))
    if args.controls and not args.fullvc:
        columns["without controls"] = drawn(text)
    return [
        Picture(animation(clips[row]), f"“{caption}”: {title}", args.fps)
        for row, caption in enumerate(batch["caption"])
        for title, clips in columns.items()
    ]


def validate(run: Run, model: VideoModel, val: Samples, about: dict) -> None:
    args, metrics = run.args, evaluate(model, val, about, run.args)
    msm, baseline = metrics["msm"], (metrics["msm_baseline"], "guessing by the tokens' frequencies")
    metrics["best_msm"] = min(msm, -run.best_score)  # the run's model is best.pt
    run.draw_baseline("msm", *baseline)
    run.draw_baseline("best_msm", *baseline)
    if "msm" in model.terms:
        run.compare("msm", metrics["best_msm"], *baseline, lower_is_better=True)
    for name, chance in CHANCES.items():
        run.draw_baseline(f"{name}_acc", chance, "chance")
    if "kid" in metrics:
        run.draw_baseline("kid", metrics["kid_real"], "other real clips")
    run.log_eval(metrics, score=-msm if run.eval_due else None)  # untrained, it is never best.pt
    if run.eval_due and distributed.is_main() and (shown := examples(val, args.n_sample)):
        with precision.evaluating(model, args):
            run.show("Held-out clips and samples", sample_page(model, as_batch(shown), args))


def eval_checkpoint(args: Namespace) -> None:
    saved = layers.SavedModel(args.checkpoint)
    if not saved.has_transformer:
        return vqgan_stage.eval_checkpoint(args, saved.about.get("mean_frame"))
    videos = data.read_validation_data(args)
    model = restore(args, saved)
    val = Samples(videos, model, args, training=False)
    print_metrics(evaluate(model, val, saved.about, args))


# ----------------------------------------------------------------------------------------- loop

MIN_LR = 1e-6


class LRSchedule:
    """The five schedules. Only the one that follows the loss changes `state`, which Run saves."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.kind = None if args.no_lr_decay else args.lr_scheduler
        self.every = args.lr_scheduler_every or (200 if self.kind == "reducelronplateau" else 1)
        self.state: dict[str, Any] = {"rate": args.learning_rate, "sum": 0.0, "count": 0}
        self.state |= {"best": math.inf, "worse": 0, "cooldown": 0}
        if "warmup" in str(self.kind) and args.lr_scheduler_warmup * self.every > args.iters:
            log.warn(f"--lr_scheduler_warmup is longer than --iters {args.iters}")

    def at(self, step: int) -> float:
        """The learning rate of update `step`."""
        args = self.args
        k = step // self.every  # scheduler steps so far
        warmup = max(2, args.lr_scheduler_warmup)
        period = args.lr_scheduler_step_size
        if self.kind in (None, "reducelronplateau"):
            return self.state["rate"]
        if self.kind == "steplr":
            return args.learning_rate * 0.5 ** (k // period)
        if self.kind == "cosineannealinglr":
            share = (1 + math.cos(math.pi * k / period)) / 2
        elif self.kind == "warmupdecaylr" and k > warmup:
            share = max(0, (args.iters - k + 1) / (args.iters - warmup))
        else:
            share = min(1, math.log(max(k, 1)) / math.log(warmup))
        return MIN_LR + (args.learning_rate - MIN_LR) * share

    def observe(self, loss: Tensor) -> None:
        """On a plateau of the mean loss over ranks and `every` updates, halve the rate."""
        state = self.state
        if self.kind != "reducelronplateau":
            return
        state["sum"] = state["sum"] + distributed.all_sum(loss)
        state["count"] += 1
        if state["count"] < self.every:
            return
        mean = float(state["sum"]) / (self.every * distributed.world_size())
        improved = mean < state["best"] * (1 - 1e-4)
        cooling_down = state["cooldown"] > 0
        state.update(sum=0.0, count=0, best=mean if improved else state["best"])
        state["worse"] = 0 if improved or cooling_down else state["worse"] + 1
        state["cooldown"] -= cooling_down
        if state["worse"] > 2:
            state.update(rate=max(state["rate"] / 2, MIN_LR), worse=0, cooldown=5)


def train(args: Namespace) -> None:
    # Whatever can fail comes before the first stage, which may take days.
    sets = data.read_training_data(args)  # both stages share this split
    source = args.resume_from or args.dalle_path
    saved = layers.SavedModel(source) if source else None
    captions = [caption for lines in sets.train.captions for caption in lines]
    frozen = layers.FrozenModels(args, saved, captions)
    if not args.is_stored:
        fit_to_data(args, sets, frozen.text)
    if args.fixed_language_model:
        frozen.text.check(args.text_seq_len)
    samples = Samples(sets.train, frozen, args, training=True)
    val = Samples(sets.val, frozen, args, training=False)
    test = Samples(sets.test, frozen, args, training=False) if sets.test else None
    loader = TrainLoader(samples, args, drop_last=True)
    schedule = LRSchedule(args)
    seed_everything(args.seed + 1)
    blocks = new_blocks(args)
    if not saved and args.which_transformer != "scratch":
        tower = args.which_transformer.removeprefix("openai_clip_")
        published.load_clip_blocks(blocks, tower, args.openai_clip_model_path)

    # The first stage trains a VQGAN, unless one is given.
    frozen.vae = frozen.vae or vqgan_stage.first_stage(args, sets)

    seed_everything(args.seed + 2)  # the same weights, whether or not that stage has just run
    model = new_model(args, frozen, blocks)
    if saved and not args.resume_from:
        saved.load_into(model, may_add=True)
    del saved  # frees its copy of the weights
    model.to(distributed.device())
    if args.grad_checkpointing:
        precision.recompute(blocks.resblocks)
    if args.token_cache and samples.least_share == 1:  # random crops cannot be cached
        samples.cache_tokens(model)
    net = distributed.wrap(model, args.compile)  # the same weights, under DDP and torch.compile
    trainable = optim.trainable_parameters(model)
    is_adamw = args.optimizer == "adamw"
    adam, beta2 = (torch.optim.AdamW, 0.95) if is_adamw else (torch.optim.Adam, 0.999)
    options = {"lr": args.learning_rate, "weight_decay": args.weight_decay, "fused": True}
    optimizer = optim.shard(adam(trainable, betas=(0.9, beta2), **options), args.shard_optimizer)
    size = f"{optim.count_parameters(model, trainable=True):,} parameters"
    made = f"{args.num_targets} frames of {args.image_size} px, as {model.target_slots} tokens"

    about = frozen.about
    state = {"rate": schedule.state, "about": about, "seen": sets.seen}
    with Run(args, sets.describe(), model=model, optimizer=optimizer, **state) as run:
        run.describe(f"a transformer of {size}, which makes {made}", sets.summary, SCORES)
        frozen.store_language_model(run.folder)
        if "code_counts" not in about:
            frames = footage.baseline_frames(sets.train.main_footage, args).to(distributed.device())
            tokens = model.vae.encode(frames).flatten()
            about["code_counts"] = tokens.bincount(minlength=model.codes).tolist()
        if run.step == 0:
            run.step = args.start_iter
            validate(run, model, val, about)
        for batch in run.batches(loader):
            inputs = prepare(batch, model, training=True)
            with run.forward(net):  # in mixed precision
                logits = net(inputs)
            terms = loss_terms(logits, inputs, model, args.rel_no_fully_masked)
            loss, means = training_loss(terms, args)
            if run.backward(loss):  # true once an update's gradients are complete and finite
                if args.clip_grad_norm:
                    nn.utils.clip_grads_with_norm_(trainable, args.clip_grad_norm, run.grad_norm)
                lr = schedule.at(run.step)
                optim.set_lr(optimizer, lr)
                optimizer.step()
                schedule.observe(run.loss)
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss, **means)
            if run.eval_due:
                validate(run, model, val, about)
            if run.test_due and test:
                run.log_test(evaluate(model, test, about, args))
    if run.step == args.iters:  # or else `Run` has said how to train on
        task = ["predict", "--input", sets.val.captions[0][0], "--output", run.folder / "clips"]
        if args.fullvc and args.controls:  # a prompt alone would be refused
            task = ["export", "--output", run.folder]
        log.info(f"next: {launch.command_line('--checkpoint', run.folder, '--mode', *task)}")


# ------------------------------------------------------------------------ prediction and export

OPTIONS = ["seed", "batch_size", "temperature", "top_k", "mp_T", "mp_B", "pnag_dynamic", "guidance"]
OPTIONS += ["long_mode", "t_repeat", "t_overlap", "source_clip", "frame_step"]


def make_clips(model: Any, batch: Batch, args: Namespace) -> list[dict[str, Any]]:
    """Each is uint8 [T, S, S, 3]. A batch has a seed of its own, alike on any rank."""
    with precision.evaluating(model, args):
        clips = generate(model, prefix_ids(batch, model), args, seed=int(batch["index"][0]))
    return [{"clip": clip} for clip in clips.permute(0, 1, 3, 4, 2).contiguous().cpu().numpy()]


class ClipMaker(predictor.Predictor):
    def predict(
        self, prompts: Iterable[str], *, controls: Iterable[Any] | None = None, **options: Any
    ) -> list[np.ndarray]:
        """One clip for each prompt: uint8 [T, S, S, 3], or with more frames for `long_mode`.

        `controls` has an entry for each prompt: an image or its path, a list of them, or None.
        The `options`, such as `seed`, are the flags of those names, and by default the run's.
        """
        refuse_if(options.keys() - OPTIONS, f"the options of predict are {', '.join(OPTIONS)}")
        words = [f"--{name}={value}" for name, value in options.items() if value is not None]
        given = new_parser().read(words)
        args = Namespace(**vars(self.args) | given | {"n_per_sample": 1, "given": set(given)})
        check_flags(args)
        with self.running():
            listed = predictions.prompts_in_memory(self.listed(prompts), controls)
            batches = self.batches(predictions.Clips(listed, self.model, args), args.batch_size)
            return [row["clip"] for batch in batches for row in make_clips(self.model, batch, args)]


def load(
    path: str | Path, device: str | torch.device | None = None, bpe_path: str | Path | None = None
) -> ClipMaker:
    """The model of a run, a checkpoint or an export, or a published dalle.pt with its `bpe_path`.
    `load(path).predict(["a prompt"])` gives a clip for each prompt: uint8 [T, S, S, 3]."""
    with predictor.on_device(device):
        args = parse_args(predictor.argv(path) + ([f"--bpe_path={bpe_path}"] if bpe_path else []))
        return ClipMaker(restore(args, layers.SavedModel(args.checkpoint)), args)


def predict(args: Namespace) -> None:
    prompts = predictions.read_prompts(args)
    model = restore(args, layers.SavedModel(args.checkpoint))
    clips = predictions.Clips(prompts, model, args)
    outputs.claim([clips.table, *(x for index in range(len(clips)) for x in clips.files(index))])
    with Job(clips.table, args, clips.identity()) as job:
        for row in job.run(EvalLoader(clips, args), lambda batch: make_clips(model, batch, args)):
            row["files"] = clips.write(row["index"], row.pop("clip"))
        if distributed.is_main():
            clips.write_table(job.rows())


def export(args: Namespace) -> None:
    predictions.export_model(layers.SavedModel(args.checkpoint), args)


def main() -> None:
    modes = {"train": train, "train_vae": vqgan_stage.train_vae, "eval": eval_checkpoint}
    launch.launch(parse_args, **modes, predict=predict, export=export)


if __name__ == "__main__":
    main()
