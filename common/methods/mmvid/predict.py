"""Making clips, in a program or with --mode predict, and --mode export."""

import copy
import functools
import math
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from common.data.tables import write_csv
from common.errors import UserError
from common.job import Job
from common.loader import Batch, EvalLoader, as_batch
from common.methods.mmvid.caption_files import Prompt, prompts_in_memory
from common.methods.mmvid.checks import check_flags
from common.methods.mmvid.clip_files import TABLE, files_of
from common.methods.mmvid.controls import visible_cells
from common.methods.mmvid.footage import write_clip
from common.methods.mmvid.frozen import FrozenModels, SavedModel, warn_of_long_captions
from common.methods.mmvid.long_videos import announce_long_mode, check_long_flags
from common.methods.mmvid.text import PAD
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args


def add_prediction_flags(parser: Parser) -> None:
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--control", [], "control images for every prompt", type=flags.path, nargs="+")
    add("--fps", 4.0, "frames a second in the GIF and MP4 files", type=flags.positive_float)


class _Batches:
    """A data set whose items are whole batches of clips. A batch is sampled from one seed, so it
    must stay whole on any number of ranks, and in a job that continues."""

    def __init__(self, prompts: Sequence[Prompt], grid: int, args: Namespace) -> None:
        self.prompts = prompts
        self.args = args
        if args.long_mode:
            announce_long_mode(args)
        self.total = len(prompts) * args.n_per_sample
        rng = np.random.default_rng(args.seed)  # one stream, drawn in the order of the prompts
        self.visible = torch.zeros(len(prompts), len(args.controls) * grid**2, dtype=torch.bool)
        for number, prompt in enumerate(prompts):
            if prompt.files:
                self.visible[number] = visible_cells(grid, args, rng, training=False)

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

    def sample(self, number: int, text_model: Any) -> Batch:
        prompt = self.prompts[number]
        sample: Batch = {"caption": prompt.text}
        sample["text"] = np.array(text_model.row(prompt.text, self.args.text_seq_len))
        if images := prompt.read_images(self.args.image_size):
            sample["controls"] = torch.stack(images)  # uint8 [V, 3, S, S]
            sample["visible"] = self.visible[number]
        return sample

    def generate(self, index: int, model: Any, prefix_ids: Callable, generate: Callable) -> Tensor:
        """A batch's clips: uint8 [B, T, 3, S, S]."""
        numbers = [number for number, _ in self.clips(index)]
        prefixes = {}
        for number in dict.fromkeys(numbers):
            sample = self.sample(number, model.text)
            prefixes[number] = prefix_ids(as_batch([sample]), model)[0]
        rows = [prefixes[number] for number in numbers]
        prefix = pad_sequence(rows, batch_first=True, padding_value=PAD)
        with evaluating(model, self.args):
            return generate(model, prefix, self.args, seed=index * self.args.batch_size)

    def write(self, index: int, clips: np.ndarray) -> None:
        folder = Path(self.args.output)
        (folder / TABLE).unlink(missing_ok=True)  # it describes the clips of an earlier job
        for (_, name), clip in zip(self.clips(index), clips, strict=True):
            for old in files_of(folder, [name]):  # a kill must not leave half an old pair
                old.unlink(missing_ok=True)
            write_clip(folder / name, torch.from_numpy(clip), self.args.fps)
            print(f"{folder / name}.gif", flush=True)

    def fingerprint(self, index: int) -> str:
        """Of a batch's files, as they are now."""
        names = [name for _, name in self.clips(index)]
        return digest(map(of_file, files_of(Path(self.args.output), names)))


