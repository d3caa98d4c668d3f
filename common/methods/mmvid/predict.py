"""Making clips, in a program or with --mode predict, and --mode export."""

import copy
import functools
import math
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common import checkpoint, distributed, flags, log
from common.cli import Parser
from common.data import splits
from common.data.files import output_file
from common.data.fingerprints import digest, of_file, of_weights
from common.data.outputs import claim
from common.data.tables import write_csv
from common.errors import UserError, refuse_if
from common.job import Job
from common.loader import Batch, EvalLoader, as_batch
from common.methods.mmvid.caption_files import Prompt, prompts_in_memory
from common.methods.mmvid.checks import check_flags, note_idle_flags
from common.methods.mmvid.controls import visible_cells
from common.methods.mmvid.footage import write_clip
from common.methods.mmvid.frozen import FrozenModels, SavedModel, warn_of_long_captions
from common.methods.mmvid.sampling import announce_long_mode, check_long_flags
from common.methods.mmvid.text import PAD
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args

_TABLE = "generated.csv"
_COUNTS = ("batch_size", "top_k", "mp_T", "mp_B", "t_repeat", "t_overlap", "frame_step")
_OPTIONS: dict[str, Callable[[str], Any]] = {  # of `ClipMaker.predict`, with their flags' types
    **dict.fromkeys(_COUNTS, flags.positive_int),
    "seed": flags.non_negative_int,
    "temperature": flags.positive_float,
    "pnag_dynamic": flags.boolean,
    "guidance": flags.non_negative_float,
    "long_mode": str,
    "source_clip": flags.path,
}


def add_prediction_flags(parser: Parser) -> None:
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--control", [], "control images for every prompt", type=flags.path, nargs="+")
    add("--fps", 4.0, "frames a second in the GIF and MP4 files", type=flags.positive_float)


class ClipMaker(Predictor):
    """The model and both functions are the script's."""

    model: Any

    def __init__(
        self, model: Any, prefix_ids: Callable, generate: Callable, args: Namespace
    ) -> None:
        super().__init__(model, args)
        self.prefix_ids, self.generate = prefix_ids, generate

    def predict(
        self, prompts: Iterable[str], *, controls: Iterable[Any] | None = None, **options: Any
    ) -> list[np.ndarray]:
        """One clip for each prompt: uint8 [T, S, S, 3], or with more frames for `long_mode`.

        `controls` has an entry for each prompt: an image or its path, a list of them, or None.
        The `options`, such as `seed`, are the flags of those names, and by default the run's.
        """
        args = self._with({name: value for name, value in options.items() if value is not None})
        with self.running():
            batches = _Batches(self, prompts_in_memory(self.listed(prompts), controls, args), args)
            clips = (clip for index in range(len(batches)) for clip in batches.generate(index))
            return [clip.permute(0, 2, 3, 1).contiguous().cpu().numpy() for clip in clips]

    def _with(self, options: dict[str, Any]) -> Namespace:
        """A copy of the flags with these options, checked as on the command line."""
        args = copy.copy(self.args)
        args.n_per_sample = 1
        args._flags = replace(args._flags, chosen=set(options), notes=[])
        for name, value in options.items():
            refuse_if(name not in _OPTIONS, f"{name} is none of the options {', '.join(_OPTIONS)}")
            try:
                setattr(args, name, _OPTIONS[name](str(value)))
            except ArgumentTypeError as error:
                raise UserError(f"{name}: {error}") from error
        check_flags(args, self.model.terms)
        check_long_flags(args)
        note_idle_flags(args, self.model.terms)
        for note in args._flags.notes:
            log.warn(note)
        return args


