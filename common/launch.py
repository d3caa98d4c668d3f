"""From a command line to one function running on every rank, and back to an exit code."""

import errno
import gc
import os
import re
import shlex
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from common import cluster, distributed, log, machine, resume
from common.data import outputs
from common.errors import RunError, Stopped, UserError, refuse_if, require
from common.sampler import seed_everything
from common.signals import EXIT_STOPPED, exit_with, ignore_stops, on_stop

_NO_MEMORY = "out of memory|MemoryError|can't allocate memory|bad_alloc|not create a primitive"
_ADVICE = {  # by a phrase in PyTorch's message
    "shared memory": "/dev/shm is too small for the batches. Enlarge it, or lower --workers.",
    "more than 1 value per channel": "BatchNorm got one sample of one pixel. Use larger inputs, "
    "or a --batch_size that leaves no process with a batch of one.",
}


def launch(parse_args: Callable[[], Namespace], **modes: Callable[[Namespace], None]) -> NoReturn:
    """Parse the flags, start or join the ranks, and call the function named after `--mode`."""
    sys.stdout, sys.stderr = log.Outliving(sys.stdout), log.Outliving(sys.stderr)
    place = cluster.find_place()
    if place and place.launcher:
        exit_with(place.launcher)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # we check what it loads
    gc.freeze()  # imports leave little garbage, so spare them a search until a loader starts
    args, code = Namespace(), 0
    ignore_stops()  # `on_stop` comes back to this, so that a late signal changes no exit code
    try:
        with on_stop(_stop_now):
            cluster.mark_unsaved(True)
            args = parse_args()
            args._flags.script = getattr(parse_args, "__globals__", {}).get("__file__")
            if args._flags.parallel and not place and (count := _process_count(args)) > 1:
                sys.exit(cluster.spawn(count))
            if args._flags.parallel or not place or place.rank == 0:
                _set_up(args, place if place and args._flags.parallel else cluster.Place())
                modes[args.mode](args)
                outputs.add_missing_receipts()
                outputs.release()
            cluster.mark_unsaved(False)
            distributed.barrier()
    except (Exception, Stopped) as error:
        code, message = _explain(error, args)
        with on_stop(lambda _: os._exit(code)):
            outputs.release()
            cluster.report_failure(code, message, place or cluster.Place())
    # A rank skips Python's shutdown, which can wait for ranks that are gone, and which aborts the
    # process if one of gloo's threads is still freeing a tensor.
    if dist.is_initialized():
        os._exit(code)
    sys.exit(code)


def command_line(*flags: object) -> str:
    """The command that runs this script with other flags, for a hint to the user."""
    start = [sys.executable] if sys.argv[0].endswith(".py") else []
    if launcher := os.environ.get("LAUNCH_SH"):
        start = ["bash", launcher]
    return shlex.join([*start, sys.argv[0], *map(str, flags)])


def _stop_now(number: int) -> None:
    raise Stopped("stopped by a signal, with nothing new to save")


def _explain(error: BaseException, args: Namespace) -> tuple[int, str]:
    """The exit code, and what to say."""
    if isinstance(error, Stopped):
        cluster.mark_unsaved(False)
        return EXIT_STOPPED, str(error)
    if isinstance(error, UserError | RunError):
        return 2 if isinstance(error, UserError) else 1, f"error: {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return 1, f"error: {error}. Free some space, then run the same command again."
    advice = [f"error: {text}" for phrase, text in _ADVICE.items() if phrase in repr(error)]
    if re.search(_NO_MEMORY, repr(error)) and "_flags" in args:
        advice = [f"error: out of memory. {args._flags.memory_advice or _memory_advice(args)}"]
    return 1, "\n".join([traceback.format_exc(), *advice]).rstrip()


def _memory_advice(args: Namespace) -> str:
    if "global_batch" not in args:  # it does not train
        return f"Use a larger device, or --batch_size {min(args.batch_size // 4, 8) or 1}"
    ways = {}  # the flags to add, by what they keep
    if "grad_checkpointing" in args and not args.grad_checkpointing:
        ways["the recipe"] = "--grad_checkpointing"
    facts, ranks = args._flags, distributed.world_size()
    now = args.global_batch // facts.parts // ranks
    if sizes := [size for size in range(2 if facts.mixes_samples else 1, now) if now % size == 0]:
        # Split a pass in four or more, as the published batches need, or else in as many as can be.
        size = max((size for size in sizes if size <= now / 4), default=sizes[0])
        batch = size if facts.batch_per_process else size * ranks
        passes = args.gradient_accumulation_steps * args.global_batch // (size * ranks)
        only_batch = "an update's batch, with fewer samples for BatchNorm and negatives"
        kept = only_batch if facts.mixes_samples else "the recipe"
        ways[kept] = f"--batch_size {batch} --gradient_accumulation_steps {passes}"
    folder = shlex.quote(args.out_dir)
    lines = [f"To keep {kept}, add {flags} --out_dir {folder}" for kept, flags in ways.items()]
    return "\n".join(lines) or "Use a larger device, or a smaller model or input."


def _process_count(args: Namespace) -> int:
    if args.device == "cpu" or not (gpus := machine.count_gpus(required=args.device == "cuda")):
        return args.nproc or 1
    too_many = f"--nproc {args.nproc}: there are {gpus} GPUs. Lower it, or use --device cpu."
    refuse_if(args.nproc and args.nproc > gpus, too_many)
    return args.nproc or (1 if args.demo and args.mode != "predict" else gpus)


def _set_up(args: Namespace, place: cluster.Place) -> None:
    machine.tune_allocator()  # loader workers gain from it too
    if args.device != "cpu" and (gpus := machine.count_gpus(required=args.device == "cuda")):
        device = torch.device("cuda", place.local_rank % gpus)
        machine.check_gpu(device)
        torch.backends.cudnn.allow_tf32 = False  # what is kept out of autocast needs its digits
        torch.backends.cudnn.benchmark = True
    else:
        device = torch.device("cpu")
        machine.limit_memory()
    if "OMP_NUM_THREADS" not in os.environ:  # PyTorch's own count leaves out hyperthreads
        share = torch.get_num_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(min(share or 1, machine.cores()))
    distributed.join(device, place.rank, place.world_size, place.init_method, place.attempt)

    log.keep_stdout_clean = not args._flags.training
    if args._flags.why_this_preset:
        log.info(args._flags.why_this_preset)
    for note in args._flags.notes:
        log.warn(note)
    if args.nproc and args.nproc > place.world_size and args._flags.parallel:
        log.warn(f"--nproc {args.nproc} has no effect: the launcher started {place.world_size}")
    if args._flags.training:
        if args.wandb:
            require("wandb", "--wandb")
        resume.prepare_run(args)
    seed_everything(args.seed)