class ClipMaker(Predictor):
    """The model and both functions are the script's."""

    model: Any

    def __init__(
        self, model: Any, prefix_ids: Callable, generate: Callable, args: Namespace
    ) -> None:
        super().__init__(model, args)
        self._prefix_ids = prefix_ids
        self._generate = generate

    def predict(
        self,
        prompts: Iterable[str],
        *,
        controls: Iterable[Any] | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        mp_T: int | None = None,
        mp_B: int | None = None,
        pnag_dynamic: bool | None = None,
        guidance: float | None = None,
        long_mode: str | None = None,
        t_repeat: int | None = None,
        t_overlap: int | None = None,
        source_clip: str | Path | None = None,
        frame_step: int | None = None,
    ) -> list[np.ndarray]:
        """One clip for each prompt: uint8 [T, S, S, 3], or with more frames for `long_mode`.

        `controls` has an entry for each prompt: an image or its path, a list of them, or None.
        The other options are the flags of those names, and by default the run's.
        """
        args = copy.copy(self.args)
        args.n_per_sample = 1
        _set_option(args, "seed", seed, flags.non_negative_int)
        _set_option(args, "batch_size", batch_size, flags.positive_int)
        _set_option(args, "temperature", temperature, flags.positive_float)
        _set_option(args, "top_k", top_k, flags.positive_int)
        _set_option(args, "mp_T", mp_T, flags.positive_int)
        _set_option(args, "mp_B", mp_B, flags.positive_int)
        _set_option(args, "pnag_dynamic", pnag_dynamic, flags.boolean)
        _set_option(args, "guidance", guidance, flags.non_negative_float)
        _set_option(args, "long_mode", long_mode, str)
        _set_option(args, "t_repeat", t_repeat, flags.positive_int)
        _set_option(args, "t_overlap", t_overlap, flags.positive_int)
        _set_option(args, "source_clip", source_clip, flags.path)
        _set_option(args, "frame_step", frame_step, flags.positive_int)
        check_flags(args, self.model.terms)
        check_long_flags(args)
        if t_repeat and not long_mode:
            log.warn("t_repeat has no effect without long_mode")
        if t_overlap and long_mode != "long":
            log.warn("t_overlap has no effect unless long_mode is 'long'")
        if frame_step and not source_clip:
            log.warn("frame_step has no effect without source_clip")
        if args.ar and mp_T is not None:
            log.warn("mp_T has no effect: the model is autoregressive")

        texts = self.listed(prompts)
        clips: list[np.ndarray] = []
        with self.running():
            asked = prompts_in_memory(texts, controls, args)
            warn_of_long_captions([prompt.text for prompt in asked], self.model.text, args)
            batches = _Batches(asked, self.model.grid, args)
            for index in range(len(batches)):
                frames = batches.generate(index, self.model, self._prefix_ids, self._generate)
                frames = frames.permute(0, 1, 3, 4, 2).contiguous()  # [B, T, S, S, 3]
                clips.extend(frames.cpu().numpy())
        return clips


def _set_option(args: Namespace, name: str, value: object, flag_type: Callable) -> None:
    """Check a value as the command line would. None keeps the run's."""
    if value is not None:
        try:
            setattr(args, name, flag_type(str(value)))
        except ArgumentTypeError as error:
            raise UserError(f"{name}: {error}") from error


def _identity(model: Any, prompts: Sequence[Prompt], batch_size: int) -> Iterator[object]:
    """What the clips depend on, beside the flags and the code."""
    yield from (of_weights(model), model.text.fingerprint, batch_size)
    contents = functools.cache(of_file)  # --control gives all prompts the same files
    for prompt in prompts:
        yield prompt.name, prompt.text, [contents(file) for file in prompt.files]


def write_predictions(
    model: Any,
    prefix_ids: Callable[[Batch, Any], Tensor],
    generate: Callable[..., Tensor],
    prompts: Sequence[Prompt],
    args: Namespace,
) -> None:
    """Write --n_per_sample clips for each prompt. The model and both functions are the script's."""
    batches = _Batches(prompts, model.grid, args)

    def compute(batch: Batch) -> list[dict[str, Any]]:
        clips = batches.generate(int(batch["index"]), model, prefix_ids, generate)
        return [{"clips": clips.cpu().numpy()}]

    in_process = copy.copy(args)
    in_process.workers = 0  # they would have nothing to load
    loader = EvalLoader(batches, in_process, batch_size=1)
    table = Path(args.output, TABLE)
    with Job(table, args, _identity(model, prompts, args.batch_size)) as job:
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
