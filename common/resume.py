"""Deciding, before any data is read, where a run lives and whether it continues."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from common import checkpoint, distributed, flags, log, precision, upgrade
from common.data import outputs
from common.data.files import write_text
from common.data.fingerprints import digest, of_file
from common.errors import refuse_if, some

# What any run writes. It only adds to log.txt and tensorboard/.
RUN_FILES = ["config.yaml", "metrics.jsonl", "report.html", "profile.json"]
RUN_FILES += ["pictures/[0-9]*_*.html", "code/**/*.py"]
MARK = "code/.run"  # a run has begun here. It names what the run branched from, if anything
LOCK_FILE = ".lock"
_FIXED = ("model", "fixed")

# --------------------------------------------------------------------------------- stored flags


def settings(args: Namespace) -> dict[str, Any]:
    """The flags that a run stores."""
    values = {name: getattr(args, name) for name in args._flags.kinds}
    return {name: str(x) if isinstance(x, Path) else x for name, x in values.items()}


def stored_args(args: Namespace) -> dict[str, Any]:
    """What a checkpoint or an export holds as "args", so that it alone can rebuild the model."""
    script = Path(args._flags.script or sys.argv[0]).name
    named = sorted(args._flags.named & args._flags.kinds.keys())
    command = {"script": script, "mode": args.mode, "named": named}
    command["precision"] = precision.chosen(args)
    batch = {"global_batch": args.global_batch} if "global_batch" in args else {}
    return {**settings(args), "method": args.method, "command": command, **batch}


def write_config(args: Namespace) -> None:
    """Mark the folder as a run's, and write its flags. From then on, --resume takes the folder."""
    folder = Path(args.out_dir)
    if not (folder / MARK).exists():
        origin = [of_file(args.resume_from), args.resume or ""] if args.resume_from else []
        write_text(folder / MARK, "\n".join(origin))
    mode = {} if args.mode == "train" else {"mode": args.mode}  # so it serves in other modes too
    write_text(folder / "config.yaml", yaml.safe_dump(mode | settings(args), sort_keys=False))


def read_args(source: str | Path) -> dict[str, Any]:
    """The `stored_args` of one of our files or runs. A published file has none."""
    if _has_not_saved(Path(source)):
        stored = yaml.safe_load(Path(source, "config.yaml").read_text())
        stored["command"] = {"mode": stored.pop("mode", "train")}
        return stored
    saved = checkpoint.load(checkpoint.find(source), verify=False)
    return dict(saved.get("args", {})) if "format" in saved else {}


def _has_not_saved(folder: Path) -> bool:
    has_begun = (folder / MARK).exists() and (folder / "config.yaml").exists()
    return has_begun and not checkpoint.newest(folder)


# ------------------------------------------------------------------------------- the run folder


def named_by(resume: str | None, out_dir: str | None) -> str | None:
    """The path that `--resume` names. As published, 0 is off and 1 is this run's folder."""
    if resume is None or resume.lower() in ("", "0", "false"):
        return None
    if resume.lower() not in ("1", "true"):
        return flags.path(resume)
    folder = known_folder(out_dir)
    refuse_if(not folder, "--resume 1 means this run's folder: give --out_dir, or --resume PATH")
    return str(folder)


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
        is_run = "step" in saved and "format" in saved
        refuse_if(not is_run, f"{args.resume_from} holds weights only, not a training run")
        _check_same_flags(args, saved)
        args.resumed_precision = saved["args"]["command"]["precision"]
    batch = args.global_batch // args._flags.parts
    problem = f"{ranks} processes (--nproc) cannot share a global batch of {batch}"
    refuse_if(batch % ranks, f"{problem} (--batch_size). Choose numbers that divide.")


def known_folder(out_dir: str | Path | None) -> Path | None:
    """The folder that every start of this command would take. A requeued job keeps its id."""
    job = os.environ.get("SLURM_JOB_ID")
    return Path(out_dir) if out_dir else _runs() / job if job else None


def _runs() -> Path:
    return Path("runs", Path(sys.argv[0]).stem).absolute()


def _new_folder() -> Path:
    may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    refuse_if(may_restart, "--max-restarts needs --out_dir, or each restart would begin a new run")
    folder = _runs() / time.strftime("%Y-%m-%d_%H-%M-%S")
    while folder.exists() or not outputs.lock(folder / LOCK_FILE, "--out_dir"):
        folder = folder.with_name(f"{folder.name}_")  # another job has started in the same second
    return folder


