"""The sample page and the baselines in report.html."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common import flags
from common.cli import Parser
from common.loader import Batch
from common.report import Picture, animation
from common.run import Run

MSM_BASELINE = "predicting each code's frequency in training"


def add_report_flags(parser: Parser) -> None:
    add = parser.group("sampling", kind="free")
    add("--eval_num", 2048, "most validation clips, or frames, to score", type=flags.positive_int)
    add("--n_per_sample", 4, "clips to generate for each prompt", type=flags.positive_int)
    add = parser.group("sample page", kind="free", modes=["train"])
    count = flags.non_negative_int
    add("--n_sample", 4, "validation clips on the sample page", type=count)
    add("--mask_predict_steps1", 0, "passes with other or no controls; 0 is --mp_T", type=count)
    add("--debug", False, "also show every pass, with masked tokens in red", type=flags.boolean)
    add = parser.group("sample page", kind="free", modes=["train", "predict"])
    passes = "passes to show; 0 is --mp_T. With --long_mode, the first sets --mp_T"
    add("--mask_predict_steps", [10, 20, 30], passes, type=count, nargs="+")


def draw_baselines(run: Run, metrics: dict[str, float]) -> None:
    run.draw_baseline("msm", metrics["msm_baseline"], MSM_BASELINE)
    chances = {"rel_acc": 0.5, "vid_acc": 0.5, "colour_acc": 0.25, "direction_acc": 0.25}
    for name, chance in (chances | {"digit_acc": 0.1}).items():
        if name in metrics:
            run.draw_baseline(name, chance, "chance")
    if "kid" in metrics:
        run.draw_baseline("kid", metrics["kid_real"], "real against real")


def page_title(run: Run) -> str:
    """A section replaces an earlier one of the same title, so a run keeps at most ten."""
    return f"Samples by {10 * math.ceil(10 * (run.step + 1) / run.args.iters)}% of the run"


def show_samples(run: Run, model: Any, batch: Batch, prefix: Tensor, sampling: ModuleType) -> None:
    """Each validation clip, its reconstruction, and new clips from the script's `sampling`."""
    args = run.args
    columns = {}  # title -> uint8 [B, clips side by side, frames, 3, S, S]
    if args.controls:
        columns["controls"] = batch["controls"][:, :, None]
    real = batch["target"]
    reconstructed = model.vae.decode(model.vae.encode(real))
    columns["real, reconstructed"] = torch.stack([real, reconstructed], 1)

    def add_column(title: str, prefix: Tensor, passes: int) -> None:
        repeated = prefix.repeat_interleave(args.n_per_sample, 0)
        clips = sampling.generate(model, repeated, args, seed=0, passes=passes)
        if not args.ar:
            title += f", {passes or args.mp_T} passes"
        columns[title] = clips.unflatten(0, (len(prefix), args.n_per_sample))

    for passes in [0] if args.ar else args.mask_predict_steps:
        add_column("generated", prefix, passes)
    text, controls = prefix.tensor_split([model.text_slots], 1)
    if args.controls:
        swapped = torch.cat([text, controls.roll(-1, 0)], 1)
        add_column("with the next clip's controls", swapped, args.mask_predict_steps1)
    if args.controls and not args.fullvc:
        add_column("without controls", text, args.mask_predict_steps1)

    if args.debug and not args.ar and args.mp_T > 1:
        history: list[Tensor] = []
        generator = torch.Generator(prefix.device)
        sampling.mask_predict(model, prefix, args.mp_T, args, generator, history)
        states = torch.stack(history, 2)  # [2, B, passes, T * n]
        states = states.unflatten(3, (args.num_targets, -1))  # [2, B, passes, T, n]
        tokens, masked = states.transpose(2, 3)  # each [B, T, passes, n]
        columns["each frame, pass by pass"] = tinted(model.vae.decode(tokens), masked)
    pictures = [
        Picture(animation(clips[number]), f"{caption}\n{title}; step {run.step + 1}")
        for number, caption in enumerate(batch["caption"])
        for title, clips in columns.items()
    ]
    run.show(page_title(run), pictures)


def tinted(frames: Tensor, cells: Tensor) -> Tensor:
    """uint8 [..., 3, S, S], turned red in the grid's cells [..., n] that are not 0."""
    grid = round(cells.shape[-1] ** 0.5)
    zoom = frames.shape[-1] // grid
    marked = cells.unflatten(-1, (1, grid, grid)) != 0
    marked = marked.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2)  # [..., 1, S, S]
    red, others = frames.tensor_split([1], -3)
    return torch.cat([torch.where(marked, red // 2 + 128, red), others], -3)
