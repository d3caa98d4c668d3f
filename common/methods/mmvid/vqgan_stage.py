"""The first stage: training a VQGAN, on its own or before the transformer."""

import copy
import functools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from common import checkpoint, distributed, log
from common.data.fingerprints import of_weights
from common.data.parallel import shared_by_ranks
from common.errors import Stopped, UserError, refuse_if
from common.loader import TrainLoader
from common.methods.mmvid import vqgan_training
from common.methods.mmvid.data import Captioned, Sets, read_training_data, read_validation_data
from common.methods.mmvid.features import FrozenBackbone, perceptual_loss
from common.methods.mmvid.footage import Frames
from common.methods.mmvid.report import page_title
from common.methods.mmvid.vqgan import VQGAN, load_vqgan
from common.optim import count_parameters, set_lr, shard
from common.resume import prepare_run
from common.run import Run, print_metrics
from common.sampler import seed_everything
from common.sync_bn import convert_sync_bn

_FOLDER = "vqgan"  # of a first stage, inside the run folder
_BASELINE = "always giving the mean training frame"
_WARMUP_STEPS = 20
_RESTART_SHARE = 0.8  # unused codes are restarted during this share of the run


def _perceptual_backbone(args: Namespace) -> FrozenBackbone | None:
    source = args.perceptual
    return FrozenBackbone(source, "--perceptual", args.image_size) if source else None


