"""The first stage: training a VQGAN, on its own or before the transformer."""

import copy
import functools
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, checkpoint, cli, distributed, flags, log, optim, precision, resume
from common.data.fingerprints import of_weights
from common.errors import Stopped, refuse_if
from common.launch import command_line
from common.loader import Batch, EvalLoader, TrainLoader, as_batch, examples, gather
from common.meters import of_mean, of_share
from common.methods.mmvid import data
from common.methods.mmvid.footage import Footage, Frames, baseline_frames
from common.methods.mmvid.model import FrozenBackbone
from common.methods.mmvid.vqgan import VQGAN, ResBlock, load_vqgan
from common.report import Picture, side_by_side
from common.run import Run, print_metrics
from common.sampler import seed_everything
from common.sync_bn import convert_sync_bn

FLAGS = """vae_iters vae_batch_size vae_learning_rate ch ch_mult num_res_* attn_* z_* embed_dim
n_embed norm_* pixel_* codebook_* perceptual* restart_* disc_*"""  # for `cli.note_idle`
_SCORES = {
    "psnr": "How close the reconstructions of held-out frames are, in dB. Higher is better.",
    "codes_used": "How many of the codes those frames use.",
}


def add_flags(parser: cli.Parser) -> None:
    add = parser.group("VQGAN, if there is no --vae_path", kind="fixed", modes=["train"])
    size, steps, weight = flags.positive_int, flags.non_negative_int, flags.positive_float
    add("--vae_iters", 100_000, "steps of the first stage, which trains the VQGAN", type=size)
    add("--vae_batch_size", 24, "the VQGAN's batch size, in frames", type=size)
    add("--vae_learning_rate", 1.08e-4, "the VQGAN's peak learning rate", type=flags.positive_float)
    add("--ch", 128, "width of the first level", type=size)
    add("--ch_mult", [1, 1, 2, 2, 4], "each level's width, in units of --ch", type=size, nargs="+")
    add("--num_res_blocks", 2, "residual blocks in each level", type=size)
    add("--attn_resolutions", [16], "feature map sides that have attention", type=size, nargs="*")
    add("--z_channels", 256, "width of the encoder's output", type=size)
    add("--embed_dim", 256, "width of a code", type=size)
    add("--n_embed", 1024, "codes in the codebook", type=size)
    add("--norm_groups", 32, "GroupNorm's groups, which must divide --ch", type=size)
    add("--pixel_loss", "l1", "the pixel loss; l2 is faster in short runs", choices=["l1", "l2"])
    add("--codebook_weight", 1.0, "weight of the codebook loss; lower it for l2", type=weight)
    backbone = "a backbone, such as resnet18, whose features the reconstructions must match too"
    add("--perceptual", None, backbone, type=backbones.name_or_path)
    add("--perceptual_weight", None, "its weight; else it is 1/4 of the pixel loss", type=weight)
    add("--restart_every", 25, "steps between restarts of unused codes; 0 is off", type=steps)
    add("--disc_weight", 0.8, "the PatchGAN loss's weight; 0 is off", type=flags.non_negative_float)
    add("--disc_start", None, "step at which the PatchGAN joins; by default half way", type=steps)
    add("--disc_width", 64, "width of the PatchGAN's first layer", type=size)
    add("--disc_activation", "leaky_relu", "used in the PatchGAN", choices=["leaky_relu", "silu"])


def check_flags(args: Namespace) -> None:
    stride = 2 ** (len(args.ch_mult) - 1)
    refuse_if(args.image_size % stride, f"--image_size must be a multiple of {stride} (--ch_mult)")
    refuse_if(args.ch % args.norm_groups, f"--norm_groups {args.norm_groups} must divide --ch")
    is_too_small = args.disc_weight and args.image_size < 24
    refuse_if(is_too_small, "the PatchGAN needs an --image_size of 24: pass --disc_weight 0")


def recipe(args: Namespace) -> dict[str, Any]:
    """What the --vae_* flags are called in the VQGAN's own run."""
    return {name: vars(args)[f"vae_{name}"] for name in ("iters", "batch_size", "learning_rate")}


