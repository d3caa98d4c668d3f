"""--mode predict and --mode export."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common import checkpoint, flags, log
from common.cli import Parser
from common.data.files import output_file
from common.data.tables import write_csv
from common.loader import Batch, as_batch
from common.methods.mmvid.caption_files import Prompt
from common.methods.mmvid.controls import visible_cells
from common.methods.mmvid.footage import write_clip
from common.methods.mmvid.frozen import FrozenModels, SavedModel
from common.methods.mmvid.text import PAD
from common.precision import evaluating
from common.resume import stored_args


def add_prediction_flags(parser: Parser) -> None:
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--control", [], "control images for every prompt", type=flags.path, nargs="+")
    add("--fps", 4.0, "frames a second in the GIF and MP4 files", type=flags.positive_float)


def write_predictions(
    model: Any,
    prefix_ids: Callable[[Batch, Any], Tensor],
    generate: Callable[..., Tensor],
    prompts: Sequence[Prompt],
    args: Namespace,
) -> None:
    """Write --n_per_sample clips for each prompt. The model and both functions are the script's."""
    rng = np.random.default_rng(args.seed)
    prefixes, rows = [], []
    for prompt in prompts:
        sample: Batch = {"caption": prompt.text}
        sample["text"] = np.array(model.text.row(prompt.text, args.text_seq_len))
        if prompt.images:
            sample["controls"] = torch.stack(prompt.images)  # uint8 [V, 3, S, S]
            sample["visible"] = visible_cells(model.grid, args, rng, training=False)
        prefixes += [prefix_ids(as_batch([sample]), model)[0]] * args.n_per_sample
        rows += [(f"{prompt.name}_{number}", prompt.text) for number in range(args.n_per_sample)]

    with evaluating(model, args):
        for first in range(0, len(rows), args.batch_size):
            batch = slice(first, first + args.batch_size)
            prefix = pad_sequence(prefixes[batch], batch_first=True, padding_value=PAD)
            clips = generate(model, prefix, args, seed=first)  # uint8 [B, T, 3, S, S]
            for (name, _), clip in zip(rows[batch], clips, strict=True):
                stem = Path(args.output, name)
                write_clip(stem, clip, args.fps)
                print(f"{stem}.gif")
    write_csv(Path(args.output, "generated.csv"), ["path", "caption"], rows)


def export_model(args: Namespace) -> None:
    """One safetensors file with the weights as they were saved, the flags and the vocabulary."""
    path = output_file(args.output, "model.safetensors")
    saved = SavedModel(args.checkpoint)
    about = {"merges": FrozenModels(args, saved).merges if saved.has_transformer else None}
    checkpoint.save_safetensors(path, saved.weights, args=stored_args(args), about=about)
    log.info(f"wrote {path}")
