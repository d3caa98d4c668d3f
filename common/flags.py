"""Types for flag values, and the flags that every script has."""

import argparse
import math
import os
from collections.abc import Callable
from typing import Any


def _number(kind: type, accept: Callable[[float], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and accept(value)):
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")
        return value

    return convert


positive_int = _number(int, lambda value: value > 0, "a whole number above 0")
non_negative_int = _number(int, lambda value: value >= 0, "a whole number, 0 or more")
positive_float = _number(float, lambda value: value > 0, "a number above 0")
non_negative_float = _number(float, lambda value: value >= 0, "a number, 0 or more")
share = _number(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")


def boolean(text: str) -> bool:
    """As a flag's type, this makes a switch that also takes a value: `--x`, `--x false`."""
    if text.lower() in ("true", "t", "yes", "y", "on", "1"):
        return True
    if text.lower() in ("false", "f", "no", "n", "off", "0"):
        return False
    raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")


def path(text: str) -> str:
    """An absolute path, so that a run can be resumed from any folder."""
    if not text:
        raise argparse.ArgumentTypeError("expected a path, not an empty string")
    return os.path.abspath(os.path.expanduser(text))


def add_shared(parser: Any, length: str) -> None:
    """`cli.Parser` calls this on itself."""
    training = parser.train_modes
    others = [mode for mode in parser.modes if mode not in training]

    add = parser.group("what to do", kind="action")
    add("--mode", "train", "what to do", choices=parser.modes)
    add("--config", None, "a YAML file of flags; the command line overrides it", type=path)
    add = parser.group("what to do", kind="fixed")
    add("--preset", None, "the recipe; by default, as suits the data", choices=parser.presets)
    add = parser.group("what to do", kind="action", modes=training)
    add("--out_dir", None, "the run folder; repeat a command to continue its run", type=path)
    add("--resume", None, "continue this run or checkpoint with its settings", nargs="?", const="1")
    add("--stop_after", None, "save and exit once this step is done", type=positive_int)
    add = parser.group("what to do", kind="action", modes=others)
    add("--checkpoint", None, "the model: a run folder, a checkpoint or an export", type=path)
    add("--output", None, "a folder for the results, or their one file", type=path)
    add = parser.group("what to do", kind="action", modes=["predict", "search"])
    add("--input", None, "what to predict on: a file, a folder or, in MMVID, a prompt")

    add = parser.group("training", kind="fixed", modes=training)
    add(f"--{length}", 10, "length of the run; it may grow on resume", type=positive_int)
    add("--gradient_accumulation_steps", 1, "forward passes for each update", type=positive_int)
    add = parser.group("training", kind="fixed")
    scope = "in each process" if parser.batch_per_process else "over all processes"
    add("--batch_size", 32, f"samples in a forward pass, {scope}", type=positive_int)
    add("--seed", 0, "fixes weights, order and augmentation", type=non_negative_int)

    add = parser.group("machine", kind="machine", modes=parser.parallel_modes)
    add("--nproc", None, "processes on this node; by default one per GPU", type=positive_int)
    add = parser.group("machine", kind="machine")
    add("--device", "auto", "auto takes GPUs if there are any", choices=["auto", "cpu", "cuda"])
    workers = "loader processes a rank, by default as cores and memory allow; 0 loads in the rank"
    add("--workers", None, workers, type=non_negative_int)
    precisions = ["auto", "fp32", "bf16", "fp16"]
    auto = "auto is bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU"
    add("--precision", "auto", f"{auto}. Tiny models stay in fp32 on a CPU", choices=precisions)
    add = parser.group("machine", kind="machine", modes=training)
    add("--compile", False, "torch.compile: a slow start, then faster steps", type=boolean)
    add("--shard_optimizer", False, "split optimiser state over the ranks (ZeRO)", type=boolean)
    add = parser.group("machine", kind="action", modes=training)
    add("--profile", None, "write a profiler trace of this many steps", type=positive_int)

    add = parser.group("logging and saving", kind="free", modes=training)
    add("--log_every", 20, "steps between log rows", type=positive_int)
    unit = "epochs" if length == "epochs" else "steps"
    add("--eval_every", 1, f"{unit} between evaluations, and one at the end", type=positive_int)
    add("--save_every", 2000, "steps between checkpoints; 0 is hourly only", type=non_negative_int)
    add("--keep", 3, "checkpoints to keep, beside best.pt; 0 keeps all", type=non_negative_int)
    add("--wandb", None, "mirror the logs to this Weights & Biases project", metavar="PROJECT")
    add = parser.group("logging and saving", kind="free", modes=[*training, "eval"])
    add("--max_bad_share", 0.1, "stop if a larger share of the files is unusable", type=share)


def add_grad_checkpointing(parser: Any) -> None:
    """For a script that trains its backbone."""
    add = parser.group("machine", kind="machine", modes=parser.train_modes)
    add("--grad_checkpointing", False, "recompute activations to save memory", type=boolean)


def add_white(parser: Any) -> None:
    """For a script that reads images. See `images.find_white`."""
    about = "white, or black and white, in images of over 8 bits; by default, found for the set"
    parser.group("images")("--white", None, about, type=float, nargs="+")
