"""`Run` keeps a training loop resumable, stoppable and recorded. The loop stays in the script:

with Run(args, model=model, optimizer=optimizer) as run:
    for batch in run.batches(loader):
        with run.forward(net):
            loss = ...
        if run.backward(loss):
            set_lr(optimizer, schedule(run.step))
            optimizer.step()
        run.log(loss=loss)
        if run.eval_due:
            run.log_eval(evaluate(model))
"""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common import checkpoint, distributed, log, precision, report, resume
from common.errors import RunError, Stopped
from common.launch import command_line
from common.loader import Batch, TrainLoader
from common.meters import Meters
from common.records import Pace, Progress, Records, as_json, as_text
from common.sampler import BATCH, DROPOUT, Shard, generator, seed_everything
from common.signals import on_stop

_SAVE_INTERVAL = 3600  # seconds
# Save before an evaluation if this many seconds are unsaved, since it may fail or be killed.
_SAVE_BEFORE_EVALUATION = 300


def print_metrics(metrics: Mapping[str, float]) -> None:
    """The last line of `--mode eval`: the values as one JSON object, named as in training."""
    log.info(as_text(_with_prefix(metrics)))
    if distributed.is_main():
        print(as_json(_with_prefix(metrics)), flush=True)


def _with_prefix(metrics: Mapping[str, float], side: str = "val") -> dict[str, float]:
    return {f"{side}/{name}": v if isinstance(v, int) else float(v) for name, v in metrics.items()}