def train_vqgan(args: Namespace, sets: Sets) -> VQGAN:
    """Return the trained VQGAN, frozen. A batch holds single frames: uint8 [B, 3, S, S]."""
    frames = Frames(sets.train.main_footage, args.random_resize_crop_lower_ratio)
    val = Frames(sets.val.main_footage, limit=args.eval_num)
    loader = TrainLoader(frames, args, drop_last=True)

    # The VQGAN, and the critic (discriminator) that tells its reconstructions from real frames.
    seed_everything(args.seed)
    device = distributed.device()
    model = vqgan_training.new_vqgan(args).to(device)
    usage = vqgan_training.CodeUsage(args.n_embed).to(device)
    critic = vqgan_training.PatchGAN(args.disc_width, args.disc_activation).to(device)
    convert_sync_bn(critic)
    if args.grad_checkpointing:
        model.use_checkpointing()
    if args.compile and args.disc_weight:
        vqgan_training.keep_last_layer_eager(model)
    net = distributed.wrap(model, args.compile)
    critic_net = distributed.wrap(critic, args.compile)

    adam = functools.partial(torch.optim.Adam, lr=args.learning_rate, betas=(0.5, 0.9), fused=True)
    optimizer = shard(adam(model.parameters()), args.shard_optimizer)
    critic_optimizer = shard(adam(critic.parameters()), args.shard_optimizer)
    description = sets.describe()
    backbone = _perceptual_backbone(args)
    if backbone:
        description["weights of --perceptual"] = of_weights(backbone)
    pixel_distance = F.l1_loss if args.pixel_loss == "l1" else F.mse_loss
    disc_start = args.iters // 2 if args.disc_start is None else args.disc_start
    if args.disc_weight and disc_start >= args.iters:
        log.warn(f"--disc_start {disc_start} comes after the last of the {args.iters} steps")
    log.info(f"VQGAN: {count_parameters(model):,} parameters; rate {args.learning_rate}")

    about: dict[str, Any] = {}

    def evaluate(videos: Captioned) -> dict[str, float]:
        return vqgan_training.evaluate_vqgan(model, videos.main_footage, about["mean_frame"], args)

    state = {"usage": usage, "critic": critic, "critic_optimizer": critic_optimizer}
    state |= {"about": about, "seen": sets.seen | {"with_labels": False}}
    with Run(args, description, model=model, optimizer=optimizer, **state) as run:
        if "mean_frame" not in about:
            about["mean_frame"] = vqgan_training.mean_frame(sets.train.main_footage, args)
        if run.step == 0:
            metrics = evaluate(sets.val)
            run.draw_baseline("psnr", metrics["psnr_mean_frame"], _BASELINE)
            run.log_eval(metrics)
        for batch in run.batches(loader):
            images = batch["frame"] / 127.5 - 1  # [B, 3, S, S], from -1 to 1
            adversarial = args.disc_weight > 0 and run.step >= disc_start
            warmup = (run.step + 1) / _WARMUP_STEPS
            decay = 2 - 2 * run.step / args.iters  # from 1 to 0 over the second half
            lr = args.learning_rate * min(warmup, 1, decay)

            # The VQGAN's update: reconstruction loss + codebook loss + weight * generator loss.
            with run.forward(net):
                reconstructed, codebook_loss, ids, latents = net(images)
                if backbone:
                    feature_loss = perceptual_loss(backbone, reconstructed, images)
                if adversarial:
                    generator_loss = critic.generator_loss(reconstructed)
            pixel_loss = pixel_distance(reconstructed, images)
            reconstruction_loss = pixel_loss
            if backbone:
                reconstruction_loss = pixel_loss + args.perceptual_weight * feature_loss
            loss = reconstruction_loss + args.codebook_weight * codebook_loss
            if adversarial:
                balance = vqgan_training.adaptive_weight(reconstruction_loss, generator_loss, model)
                weight = args.disc_weight * balance
                loss = loss + weight * generator_loss
            usage.add(ids)
            if run.backward(loss, optimizer):
                set_lr(optimizer, lr)
                optimizer.step()
                may_restart = args.restart_every and run.step < _RESTART_SHARE * args.iters
                if may_restart and run.step % args.restart_every == 0:
                    usage.restart(model, latents, run.rng)
            run.log(loss=loss, pixel=pixel_loss, codebook=codebook_loss, lr=lr)
            if backbone:
                run.log(perceptual=feature_loss)

            # The critic's update: a hinge loss on the same frames and reconstructions.
            if adversarial:
                with run.forward(critic_net):
                    critic_loss = critic_net(images, reconstructed)
                if run.backward(critic_loss, critic_optimizer):
                    set_lr(critic_optimizer, lr)
                    critic_optimizer.step()
                run.log(generator=generator_loss, generator_weight=weight)
                run.log(discriminator=critic_loss)

            if run.eval_due:
                metrics = evaluate(sets.val)
                run.log_eval(metrics)
                run.compare("psnr", metrics["psnr"], metrics["psnr_mean_frame"], _BASELINE)
                if distributed.is_main():
                    pairs = vqgan_training.reconstructions(model, val, run.step + 1)
                    run.show(page_title(run), pairs)
            if run.test_due and sets.test:
                run.log_test(evaluate(sets.test))
    model.zero_grad()
    return model.requires_grad_(False).eval()


def take_vqgan_recipe(args: Namespace) -> None:
    """With --mode train_vae, the --vae_* flags are the defaults of the plain ones."""
    for name in {"iters", "batch_size", "learning_rate"} - args.given:
        setattr(args, name, getattr(args, f"vae_{name}"))
    args.vae_path = args.dalle_path = None


def train_vae(args: Namespace) -> None:
    """--mode train_vae: the VQGAN as a run of its own."""
    if args.resume_from and "critic" not in checkpoint.load(args.resume_from, verify=False):
        raise UserError(f"{args.out_dir} holds a transformer's run. Choose another --out_dir.")
    vqgan_training.check_vqgan_flags(args)
    stage = copy.copy(args)
    stage.mode = "train_vae"  # `--resume RUN` gets here without a --mode
    with shared_by_ranks():
        sets = read_training_data(stage, need_captions=False)
    train_vqgan(stage, sets)
    log.info(f"to train a transformer on it, pass --vae_path {args.out_dir}")