def _locate(args: Namespace) -> tuple[str, str | None]:
    """Choose and lock the run folder. Return it, and the checkpoint to continue from."""
    source = Path(args.resume) if args.resume else None
    start = checkpoint.find(source) if source and not _has_not_saved(source) else None
    home = checkpoint.run_folder(start) if start else source
    # Going back to an older checkpoint must not overwrite what came after it.
    if not (home and (home / "config.yaml").exists() and checkpoint.newest(home) == start):
        home = None
    folder = known_folder(args.out_dir or home) or _new_folder()
    refuse_if(folder.is_file(), f"--out_dir: {folder} is a file, not a folder")
    # First, or another job could save after we have chosen a checkpoint.
    is_free = outputs.lock(folder / LOCK_FILE, "--out_dir")
    refuse_if(not is_free, f"another job is running in {folder}. Stop it, or change --out_dir.")

    newest = checkpoint.newest(folder)
    mark = folder / MARK
    if not newest and not mark.exists():
        taken = sorted(path for pattern in args._flags.run_files for path in folder.glob(pattern))
        refuse_if(taken, f"--out_dir: a run would replace {some(taken)}. Choose another folder.")
    if newest and source and not (home and folder.samefile(home)):
        # `--resume A --out_dir B` must be a repeat of the command that made B.
        origin = mark.read_text().splitlines() if mark.exists() else []
        is_repeat = str(source) in origin or (start and of_file(start) in origin)
        problem = f"{folder} already holds a run, which did not start from --resume {source}"
        advice = f"Choose a new --out_dir, or continue that run with --resume {folder}."
        refuse_if(not is_repeat, f"--out_dir {problem}. {advice}")
    start = newest or start
    return str(folder), str(start) if start else None


# ------------------------------------------------------------------- what a resume may not change


def check_same_data(stored: Mapping[str, Any], data: Mapping[str, Any], path: Path) -> None:
    stored = upgrade.data_description(stored, data)
    changed = [name for name in data if stored.get(name, data[name]) != data[name]]
    changes = "; ".join(f"{name} was {stored[name]}, now {data[name]}" for name in changed)
    advice = "Restore it, or start anew in another --out_dir."
    refuse_if(changes, f"the data has changed since {path}: {changes}. {advice}")


def starting_files(args: Namespace) -> dict[str, str | None]:
    """Fingerprints of what the flags name, but for the data, which the script describes."""
    facts = args._flags
    fixed = [name for name in sorted(facts.paths - facts.data) if facts.kinds.get(name) in _FIXED]
    return {name: contents_of(vars(args)[name]) for name in fixed if paths_in(vars(args)[name])}


def contents_of(value: Any) -> str | None:
    """None unless a flag's value is paths that exist. A run stands for its last checkpoint."""
    files = []
    for path in paths_in(value):
        if not path.exists():
            return None
        path = checkpoint.newest(path) or path
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.is_file() and not is_hidden:
                files.append(file)
    return digest(map(of_file, files)) if files else None


def paths_in(value: Any) -> list[Path]:
    items = value if isinstance(value, list) else [value]
    return [Path(x) for x in items if isinstance(x, str | Path) and os.path.isabs(x)]


def _has_moved(name: str, old: Any, args: Namespace, saved: Mapping[str, Any]) -> bool:
    """Whether a flag's new value is another path to the same thing, as far as we can tell here."""
    new = getattr(args, name)
    if not paths_in(new) or len(paths_in(old)) != len(paths_in(new)):
        return False
    if name in args._flags.data:
        return True  # `Run` compares the data itself
    then = saved["progress"].get("starting_files", {}).get(name) or contents_of(old)
    return len({then, contents_of(new)} - {None}) < 2


def _check_same_flags(args: Namespace, saved: Mapping[str, Any]) -> None:
    stored = saved["args"]
    parts = args.gradient_accumulation_steps / stored["gradient_accumulation_steps"]
    if parts.is_integer() and args.global_batch * parts == stored["global_batch"]:
        # The same batch, split another way. The run's own flags still set the order and the steps.
        args.batch_size, args._flags.parts = stored["batch_size"], int(parts)
        args.gradient_accumulation_steps = stored["gradient_accumulation_steps"]
    args.global_batch = stored["global_batch"]
    changes = []
    for name, new in settings(args).items():
        old = stored.get(name, new)
        is_same = new == old or (isinstance(old, tuple) and new == list(old))
        if name not in stored and name in args._flags.chosen:
            log.warn(f"--{name} is newer than {args.resume_from}, and applies from here on")
        elif is_same or args._flags.kinds[name] not in _FIXED:
            continue
        elif isinstance(new, str) and os.path.abspath(new) == old:
            setattr(args, name, old)  # a backbone's folder is gone, so its path reads as a name
        elif name in ("epochs", "iters") and new > old:
            log.warn(f"--{name} grows from {old} to {new}, which stretches the schedules")
        elif _has_moved(name, old, args, saved):
            log.info(f"--{name} has moved from {old} to {new}")
        else:
            changes.append(f"--{name} was {old}, now {new}")
    problem = f"{args.resume_from} was trained with other flags: {'; '.join(changes)}"
    advice = "Continue it with --resume alone, or start anew in another --out_dir."
    refuse_if(changes, f"{problem}. {advice}")
