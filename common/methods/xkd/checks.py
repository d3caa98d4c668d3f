"""Flags that cannot work together are refused, and doubtful ones are warned of."""

from argparse import Namespace

from common import log
from common.errors import refuse_if
from common.methods.xkd.data import Shapes
from common.methods.xkd.model import transformer_size


def check_flags(args: Namespace) -> None:
    transformer_size(args.encoder, "encoder")
    transformer_size(args.decoder, "decoder")
    shapes = Shapes(args)
    local_counts = args.local_views, args.audio_local_views
    has_local = any(local_counts) and args.mode == "train"
    shapes.check(has_local)

    ratios = args.video_temporal_ratio, args.audio_temporal_ratio, args.spatial_ratio
    refuse_if(min(ratios) < 1, "--spatial_ratio and --*_temporal_ratio must be 1 or more")
    refuse_if(min(args.virtual_crop_scale) < 1, "--virtual_crop_scale must be 1 or more")
    limit = 2 * (shapes.local_samples if has_local else shapes.samples)
    refuse_if(args.n_fft >= limit, f"--n_fft must be below {limit}, twice a view's sound samples")
    refuse_if(args.n_fft % 2, "--n_fft must be even")
    if args.teacher_view == "local":
        message = "--teacher_view local needs --local_views and --audio_local_views of 1 or more"
        refuse_if(not all(local_counts), message)
    has_a_loss = args.recon_coeff or args.align_coeff or args.cmkd_coeff
    refuse_if(not has_a_loss, "--recon_coeff, --align_coeff and --cmkd_coeff cannot all be 0")
    refuse_if(args.eval_clips == 1, "--eval_clips must be 0, or 2 or more")
    refuse_if(max(args.betas) == 1, "--betas must be below 1")

    for flag, modality in (("--video_mask_ratio", "video"), ("--audio_mask_ratio", "audio")):
        tokens = shapes.tokens[modality]
        message = f"{flag} must hide some of the {tokens} patches, but not all"
        refuse_if(not 0 < shapes.visible[modality] < tokens, message)
    for name in ("global_crop_scale", "local_crop_scale", "freq_scale", "time_scale"):
        low, high = getattr(args, name)
        refuse_if(low > high, f"--{name} takes the lower number first")


def warn_of_flags(args: Namespace) -> None:
    if args.warmup_epochs > args.epochs:
        log.warn("--warmup_epochs is above --epochs, so the rate never reaches --base_lr")
    if args.video_warmup_teacher_temp and args.video_temp_epochs > args.epochs:
        log.warn("--video_temp_epochs is above --epochs, so the temperature never settles")
    if args.audio_warmup_teacher_temp and args.audio_temp_epochs > args.epochs:
        log.warn("--audio_temp_epochs is above --epochs, so the temperature never settles")
    if args.gradient_accumulation_steps > 1 and args.batch_size % args.mmd_group:
        log.warn("--batch_size is no multiple of --mmd_group, so accumulation changes the loss")
