"""What vqgan_stage.py's loop uses: flags, the PatchGAN, code restarts, metrics and pictures."""

import math
from argparse import Namespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed, flags
from common.backbones import name_or_path
from common.cli import Parser
from common.errors import UserError
from common.loader import as_batch, examples
from common.methods.mmvid.footage import BASELINE_FRAMES, Footage, Frames
from common.methods.mmvid.vqgan import VQGAN
from common.precision import evaluating
from common.report import Picture, side_by_side

TINY_VQGAN = {  # its part of the script's tiny preset
    "vae_iters": 1600,
    "vae_batch_size": 8,
    "vae_learning_rate": 1e-3,
    "ch": 16,
    "ch_mult": [1, 1, 2, 2],
    "num_res_blocks": 1,
    "attn_resolutions": [],
    "z_channels": 8,
    "embed_dim": 8,
    "n_embed": 128,
    "norm_groups": 4,
    "pixel_loss": "l2",
    "disc_weight": 0.0,
    "disc_width": 16,
    "disc_activation": "silu",  # leaky ReLU magnifies rounding, so that world sizes drift apart
}
FLAG_NAMES = (  # of the flags below, for `note_idle`
    "vae_iters vae_batch_size vae_learning_rate ch ch_mult num_res_blocks attn_resolutions "
    "z_channels embed_dim n_embed norm_groups pixel_loss restart_every disc_* "
    "codebook_weight perceptual*"
)


def add_vqgan_flags(parser: Parser) -> None:
    add = parser.group("VQGAN, if there is no --vae_path", modes=["train", "train_vae"])
    size, steps = flags.positive_int, flags.non_negative_int
    add("--vae_iters", 100_000, "the VQGAN's training steps", type=flags.positive_int)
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
    weight = flags.positive_float
    add("--codebook_weight", 1.0, "weight of the codebook loss; lower it for l2", type=weight)
    backbone = "a backbone, such as resnet18, whose features the reconstructions must match too"
    add("--perceptual", None, backbone, type=name_or_path)
    add("--perceptual_weight", 1.0, "weight of that feature loss", type=weight)
    add("--restart_every", 25, "steps between restarts of unused codes; 0 is off", type=steps)
    add("--disc_weight", 0.8, "the PatchGAN loss's weight; 0 is off", type=flags.non_negative_float)
    add("--disc_start", None, "step at which the PatchGAN joins; by default half way", type=steps)
    add("--disc_width", 64, "width of the PatchGAN's first layer", type=size)
    activations = ["leaky_relu", "silu"]
    add("--disc_activation", "leaky_relu", "the PatchGAN's activation", choices=activations)


def check_vqgan_flags(args: Namespace) -> None:
    stride = 2 ** (len(args.ch_mult) - 1)
    if args.image_size % stride:
        raise UserError(f"--image_size must be a multiple of {stride}, given --ch_mult")
    if args.ch % args.norm_groups:
        raise UserError(f"--norm_groups {args.norm_groups} must divide --ch {args.ch}")
    if args.disc_weight and args.image_size < 24:
        raise UserError("the PatchGAN needs an --image_size of 24 or more: pass --disc_weight 0")


def new_vqgan(args: Namespace) -> VQGAN:
    levels = range(len(args.ch_mult))
    attention = [level for level in levels if args.image_size >> level in args.attn_resolutions]
    sizes = args.z_channels, args.embed_dim, args.n_embed, args.norm_groups
    return VQGAN(args.ch, args.ch_mult, args.num_res_blocks, attention, *sizes)


def _hinge_loss(real: Tensor, fake: Tensor) -> Tensor:
    return (F.relu(1 - real.float()).mean() + F.relu(1 + fake.float()).mean()) / 2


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
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, 0.0, 0.02)
            elif isinstance(layer, nn.BatchNorm2d):
                nn.init.normal_(layer.weight, 1.0, 0.02)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        """Its own loss, which sends no gradient to the VQGAN."""
        return _hinge_loss(self.main(real), self.main(fake.detach()))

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