class Run:
    """Saves `state` in every checkpoint, and restores it on entry if the run has one.

    A value in `state` is a module, an optimiser, anything else with a `state_dict`, or a dict of
    tensors and plain values. Any other module that the loop's function holds by name is saved too,
    unless its `is_rebuilt` is true. `data` describes the data, as in {"training images": 500}: a
    run whose description has changed does not resume.
    """

    def __init__(
        self, args: Namespace, data: Mapping[str, Any] | None = None, **state: Any
    ) -> None:
        self.args = args
        self.folder = Path(args.out_dir)
        self.step = 0  # updates done; inside the loop, the index of the update being made
        self.epoch = 0  # counted from 0
        self.epoch_ended = False  # this batch is its epoch's last
        self.eval_due = False  # --eval_every has come round, or this batch is the run's last
        self.test_due = False  # this batch is the run's last
        self.rng = generator(args.seed, BATCH)  # for a whole batch; alike on all ranks
        self.grad_norm = torch.zeros(())  # set when `backward` returns true
        self.loss = torch.zeros(())  # likewise: this rank's mean over the update's passes

        self._data = dict(data or {})
        self._meters = Meters()
        modules = nn.ModuleList(value for value in state.values() if isinstance(value, nn.Module))
        self._precision = precision.chosen_for(modules, args)
        self._backward = precision.Backward(args, modules, fp16=self._precision == "fp16")
        norms = [each for each in modules.modules() if hasattr(each, "running_mean")]
        args._flags.mixes_samples |= any(norm.training for norm in norms)
        self._optimizers = [value for value in state.values() if isinstance(value, Optimizer)]
        self._progress: dict[str, Any] = {"best": None, "skipped_in_a_row": 0, "scheduled": {}}
        self._progress["alerts"] = {}  # from `compare`, by the score's name
        self._progress["baselines"] = {}  # from `draw_baseline`, by the curve's name
        scaler = self._backward.scaler
        own = {"meters": self._meters, "scaler": scaler, "progress": self._progress}
        self._state = checkpoint.with_stored_names(state) | own
        self._summary = report.Summary(self._progress["baselines"])
        self._records: Records | None = None
        self._pace = Pace(args, "eval_every")  # of the scores in the log
        self._total_steps = 0  # until a loop begins
        self._shard: Shard | None = None  # the forward pass under way
        self._evaluations: list[tuple[dict[str, float], float | None]] = []
        self._skipped = False  # a gradient of this step was not finite
        self._is_cut_short = False  # by --stop_after
        self._signals: list[int] = []  # the stop signals that have reached this rank
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._cleanup = ExitStack()

    def __enter__(self) -> "Run":
        if self.args.resume_from:
            self._restore(Path(self.args.resume_from))
        elif distributed.is_main():
            self._progress["starting_files"] = resume.starting_files(self.args)
        if distributed.is_main():
            self._records = Records(self.args, self.step)
            self._cleanup.callback(self._records.close)
        distributed.barrier()
        self._cleanup.enter_context(on_stop(self._signals.append))
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._cleanup:
            if kind is None:
                self._save()
                alerts = [] if self._is_cut_short else list(self._progress["alerts"].values())
                if self._records:
                    for line in self._records.report.write(self._summary, alerts):
                        log.info(line)
                log.info(f"report: {self.folder / 'report.html'}")
                for alert in alerts:
                    log.warn(alert)
                if self._is_cut_short:
                    log.info(f"to train on: {command_line('--resume', self.folder)}")
                if distributed.all_sum(torch.tensor(len(self._signals))):
                    self._stop()  # the script may have a further stage

    @property
    def best_score(self) -> float:
        """The highest `score` that `log_eval` got before this step."""
        return -math.inf if self._progress["best"] is None else self._progress["best"]

    @property
    def has_learned(self) -> bool:
        """After the loop: it ran to its end, and no `compare` found it at its baseline."""
        return not (self._is_cut_short or self._progress["alerts"])

    def batches(self, loader: TrainLoader) -> Iterator[Batch]:
        """The remaining batches, on the device. Between updates it logs, saves and stops."""
        self._adopt_modules(sys._getframe(1).f_locals)
        return self._batches(loader)

    def _batches(self, loader: TrainLoader) -> Iterator[Batch]:
        self._total_steps = total = loader.total_steps
        last = min(total, self.args.stop_after or total)
        self._is_cut_short = last < total and self.step < total
        self._announce(loader)
        passes = 0  # forward passes made for the current update
        with closing(Progress(self.args, self.step, total)) as progress:
            asked = time.perf_counter()
            for batch, shard in loader.between(self.step, last):
                progress.waited += time.perf_counter() - asked
                progress.samples += len(shard.indices) * distributed.world_size()
                if passes == 0:
                    self._backward.open_update(self._optimizers)
                self._seed(passes)
                done = self.step + 1
                self._shard = shard
                self.epoch = shard.epoch
                self.epoch_ended = shard.closes_update and done % loader.steps_per_epoch == 0
                self.eval_due = shard.closes_update and self._evaluates(done, loader)
                self.test_due = shard.closes_update and done == total
                yield batch
                self._shard = None
                passes = 0 if shard.closes_update else passes + 1
                if shard.closes_update:
                    self._finish_step(loader, progress)
                asked = time.perf_counter()

    @contextmanager
    def forward(self, *nets: nn.Module) -> Iterator[None]:
        """Autocast. Gradients of `nets` are synchronised only in an update's last pass."""
        assert self._shard, "call this inside `for batch in run.batches(loader)`"
        with precision.autocast(self._precision), ExitStack() as stack:
            for net in nets:
                if isinstance(net, DistributedDataParallel) and not self._shard.closes_update:
                    stack.enter_context(net.no_sync())
            yield

    def backward(self, loss: Tensor, optimizer: Optimizer | None = None) -> bool:
        """Take this rank's mean loss. True once the gradients are complete, unscaled and finite.

        With several losses in a step, name the `optimizer` that each is for.
        """
        assert self._shard, "call this inside `for batch in run.batches(loader)`"
        self._backward.add(loss * self._shard.weight)
        if not self._shard.closes_update:
            return False
        optimizers = [optimizer] if optimizer else self._optimizers
        self.loss, self.grad_norm, finite = self._backward.close_update(optimizers)
        self._skipped |= not finite
        if self.eval_due:
            self._backward.share_buffers()
        return finite

    def describe(self, model: str, data: str, scores: Mapping[str, str]) -> None:
        """What the report opens with. `scores` says in words what the two or three main scores
        are, the headline first. The log shows only these, and ends with them."""
        self._summary.facts = {"Model": model, "Data": data}
        self._summary.scores = dict(scores)

    def log(self, **values: Tensor | float) -> None:
        """A row holds each tensor's mean over ranks and steps, and each number's latest value."""
        assert self._shard, "call this inside `for batch in run.batches(loader)`"
        for name, value in values.items():
            if isinstance(value, Tensor):
                self._meters.add(self.step, name, self._shard.weight, value)
            else:
                self._progress["scheduled"][name] = float(value)

    def log_eval(self, metrics: Mapping[str, float], score: float | None = None) -> None:
        """Record `val/NAME` values. The highest `score`, alike on all ranks, is kept as best.pt."""
        self._evaluations.append((_with_prefix(metrics), score))
        if self._shard is None:
            self._write_evaluations()

    def log_test(self, metrics: Mapping[str, float]) -> None:
        """Record `test/NAME` values. Call it once, when `test_due`."""
        self._evaluations.append((_with_prefix(metrics, "test"), None))
        if self._shard is None:
            self._write_evaluations()

    def compare(
        self, name: str, value: float, baseline: float, source: str, lower_is_better: bool = False
    ) -> None:
        """Set a score beside its baseline, whose `source` is, say, "the untrained model". If the
        last one of that `name` is no better, the run ends with a warning, in its report too."""
        self.draw_baseline(name, baseline, source)
        self._progress["alerts"].pop(name, None)
        if not (value < baseline if lower_is_better else value > baseline):
            end = f"val/{name} ended at {value:.3g}, no better than the {baseline:.3g} of {source}"
            suspects = "the learning rate, the length and the data"
            suspects = suspects if self._optimizers else "that inputs and targets belong together"
            self._progress["alerts"][name] = f"this run learned nothing: {end}. Check {suspects}."

    def draw_baseline(self, name: str, baseline: float, source: str) -> None:
        """Draw a line on the curve of val/NAME, as `compare` does, but never warn."""
        self._progress["baselines"][f"val/{name}"] = (float(baseline), source)

    def show(self, title: str, pictures: Sequence[report.Picture], folded: bool = False) -> None:
        """Put rank 0's pictures in the report, in place of any earlier ones of that title."""
        self._keep(title, report.section(title, pictures, folded))

    def show_table(self, title: str, rows: Sequence[report.Row]) -> None:
        """Likewise a table, such as one with a row for each class."""
        self._keep(title, report.table(title, rows))

    def _keep(self, title: str, part: str) -> None:
        if self._records:
            step = self.step + 1 if self._shard else self.step  # with the update under way
            self._records.report.keep(step, title, part)

    def _adopt_modules(self, variables: Mapping[str, Any]) -> None:
        """Without this, a teacher that `Run` was not given would start anew on every resume."""
        left_out = checkpoint.modules_left_out(variables, self._state.values())
        if left_out and self.args.resume_from:
            path = Path(self.args.resume_from)
            checkpoint.restore(left_out, checkpoint.load(path, verify=False), path)
        for name in left_out:
            log.info(f"checkpoints also hold the module '{name.removeprefix('script_')}'")
        self._state |= left_out

    def _evaluates(self, step: int, loader: TrainLoader) -> bool:
        every = self.args.eval_every * (1 if "iters" in self.args else loader.steps_per_epoch)
        return step % every == 0 or step == loader.total_steps

    def _seed(self, passes: int) -> None:
        """Every pass gets its own seeds, so a checkpoint needs no random state."""
        key = (self.step, passes)
        self.rng = generator(self.args.seed, BATCH, *key)
        dropout = generator(self.args.seed, DROPOUT, *key, distributed.rank())
        seed_everything(int(dropout.integers(2**63)))

    def _announce(self, loader: TrainLoader) -> None:
        args, ranks, device = self.args, distributed.world_size(), distributed.device().type
        batch = f"{loader.batch_size} ({loader.batch_size / ranks:g} x {ranks} {device} processes)"
        passes = f"accumulation {args.gradient_accumulation_steps}, {self._precision}"
        steps = f"{loader.steps_per_epoch} steps an epoch, {loader.total_steps} in all"
        log.info(f"global batch {batch}, {passes}, {steps}")
        sharded = any(hasattr(each, "consolidate_state_dict") for each in self._optimizers)
        if args.shard_optimizer and not sharded:
            log.warn("--shard_optimizer has no effect: it needs several ranks, and `optim.shard`")
        if self.step >= loader.total_steps:
            log.info("this run is already complete")

    def _finish_step(self, loader: TrainLoader, progress: Progress) -> None:
        self._backward.adjust_scale()
        self._count_skipped()
        self.step += 1
        progress.step()
        self._write_training_row(loader, progress)
        self._write_evaluations()
        self._save_or_stop(loader)

    def _write_training_row(self, loader: TrainLoader, progress: Progress) -> None:
        row_due = self.step % self.args.log_every == 0 or self.step == loader.total_steps
        if row_due or self.epoch_ended:
            loader.count_unreadable("replaced")
        if row_due:
            self._meters.collect()
            row = {"step": self.step, "epoch": self.epoch + 1, "loss": math.nan}
            row |= self._meters.take()
            row |= {"lr": self._optimizers[0].param_groups[0]["lr"], **self._progress["scheduled"]}
            if self._records:
                self._records.write(row, progress.line(row))

    def _save_or_stop(self, loader: TrainLoader) -> None:
        """Ranks see signals and clocks at different moments, so they agree before they act."""
        evaluates_next = self._evaluates(self.step + 1, loader)
        limit = _SAVE_BEFORE_EVALUATION if evaluates_next else _SAVE_INTERVAL
        overdue = time.monotonic() - self._saved_at > limit
        votes = torch.tensor([len(self._signals), int(overdue)])
        stop, overdue = distributed.all_sum(votes).tolist()
        scheduled = self.args.save_every and self.step % self.args.save_every == 0
        if stop or overdue or scheduled:
            self._save()
        if stop:
            self._stop()

    def _stop(self) -> None:
        log.info(f"stopped by a signal after saving step {self.step}")
        if self._records:
            self._records.report.write(self._summary)
        self._cleanup.close()
        distributed.barrier()  # a scheduler may kill the other ranks as soon as one has exited
        raise Stopped(f"to continue, run the same command with --out_dir {self.folder}")

    def _count_skipped(self) -> None:
        in_a_row = self._progress["skipped_in_a_row"] + 1 if self._skipped else 0
        self._progress["skipped_in_a_row"] = in_a_row
        if self._skipped:
            self._skipped = False
            self._meters.discard(self.step)
            log.warn(f"step {self.step + 1}: no update, since the loss or a gradient is not finite")
        if in_a_row >= (30 if self._precision == "fp16" else 10):  # fp16 must first find its scale
            problem = f"the loss or its gradient has not been finite for {in_a_row} steps"
            advice = "Lower the learning rate, or try --precision bf16 or fp32."
            raise RunError(f"step {self.step + 1}: {problem}. {advice}")

    def _write_evaluations(self) -> None:
        improved = False
        for metrics, score in self._evaluations:
            if not metrics:  # there was nothing to score
                continue
            if self._pace.is_due(self.step, self._total_steps):
                log.info(f"step {self.step}  {as_text(metrics, self._summary.scores)}")
            if self._records:
                self._records.write({"step": self.step, **metrics})
            if score is not None and math.isfinite(score) and score > self.best_score:
                self._progress["best"] = float(score)
                improved = True
        if self._records:
            self._records.report.refresh(self._summary, bool(self._evaluations))
        self._evaluations = []
        if improved:
            self._write_checkpoint(self.folder / "best.pt")

    def _save(self) -> None:
        if self._saved_step != self.step:
            self._write_checkpoint(checkpoint.step_path(self.folder, self.step))
            if distributed.is_main():
                checkpoint.prune(self.folder, self.step, self.args.keep)
                if self.args.keep == 1:
                    checkpoint.share_with_best(self.folder, self.step)
            self._saved_step = self.step
            self._saved_at = time.monotonic()

    def _write_checkpoint(self, path: Path) -> None:
        self._meters.collect()
        for optimizer in self._optimizers:
            if hasattr(optimizer, "consolidate_state_dict"):
                optimizer.consolidate_state_dict(to=0)
        if self._records:
            self._records.sync()
            head = {"format": checkpoint.FORMAT, "step": self.step, "data": self._data}
            head["args"] = resume.stored_args(self.args)
            checkpoint.save(path, head | checkpoint.saved_form(self._state))
        distributed.barrier()

    def _restore(self, path: Path) -> None:
        saved = checkpoint.load(path)
        resume.check_same_data(saved["data"], self._data, path)
        checkpoint.restore(self._state, saved, path)
        self.step = saved["step"]
        if path == checkpoint.step_path(self.folder, self.step):
            self._saved_step = self.step
        log.info(f"resuming from {path}, after step {self.step}")