def first_stage(args: Namespace, sets: Sets) -> VQGAN:
    """Train the VQGAN in RUN/vqgan. If one is there already, finish it or just read it."""
    ranks = distributed.world_size()
    if args.vae_batch_size % ranks:
        raise UserError(f"--vae_batch_size must be a multiple of the {ranks} processes")
    frame_count = len(Frames(sets.train.main_footage))
    if args.vae_batch_size > frame_count:
        raise UserError(f"--vae_batch_size must be at most the {frame_count} training frames")
    _perceptual_backbone(args)  # a wrong name must fail before the run has stored it

    stage = copy.copy(args)
    stage.mode = "train_vae"
    stage.out_dir = str(Path(args.out_dir, _FOLDER))
    stage.iters = args.vae_iters
    stage.batch_size = args.vae_batch_size
    stage.learning_rate = args.vae_learning_rate
    stage.resume = stage.stop_after = None
    origin = _other_run(args)
    if origin and _has_checkpoint(origin / _FOLDER):
        stage.resume = str(origin / _FOLDER)
    prepare_run(stage)
    log.info(f"no --vae_path given, so a VQGAN is trained first, for {stage.iters} steps")
    if args.stop_after:
        log.info("--stop_after counts the transformer's steps, except with --mode train_vae")
    _store_flags(args, sets, origin)
    try:
        return train_vqgan(stage, sets)
    except Stopped:
        raise Stopped(f"to continue, run again with --resume {args.out_dir}") from None


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step_*.pt"))


def _other_run(args: Namespace) -> Path | None:
    """A, in `--resume A --out_dir B`."""
    if not args.resume or not Path(args.resume).exists():  # "1" means this run
        return None
    parent = checkpoint.find(Path(args.resume).absolute()).parent
    folder = parent.parent if parent.name == "checkpoints" else parent
    return None if folder.samefile(args.out_dir) else folder


def _store_flags(args: Namespace, sets: Sets, origin: Path | None) -> None:
    """Save a checkpoint without a model, so that --resume RUN works during the first stage too."""
    earlier = Path(args.out_dir) if _has_checkpoint(Path(args.out_dir)) else origin
    if earlier and _has_checkpoint(earlier):
        resumed = copy.copy(args)
        resumed.resume_from = str(checkpoint.find(earlier))
        # This refuses other data before its paths replace the old ones.
        with Run(resumed, sets.describe(), seen=dict(sets.seen)):
            pass
    with Run(args, sets.describe(), seen=dict(sets.seen)):
        pass


def compare_first_stage(run: Run) -> None:
    """If the run's own VQGAN learned nothing, its warning ends the whole run too."""
    file = run.folder / _FOLDER / "metrics.jsonl"
    if run.args.vae_path or run.args.dalle_path or not file.exists():
        return
    evaluations = [line for line in file.read_text().splitlines() if '"val/psnr"' in line]
    if evaluations:
        last = json.loads(evaluations[-1])
        run.compare("psnr of the VQGAN", last["val/psnr"], last["val/psnr_mean_frame"], _BASELINE)


def stored_stage(args: Namespace) -> str | None:
    """What the checkpoint that --mode train would continue holds: "vqgan" or "transformer".

    None means that there is no checkpoint, or only the flags that `first_stage` stored.
    """
    stored = checkpoint.load(args.resume_from, verify=False) if args.resume_from else {}
    if "critic" not in stored:
        return "transformer" if "model" in stored else None
    refuse_if(not args.resume, f"{args.out_dir} holds a VQGAN's run. Choose another --out_dir.")
    return "vqgan"


def eval_vqgan_checkpoint(args: Namespace, mean_frame: list | None) -> None:
    if "kid_backbone" in args.given:
        log.warn(f"--kid_backbone has no effect: {args.checkpoint} holds only a VQGAN")
    with shared_by_ranks():
        videos = read_validation_data(args, need_captions=False)
    vqgan = load_vqgan(args.checkpoint, args.image_size).to(distributed.device())
    if mean_frame and len(mean_frame[0]) != args.image_size:
        mean_frame = None
    print_metrics(vqgan_training.evaluate_vqgan(vqgan, videos.main_footage, mean_frame, args))