def keep_last_layer_eager(vqgan: VQGAN) -> None:
    """`adaptive_weight` goes back through it twice, and a compiled graph allows that only once."""
    layer = vqgan.decoder.conv_out
    layer.forward = torch.compiler.disable(layer.forward)  # type: ignore[method-assign]


class CodeUsage(nn.Module):
    """Counts the codes that all ranks choose, to give the unused ones a new start."""

    counts: Tensor

    def __init__(self, codes: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(codes, dtype=torch.long))

    def add(self, ids: Tensor) -> None:
        ids = ids.flatten()  # `bincount` would wait for the device, and `scatter_add` does not
        counts = torch.zeros_like(self.counts).scatter_add(0, ids, torch.ones_like(ids))
        self.counts += distributed.all_sum(counts)

    @torch.no_grad()
    def restart(self, vqgan: VQGAN, latents: Tensor, rng: np.random.Generator) -> None:
        """Move each code that was unused since the last call next to a random encoder output."""
        table = vqgan.quantize.embedding.weight
        outputs = distributed.all_cat(latents.float())  # [global B, width, H, W]
        outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)  # [global B * H * W, width]
        chosen = torch.from_numpy(rng.integers(len(outputs), size=len(table))).to(table.device)
        noise = torch.from_numpy(rng.normal(0, 0.01, table.shape)).to(table)
        table.copy_(torch.where(self.counts[:, None] == 0, outputs[chosen] + noise, table))
        self.counts.zero_()


def mean_frame(footage: Footage, args: Namespace) -> list:
    """[3][S][S] from 0 to 255, as lists, which the header of an export can hold."""
    total = torch.zeros(
        3, footage.size, footage.size, dtype=torch.long, device=distributed.device()
    )
    count = 0
    for frames in Frames(footage, limit=BASELINE_FRAMES).batches(args):
        total += frames.sum(0)
        count += len(frames)
    mean = distributed.all_sum(total) / sum(distributed.all_objects(count))
    return mean.round().int().tolist()


def evaluate_vqgan(
    vqgan: VQGAN, footage: Footage, mean: list | None, args: Namespace
) -> dict[str, float]:
    """PSNR of the pooled squared error, beside that of the training set's `mean` frame."""
    device = distributed.device()
    guess = torch.tensor(mean or 0, device=device)
    sums = torch.zeros(3, dtype=torch.float64, device=device)  # frames, errors, the guess's errors
    counts = torch.zeros(vqgan.codes, dtype=torch.long, device=device)
    with evaluating(vqgan, args):
        for frames in Frames(footage, limit=args.eval_num).batches(args):
            tokens = vqgan.encode(frames)
            sums[0] += len(frames)
            sums[1] += (vqgan.decode(tokens) - frames.double()).square().mean((1, 2, 3)).sum()
            sums[2] += (guess - frames.double()).square().mean((1, 2, 3)).sum()
            counts += tokens.flatten().bincount(minlength=vqgan.codes)
    count, *errors = distributed.all_sum(sums).tolist()
    psnr, baseline = (-10 * math.log10(max(error / count / 255**2, 1e-10)) for error in errors)
    return {
        "psnr": psnr,
        **({"psnr_mean_frame": baseline} if mean else {}),
        "codes_used": int(distributed.all_sum(counts).count_nonzero()),
        "frames": int(count),
    }


def reconstructions(vqgan: VQGAN, frames: Frames, step: int) -> list[Picture]:
    batch = as_batch(examples(frames, 8))
    if not batch:
        return []
    reconstructed = vqgan.decode(vqgan.encode(batch["frame"]))
    pairs = torch.stack([batch["frame"], reconstructed], 1)  # [8, 2, 3, S, S]
    caption = f"real, reconstructed; step {step}"
    return [Picture(side_by_side(pair, 128), caption) for pair in pairs]
