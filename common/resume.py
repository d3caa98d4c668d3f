"""Deciding, before any data is read, where a run lives and whether it continues."""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from common import checkpoint, distributed, flags, log, upgrade
from common._run.folder import check_branched, has_moved, refuse_other_files
from common._run.lock import lock
from common.errors import UserError

_OFF = ("", "0", "false")  # as a value of --resume


def prepare_run(args: Namespace) -> None:
    """Set `args.out_dir`, `args.global_batch` and `args.resume_from` (a checkpoint, or None).

    `launch` calls this. Call it yourself for a further stage that has a run folder of its own.
    """
    found = _locate(args) if distributed.is_main() else (None, None)
    args.out_dir, args.resume_from = distributed.all_objects(found)[0]
    ranks = distributed.world_size()
    args.global_batch = args.batch_size * (ranks if args._flags.batch_per_process else 1)
    if args.resume_from:
        saved = checkpoint.load(args.resume_from, verify=False)
        if "step" not in saved or "format" not in saved:
            flag = "--resume" if args.resume else "--out_dir"
            raise UserError(f"{flag}: {args.resume_from} holds weights only, not a training run")
        vars(args).update(upgrade.implied_flags(saved, args))
        _check_unchanged(args, saved["args"], saved["progress"].get("starting_files", {}))
    if args.global_batch % ranks:
        raise UserError(
            f"a global batch of {args.global_batch} (--batch_size) cannot be split over {ranks} "
            "processes (--nproc). Choose numbers that divide."
        )


def stored_args(args: Namespace) -> dict[str, Any]:
    """What a checkpoint or an export holds as "args", so that it alone can rebuild the model."""
    batch = {"global_batch": args.global_batch} if "global_batch" in args else {}
    return {**_settings(args), "method": args.method, **batch}


def _settings(args: Namespace) -> dict[str, Any]:
    """The flags that a run stores."""
    values = {name: getattr(args, name) for name in args._flags.kinds}
    return {name: str(x) if isinstance(x, Path) else x for name, x in values.items()}


def _source(resume: str | None, out_dir: str | None) -> Path | None:
    """The path that `--resume` names. As published, 0 is off and 1 is this run's folder."""
    if resume is None or resume.lower() in _OFF:
        return None
    if resume.lower() not in ("1", "true"):
        return Path(flags.path(resume))
    if not out_dir and "SLURM_JOB_ID" not in os.environ:
        raise UserError("--resume 1 means this run's folder: give --out_dir, or --resume PATH")
    return Path(out_dir) if out_dir else _default_folder()


def _default_folder() -> Path:
    parent = Path("runs", Path(sys.argv[0]).stem).absolute()
    if job := os.environ.get("SLURM_JOB_ID"):
        return parent / job  # a requeued job keeps its id
    return parent / time.strftime("%Y-%m-%d_%H-%M-%S")


def _new_folder() -> Path:
    base = _default_folder()
    if "SLURM_JOB_ID" in os.environ:
        return base
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise UserError("--max-restarts needs --out_dir, or each restart would begin a new run")
    folder, attempt = base, 1
    while True:  # two jobs may start in the same second
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            attempt += 1
            folder = base.with_name(f"{base.name}_{attempt}")
        except OSError as error:
            raise UserError(f"cannot create {folder}: {error.strerror}. Set --out_dir.") from error


def _locate(args: Namespace) -> tuple[str, str | None]:
    """Choose and lock the run folder. Return it, and the checkpoint to continue from."""
    source = _source(args.resume, args.out_dir)
    folder = Path(args.out_dir) if args.out_dir else None
    if source and (source / "config.yaml").exists() and folder in (None, source):
        folder = source
        source = None  # its newest checkpoint is chosen below, under the lock
    start = checkpoint.find(source) if source else None
    if folder is None and start:
        # Going back to an older checkpoint must not overwrite what came after it.
        home = checkpoint.run_folder(start)
        if (home / "config.yaml").exists() and checkpoint.newest(home) == start:
            folder = home
    is_new = folder is None or not folder.exists()
    folder = folder or _new_folder()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out_dir: {folder} is a file, not a folder")
    lock(folder, is_new)  # first, or another job could save after we have chosen a checkpoint
    newest = checkpoint.newest(folder)
    if not newest:
        refuse_other_files(folder, args._flags.run_files)
    elif source and start and not start.samefile(newest):
        if not folder.samefile(checkpoint.run_folder(start)):
            check_branched(folder, source, start)
        else:
            raise UserError(
                f"--resume {start} would overwrite the later checkpoints in {folder}. "
                "Give another --out_dir to branch off, or resume the folder."
            )
    start = newest or start
    return str(folder), str(start) if start else None


def _check_unchanged(args: Namespace, stored: dict[str, Any], files: dict[str, Any]) -> None:
    where = Path(args.resume_from)
    if stored["method"] != args.method:
        raise UserError(f"{where} belongs to a {stored['method']} run. Choose another --out_dir.")
    if args.global_batch == stored["global_batch"]:  # the same batch, split another way
        args.batch_size = stored["batch_size"]
    args.global_batch = stored["global_batch"]
    changes = []
    for name, value in _settings(args).items():
        old = stored.get(name, value)
        if name not in stored and name in args._flags.chosen:
            log.warn(f"--{name} is newer than {where}, and applies from here on")
        if args._flags.kinds[name] != "fixed" or _plain(value) == _plain(old):
            continue
        if name in ("epochs", "iters") and value > old:
            log.warn(f"--{name} grows from {old} to {value}, which stretches the schedules")
        elif has_moved(name, old, args, files):
            is_gone = isinstance(value, str) and not os.path.exists(value)
            note = ", which does not exist" if is_gone else ""
            log.info(f"--{name} has moved from {old} to {value}{note}")
        else:
            changes.append(f"--{name} was {old}, now {value}")
    if changes:
        raise UserError(
            f"{where} was trained with other flags: {'; '.join(changes)}. "
            "Continue it with --resume alone, or start anew in another --out_dir."
        )


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