class _Batches:
    """A data set whose items are whole batches of clips. A batch is sampled from one seed, so it
    must stay whole on any number of ranks, and in a job that continues."""

    def __init__(self, maker: ClipMaker, prompts: Sequence[Prompt], args: Namespace) -> None:
        self.maker, self.prompts, self.args = maker, prompts, args
        warn_of_long_captions([prompt.text for prompt in prompts], maker.model.text, args)
        if args.long_mode:
            announce_long_mode(args)
        self.total = len(prompts) * args.n_per_sample
        rng = np.random.default_rng(args.seed)  # one stream, drawn in the order of the prompts
        self.visible = [
            visible_cells(maker.model.grid, args, rng, training=False) if prompt.files else None
            for prompt in prompts
        ]

    def __len__(self) -> int:
        return math.ceil(self.total / self.args.batch_size)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        return {}  # the loader adds the index, which is all that a rank needs

    def clips(self, index: int) -> list[tuple[int, str]]:
        """For each clip of a batch, the number of its prompt and its name."""
        first = index * self.args.batch_size
        places = range(first, min(first + self.args.batch_size, self.total))
        pairs = [divmod(place, self.args.n_per_sample) for place in places]
        return [(number, f"{self.prompts[number].name}_{take}") for number, take in pairs]

    def prefix(self, number: int) -> Tensor:
        prompt, model = self.prompts[number], self.maker.model
        sample: Batch = {"caption": prompt.text}
        sample["text"] = np.array(model.text.row(prompt.text, self.args.text_seq_len))
        if images := prompt.read_images(self.args.image_size):
            sample["controls"] = torch.stack(images)  # uint8 [V, 3, S, S]
            sample["visible"] = self.visible[number]
        return self.maker.prefix_ids(as_batch([sample]), model)[0]

    def generate(self, index: int) -> Tensor:
        """A batch's clips: uint8 [B, T, 3, S, S]."""
        model, args = self.maker.model, self.args
        prefix_of = functools.cache(self.prefix)  # a prompt may have several clips
        rows = [prefix_of(number) for number, _ in self.clips(index)]
        prefix = pad_sequence(rows, batch_first=True, padding_value=PAD)
        with evaluating(model, args):
            return self.maker.generate(model, prefix, args, seed=index * args.batch_size)

    def files(self, index: int) -> list[Path]:
        stems = [Path(self.args.output, name) for _, name in self.clips(index)]
        return [stem.with_suffix(suffix) for stem in stems for suffix in (".gif", ".mp4")]

    def write(self, index: int, clips: np.ndarray) -> None:
        folder = Path(self.args.output)
        for old in [folder / _TABLE, *self.files(index)]:  # a kill must not leave old beside new
            old.unlink(missing_ok=True)
        for (_, name), clip in zip(self.clips(index), clips, strict=True):
            write_clip(folder / name, torch.from_numpy(clip), self.args.fps)
            print(f"{folder / name}.gif", flush=True)

    def fingerprint(self, index: int) -> str:
        """Of a batch's files, as they are now."""
        return digest(map(of_file, self.files(index)))


def _identity(model: Any, prompts: Sequence[Prompt], batch_size: int) -> Iterator[object]:
    """What the clips depend on, beside the flags and the code."""
    yield from (of_weights(model), model.text.fingerprint, batch_size)
    contents = functools.cache(of_file)  # --control gives all prompts the same files
    for prompt in prompts:
        yield prompt.name, prompt.text, [contents(file) for file in prompt.files]


def write_predictions(maker: ClipMaker, prompts: Sequence[Prompt], args: Namespace) -> None:
    """Write --n_per_sample clips for each prompt."""
    batches = _Batches(maker, prompts, args)
    table = Path(args.output, _TABLE)
    claim([table, *(file for index in range(len(batches)) for file in batches.files(index))])

    def compute(batch: Batch) -> list[dict[str, Any]]:
        return [{"clips": batches.generate(int(batch["index"])).cpu().numpy()}]

    in_process = copy.copy(args)
    in_process.workers = 0  # they would have nothing to load
    loader = EvalLoader(batches, in_process, batch_size=1)
    with Job(table, args, _identity(maker.model, prompts, args.batch_size)) as job:
        # Since an earlier start, a clip may have been deleted, or replaced by another job.
        kept = {row["index"]: row["files"] for row in job.rows()}
        lost = {index for index in kept if kept[index] != batches.fingerprint(index)}
        if lost := distributed.all_objects(lost)[0]:
            log.warn(f"{len(lost)} finished batches have lost a clip, and are sampled again")
            for (row,) in loader.map(compute, skip=set(range(len(batches))) - lost):
                if distributed.is_main():
                    batches.write(row["index"], row["clips"])

        for row in job.run(loader, compute):
            batches.write(row["index"], row.pop("clips"))
            row["files"] = batches.fingerprint(row["index"])
        if distributed.is_main():
            written = (clip for row in job.rows() for clip in batches.clips(row["index"]))
            lines = ((name, prompts[number].text) for number, name in written)
            write_csv(table, ["path", "caption"], lines)


def export_model(args: Namespace) -> None:
    """One safetensors file with the weights as they were saved, the flags, and the vocabulary or
    the language model."""
    path = output_file(args.output, "model.safetensors")
    saved = SavedModel(args.checkpoint)
    tensors = saved.weights
    about = saved.about
    if saved.has_transformer:
        frozen = FrozenModels(args, saved)
        tensors = tensors | frozen.packed_language_model()
        about = about | frozen.about
    seen = splits.seen_by(args.checkpoint)
    checkpoint.save_safetensors(path, tensors, args=stored_args(args), about=about, seen=seen)
    log.info(f"wrote {path}")
