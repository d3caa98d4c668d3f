"""From a command line to one function running on every rank, and back to an exit code."""

import errno
import os
import shlex
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from common import checkpoint, distributed, log, machine, resume, spawn
from common.cluster import Place, find_place, mark_unsaved
from common.data import outputs
from common.errors import RunError, Stopped, UserError, require
from common.sampler import seed_everything
from common.signals import EXIT_STOPPED, exit_with, on_stop

_MEMORY_ADVICE = (
    "Lower --batch_size and raise --gradient_accumulation_steps by the same factor, "
    "use more GPUs, or pass --grad_checkpointing if this script has it."
)
_SHARED_MEMORY_ADVICE = "/dev/shm is too small for the batches. Enlarge it, or lower --workers."
_LONE_SAMPLE_ADVICE = (
    "BatchNorm got a single value a channel: one sample, at a size that shrinks to one pixel. "
    "Use larger inputs, or a --batch_size that leaves no process with a batch of one."
)


def launch(parse_args: Callable[[], Namespace], **modes: Callable[[Namespace], None]) -> NoReturn:
    """Parse the flags, start or join the ranks, and call the function named after `--mode`."""
    sys.stdout, sys.stderr = log.Outliving(sys.stdout), log.Outliving(sys.stderr)
    place = find_place()
    if spawn.PARENT_VARIABLE in os.environ:
        exit_with(int(os.environ[spawn.PARENT_VARIABLE]))
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with(os.getppid())
    try:
        with on_stop(_stop_now):
            mark_unsaved(True)
            args = parse_args()
            args._flags.script = getattr(parse_args, "__globals__", {}).get("__file__")
            if not args._flags.parallel:
                if place and place.rank > 0:
                    mark_unsaved(False)
                    sys.exit(0)
                place = Place()
            elif place is None and (count := _process_count(args)) > 1:
                sys.exit(spawn.spawn(count))
            _set_up(args, place or Place())
            modes[args.mode](args)
            outputs.add_missing_receipts()
            mark_unsaved(False)
    except Stopped as stop:
        mark_unsaved(False)
        _fail(EXIT_STOPPED, str(stop), place)
    except UserError as error:
        _fail(2, f"error: {error}", place)
    except RunError as error:
        _fail(1, f"error: {error}", place)
    except Exception as error:
        if "more than 1 value per channel" in str(error):
            _fail(2, f"error: {_LONE_SAMPLE_ADVICE}", place)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _fail(1, f"error: {error}. Free some space, then run the same command again.", place)
        message = traceback.format_exc().rstrip()
        if _is_out_of_memory(error):
            message += f"\n\nerror: out of memory. {_MEMORY_ADVICE}"
        elif "shared memory" in str(error):
            message += f"\n\nerror: {_SHARED_MEMORY_ADVICE}"
        _fail(1, message, place)
    if dist.is_initialized():
        distributed.barrier()
        dist.destroy_process_group()
        _exit_rank(0)
    sys.exit(0)


def command_line(*flags: object) -> str:
    """The command that runs this script with other flags, for a hint to the user."""
    if launcher := os.environ.get("LAUNCH_SH"):
        start = ["bash", launcher]
    else:
        start = [sys.executable] if sys.argv[0].endswith(".py") else []
    return shlex.join([*start, sys.argv[0], *map(str, flags)])


def _stop_now(number: int) -> None:
    raise Stopped("stopped by a signal, with nothing new to save")


def _fail(code: int, message: str, place: Place | None) -> NoReturn:
    with on_stop(lambda _: os._exit(code)):
        resume.remove_unused_folders()
        if spawn.FOLDER_VARIABLE in os.environ:
            spawn.report_failure(code, message)
        else:
            is_follower = place is not None and place.local_rank > 0
            if is_follower and code == 2:
                time.sleep(3)  # let the node's first rank give the message; we are then killed
            if not (is_follower and code == EXIT_STOPPED):
                print(message, file=sys.stderr)
        if dist.is_initialized():
            _exit_rank(code)
    sys.exit(code)


def _exit_rank(code: int) -> NoReturn:
    """Exit without Python's shutdown, which can wait for ranks that are gone, and which aborts the
    process if one of gloo's threads is still freeing a tensor."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "bad_alloc", "could not create a primitive")
    is_kind = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_kind or any(sign in str(error) for sign in signs)


def _gpus(args: Namespace) -> int:
    return 0 if args.device == "cpu" else machine.count_gpus(required=args.device == "cuda")


def _process_count(args: Namespace) -> int:
    gpus = _gpus(args)
    if not gpus:
        return args.nproc or 1
    if args.nproc and args.nproc > gpus:
        raise UserError(
            f"--nproc {args.nproc}: there are {gpus} GPUs. Lower it, or use --device cpu."
        )
    return args.nproc or (1 if args.demo and args.mode != "predict" else gpus)


def _set_up(args: Namespace, place: Place) -> None:
    machine.tune_allocator()  # loader workers gain from it too
    if gpus := _gpus(args):
        device = torch.device("cuda", place.local_rank % gpus)
        machine.check_gpu(device)
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = True
    else:
        device = torch.device("cpu")
        machine.limit_memory()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // place.world_size))
    if folder := os.environ.get(spawn.FOLDER_VARIABLE):
        place.init_method = f"file://{folder}/store"  # no port, so jobs cannot collide
    distributed.join(device, place.rank, place.world_size, place.init_method, place.attempt)

    if not args._flags.training:
        log.use_stderr()  # standard output is for results
    for note in args._flags.notes:
        log.warn(note)
    if args.nproc and args.nproc > place.world_size and args._flags.parallel:
        log.warn(f"--nproc {args.nproc} has no effect: the launcher started {place.world_size}")
    if args._flags.training:
        if args.wandb:
            require("wandb", "--wandb")
        resume.prepare_run(args)
    checkpoint.report_damage()
    seed_everything(args.seed)