class PatchGAN(nn.Module):
    """Scores overlapping patches as real or reconstructed (Isola et al., arXiv:1611.07004)."""

    def __init__(self, width: int = 64, activation: str = "leaky_relu") -> None:
        super().__init__()
        act = nn.SiLU() if activation == "silu" else nn.LeakyReLU(0.2)
        self.main = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), act)
        for stride in (2, 2, 1):
            conv = nn.Conv2d(width, 2 * width, 4, stride, 1, bias=False)
            width *= 2
            self.main += nn.Sequential(conv, nn.BatchNorm2d(width), act)
        self.main.append(nn.Conv2d(width, 1, 4, 1, 1))
        for layer in self.main:
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                nn.init.normal_(layer.weight, 0.0 if isinstance(layer, nn.Conv2d) else 1.0, 0.02)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        """Its own hinge loss, which sends no gradient to the VQGAN."""
        of_real, of_fake = self.main(real).float(), self.main(fake.detach()).float()
        return (F.relu(1 - of_real).mean() + F.relu(1 + of_fake).mean()) / 2

    def generator_loss(self, fake: Tensor) -> Tensor:
        """The VQGAN's loss, which sends no gradient to this network."""
        self.requires_grad_(False)
        loss = -self.main(fake).float().mean()
        self.requires_grad_(True)
        return loss


def adaptive_weight(pixel_loss: Tensor, generator_loss: Tensor, vqgan: VQGAN) -> Tensor:
    """The factor that makes both losses pull equally on the last layer, over the global batch."""
    last = vqgan.decoder.conv_out.weight
    scale = 128  # without it, fp16 gradients would underflow
    norms = []
    for loss in (pixel_loss, generator_loss):
        (gradient,) = torch.autograd.grad(scale * loss, last, retain_graph=True)
        norms.append(distributed.all_sum(gradient).norm() / (scale * distributed.world_size()))
    return (norms[0] / (norms[1] + 1e-4)).clamp(0, 1e4)


def perceptual_loss(backbone: FrozenBackbone, reconstructed: Tensor, real: Tensor) -> Tensor:
    """For images from -1 to 1: the squared distance between unit-length features, averaged over
    places and stages: LPIPS (Zhang et al., arXiv:1801.03924) without its learned weights."""
    found, wanted = (backbone.maps((images + 1) / 2) for images in (reconstructed, real))
    unit = functools.partial(F.normalize, eps=1e-6)
    differences = (unit(x.float()) - unit(y.float()) for x, y in zip(found, wanted, strict=True))
    return torch.stack([each.square().sum(1).mean() for each in differences]).mean()


@torch.no_grad()
def restart_codes(vqgan: VQGAN, counts: Tensor, latents: Tensor, rng: np.random.Generator) -> None:
    """Move each code whose count is 0 next to a random encoder output, and count anew."""
    table = vqgan.quantize.embedding.weight
    outputs = distributed.all_cat(latents.float())  # [global B, width, H, W]
    outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)  # [global B * H * W, width]
    chosen = torch.from_numpy(rng.integers(len(outputs), size=len(table))).to(table.device)
    noise = torch.from_numpy(rng.normal(0, 0.01, table.shape)).to(table)
    table.copy_(torch.where(counts[:, None] == 0, outputs[chosen] + noise, table))
    counts.zero_()


def pooled_mean(name: str, sums: Tensor, counts: Tensor, *, is_share: bool = False) -> dict:
    """From each video's sum and count. The interval takes the videos as independent, and not their
    frames or tokens. It is by the delta method, or for a share Wilson's, which holds near 1 too."""
    mean = sums.sum() / counts.sum()
    if is_share and (videos := int(counts.count_nonzero())):
        return of_share(name, float(mean) * videos, videos)
    return of_mean(name, mean + (sums - mean * counts) / counts.double().mean())


def evaluate(vqgan: VQGAN, footage: Footage, mean: list | None, args: Namespace) -> dict[str, Any]:
    """PSNR of the pooled squared error, beside that of the training set's `mean` frame."""

    def score(batch: Batch) -> Batch:
        tokens, real = vqgan.encode(batch["pixels"][:, 0]), batch["pixels"][:, 0].double()
        guesses = {"psnr": vqgan.decode(tokens)}
        guesses |= {"psnr_mean_frame": real.new_tensor(mean)} if mean else {}
        errors = {name: ((x - real) / 255).square().mean((1, 2, 3)) for name, x in guesses.items()}
        return errors | {"index": batch["index"], "video": batch["video"], "tokens": tokens}

    with precision.evaluating(vqgan, args):
        rows = gather(map(score, EvalLoader(Frames(footage, limit=args.eval_num), args)))
    counts = {"codes_used": len(rows.pop("tokens").unique()), "frames": len(rows.pop("index"))}
    _, video = rows.pop("video").unique(return_inverse=True)
    psnrs = {name: -10 * math.log10(x.mean().clamp(min=1e-10)) for name, x in rows.items()}
    error = pooled_mean("mse", video.bincount(weights=rows["psnr"]), video.bincount())
    reach = 10 / math.log(10) * (error["mse"] - error["mse_low"]) / max(error["mse"], 1e-10)  # dB
    return psnrs | counts | {"psnr_low": psnrs["psnr"] - reach, "psnr_high": psnrs["psnr"] + reach}


def validate(run: Run, vqgan: VQGAN, footage: Footage, mean: list) -> None:
    metrics = evaluate(vqgan, footage, mean, run.args)
    run.log_eval(metrics)
    run.compare("psnr", metrics["psnr"], metrics["psnr_mean_frame"], "the mean training frame")
    if run.eval_due and distributed.is_main() and (shown := examples(Frames(footage), 8)):
        real = as_batch(shown)["pixels"]
        pairs = torch.cat([real, vqgan.decode(vqgan.encode(real))], 1)
        pictures = [Picture(side_by_side(pair, 128), "real, reconstructed") for pair in pairs]
        run.show("Held-out frames", pictures)


def eval_checkpoint(args: Namespace, mean: list | None) -> None:
    refuse_if(args.kid_backbone and "kid_backbone" in args.given, "--kid_backbone scores no VQGAN")
    footage = data.read_validation_data(args, need_captions=False).main_footage
    vqgan = load_vqgan(args.checkpoint, args.image_size).to(distributed.device())
    fits = mean and len(mean[0]) == args.image_size
    print_metrics(evaluate(vqgan, footage, mean if fits else None, args))


def train_vqgan(args: Namespace, sets: data.Sets, whole: Namespace | None = None) -> VQGAN:
    """Return the trained VQGAN, frozen. It may be the first stage of a `whole` run."""
    source, is_older = args.perceptual, "is_older" in sets.seen
    backbone = FrozenBackbone(source, "--perceptual", args.image_size, is_older) if source else None
    if whole and distributed.is_main():  # only now, so that a wrong backbone's name is not stored
        resume.write_config(whole)  # --resume RUN then works during this stage too
    frames = Frames(sets.train.main_footage, args.random_resize_crop_lower_ratio)
    loader = TrainLoader(frames, args, drop_last=True, files=len(sets.train))

    # The VQGAN, and the critic (discriminator) that tells its reconstructions from real frames.
    seed_everything(args.seed)
    device = distributed.device()
    model = VQGAN(args).to(device)
    usage: Any = nn.Module()  # how often all ranks have chosen each code since the last restart
    usage.counts = nn.Buffer(torch.zeros(args.n_embed, dtype=torch.long, device=device))
    critic = PatchGAN(args.disc_width, args.disc_activation).to(device)
    convert_sync_bn(critic)
    if args.grad_checkpointing:
        precision.recompute(each for each in model.modules() if isinstance(each, ResBlock))
    if args.compile and args.disc_weight:  # a compiled graph cannot be gone back through twice
        model.decoder.conv_out.forward = torch.compiler.disable(model.decoder.conv_out.forward)
    net = distributed.wrap(model, args.compile)
    critic_net = distributed.wrap(critic, args.compile)

    adam = functools.partial(torch.optim.Adam, lr=args.learning_rate, betas=(0.5, 0.9), fused=True)
    optimizer = optim.shard(adam(model.parameters()), args.shard_optimizer)
    critic_optimizer = optim.shard(adam(critic.parameters()), args.shard_optimizer)
    description = sets.describe()
    if backbone:
        description["weights of --perceptual"] = of_weights(backbone)
    pixel_distance = F.l1_loss if args.pixel_loss == "l1" else F.mse_loss
    disc_start = args.iters // 2 if args.disc_start is None else args.disc_start
    if args.disc_weight and disc_start >= args.iters:
        log.warn(f"--disc_start {disc_start} comes after the last of the {args.iters} steps")
    size = f"{optim.count_parameters(model):,} parameters and {model.codes:,} codes"

    about: dict[str, Any] = {}
    state = {"usage": usage, "critic": critic, "critic_optimizer": critic_optimizer}
    state |= {"about": about, "seen": sets.seen | {"with_labels": False}}
    with Run(args, description, model=model, optimizer=optimizer, **state) as run:
        run.describe(f"a VQGAN of {size}, which turns frames into tokens", sets.summary, _SCORES)
        if "mean_frame" not in about:
            mean = baseline_frames(sets.train.main_footage, args).float().mean(0)
            about["mean_frame"] = mean.round().int().tolist()  # an export's header takes lists
        if run.step == 0:
            validate(run, model, sets.val.main_footage, about["mean_frame"])
        for batch in run.batches(loader):
            images = batch["pixels"][:, 0] / 127.5 - 1  # [B, 3, S, S], from -1 to 1
            adversarial = args.disc_weight > 0 and run.step >= disc_start
            warmup = (run.step + 1) / 20
            decay = 2 - 2 * run.step / args.iters  # from 1 to 0 over the second half
            lr = args.learning_rate * min(warmup, 1, decay)

            # The VQGAN's update: reconstruction loss + codebook loss + weight * generator loss.
            with run.forward(net):
                reconstructed, codebook_loss, ids, latents = net(images)
                reconstruction_loss = pixel_loss = pixel_distance(reconstructed, images)
                if backbone:
                    feature_loss = perceptual_loss(backbone, reconstructed, images)
                    pixels, features = distributed.all_sum(torch.stack([pixel_loss, feature_loss]))
                    scale = args.perceptual_weight or 0.25 * pixels / (features + 1e-8)
                    reconstruction_loss = pixel_loss + scale * feature_loss
                    run.log(perceptual=feature_loss)
                if adversarial:
                    generator_loss = critic.generator_loss(reconstructed)
            loss = reconstruction_loss + args.codebook_weight * codebook_loss
            if adversarial:
                balance = adaptive_weight(reconstruction_loss, generator_loss, model)
                weight = args.disc_weight * balance
                loss = loss + weight * generator_loss
            usage.counts += distributed.all_sum(F.one_hot(ids, args.n_embed).sum((0, 1, 2)))
            if run.backward(loss, optimizer):
                optim.set_lr(optimizer, lr)
                optimizer.step()
                may_restart = args.restart_every and run.step < 0.8 * args.iters
                if may_restart and run.step % args.restart_every == 0:
                    restart_codes(model, usage.counts, latents, run.rng)
            run.log(loss=loss, pixel=pixel_loss, codebook=codebook_loss, lr=lr)

            # The critic's update: a hinge loss on the same frames and reconstructions.
            if adversarial:
                with run.forward(critic_net):
                    critic_loss = critic_net(images, reconstructed)
                if run.backward(critic_loss, critic_optimizer):
                    optim.set_lr(critic_optimizer, lr)
                    critic_optimizer.step()
                run.log(generator=generator_loss, generator_weight=weight)
                run.log(discriminator=critic_loss)

            if run.eval_due:
                validate(run, model, sets.val.main_footage, about["mean_frame"])
            if run.test_due and sets.test:
                run.log_test(evaluate(model, sets.test.main_footage, about["mean_frame"], args))
    model.zero_grad()
    return model.requires_grad_(False).eval()


def train_vae(args: Namespace) -> None:
    """--mode train_vae: the VQGAN as a run of its own."""
    sets = data.read_training_data(args, need_captions=False)
    cli.derive(args, sets.flags)
    train_vqgan(args, sets)
    if (args.stop_after or args.iters) >= args.iters:  # or else `Run` has said how to train on
        shared = args._flags.named & {*args._flags.data, "preset", "image_size", "num_targets"}
        words = [f"--{name}={vars(args)[name]}" for name in sorted(shared)]
        words += ["--video_only"] if sets.train.captions[0] == [data.NO_CAPTION] else []
        log.info(f"next: {command_line(*words, '--vae_path', args.out_dir)}")


def first_stage(args: Namespace, sets: data.Sets) -> VQGAN:
    """Train the VQGAN in RUN/vqgan. If one is there already, finish it or just read it."""
    ranks = distributed.world_size()
    refuse_if(args.vae_batch_size % ranks, f"--nproc {ranks} must divide --vae_batch_size")

    stage = copy.copy(args)
    vars(stage).update(recipe(args), mode="train_vae", resume=None, stop_after=None)
    stage.out_dir = str(Path(args.out_dir, "vqgan"))
    if args.resume and checkpoint.steps(Path(args.resume, "vqgan")):  # it may be another folder
        stage.resume = str(Path(args.resume, "vqgan"))
    begun = stage.resume or checkpoint.newest(Path(stage.out_dir))
    stored = resume.read_args(begun) if begun else {}  # the flag itself is the transformer's
    stage.gradient_accumulation_steps = stored.get("gradient_accumulation_steps", 1)
    resume.prepare_run(stage)
    log.info(f"no --vae_path given, so a VQGAN is trained first, for {stage.iters} steps")
    args._flags.memory_advice = "Add --grad_checkpointing, or lower --vae_batch_size in a new run."
    try:
        vqgan = train_vqgan(stage, sets, whole=args)
    except Stopped:
        raise Stopped(f"to continue, run again with --resume {args.out_dir}") from None
    args._flags.memory_advice = ""
    return vqgan
