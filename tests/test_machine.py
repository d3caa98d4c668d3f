"""The cores that a rank may use, GPUs that cannot be used, and work that ranks share."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import train_tagger
from common import distributed, launch, machine, resume
from common.cluster import Place
from common.errors import UserError
from common.optim import adamw, shard
from common.records import Records
from tests import toy
from tests.benchmarks.gpu import STAGES
from tests.helpers import ROOT, environment, on_ranks, run
from tests.stages import make_stage

TOY = ROOT / "tests/toy.py"
TASK = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_NNODES": "2"}


@pytest.mark.parametrize(
    "cores, quota, env, workers",
    [
        (1, [], {}, 0),
        (10, [], {}, 9),
        (128, [], {}, 16),
        (80, [], {"LOCAL_WORLD_SIZE": "8"}, 9),
        (64, [400_000, 100_000], {}, 3),
        (64, [], {**TASK, "SLURM_CPUS_PER_TASK": "6", "SLURM_CPUS_ON_NODE": "24"}, 5),
        (64, [], {**TASK, "SLURM_CPUS_ON_NODE": "32"}, 7),
        (40, [], {"SLURM_CPUS_PER_TASK": "40", "LOCAL_WORLD_SIZE": "4"}, 9),
    ],
)
def test_workers_follow_the_cores_of_the_rank(monkeypatch, cores, quota, env, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setattr(machine, "_container_limit", lambda name: quota)
    monkeypatch.setattr(os, "environ", env)
    assert machine.loader_workers(batch_bytes=0) == workers


@pytest.mark.parametrize(
    "memory, shared, env, workers",
    [
        (2048, 1024, {}, 16),
        (128, 64, {}, 3),
        (2048, 1 / 16, {}, 0),
        (1024, 512, {"LOCAL_WORLD_SIZE": "4"}, 6),
        (2048, 1024, {"SLURM_MEM_PER_NODE": "262144", "SLURM_NTASKS_PER_NODE": "2"}, 3),
    ],
)
def test_workers_leave_room_for_their_batches(monkeypatch, memory, shared, env, workers):
    """Batches of 5 GiB, on machines with that many GiB."""
    monkeypatch.setattr(machine, "cores", lambda: 32)
    monkeypatch.setattr(machine, "_memory", lambda: memory * 2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=int(shared * 2**30)))
    monkeypatch.setattr(os.path, "isdir", lambda path: True)
    monkeypatch.setattr(os, "environ", env)
    assert machine.loader_workers(5 * 2**30) == workers


@pytest.mark.parametrize("env, threads", [({"LOCAL_WORLD_SIZE": "8"}, 4), ({}, 6)])
@pytest.mark.parametrize("gpus", [0, 8])
def test_a_rank_takes_its_share_of_the_threads(monkeypatch, gpus, env, threads):
    """Of 32 physical cores. Without a launcher, 6 are granted."""
    taken, args = [], toy.parse_args([])
    args._flags.training = False
    for name in ("check_gpu", "limit_memory", "tune_allocator"):
        monkeypatch.setattr(machine, name, lambda *_: None)
    monkeypatch.setattr(machine, "count_gpus", lambda required: gpus)
    monkeypatch.setattr(machine, "cores", lambda: 6)
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(launch, "torch", Mock(get_num_threads=lambda: 32))
    monkeypatch.setattr(launch, "distributed", Mock())
    monkeypatch.setattr(launch, "log", Mock())
    launch.torch.set_num_threads = taken.append
    launch._set_up(args, Place(world_size=16))
    assert taken == [threads]


def test_a_run_stores_only_workers_that_were_chosen():
    def stored(*flags):
        return resume.stored_args(train_tagger.parse_args(["--imgs_train", "photos", *flags]))

    assert "workers" not in stored() and stored("--workers", "3")["workers"] == 3


@pytest.mark.parametrize("line", ["GPU 0: Some Card", "Unable to reach the driver of Some Card"])
def test_a_gpu_that_torch_does_not_find_is_named(tmp_path, line):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    said = run(TOY, "--stop_after", 1, env=env).stderr
    assert said.count("running on the CPU") == 1 and "Some Card" in said and "Install torch" in said
    assert "Some Card" in run(TOY, "--device", "cuda", env=env, code=2).stderr
    assert "Some Card" not in run(TOY, "--stop_after", 1, "--device", "cpu", env=env).stderr


@pytest.mark.parametrize(
    "reason, advice",
    [
        ("CUDA error: no kernel image is available for execution on the device", "Install torch"),
        ("The NVIDIA driver on your system is too old (found version 11040).", "Install torch"),
        ("CUDA error: out of memory", "Free it"),
    ],
)
def test_a_gpu_that_runs_no_kernel_is_refused(monkeypatch, reason, advice):
    def fail(*arguments, **options):
        raise RuntimeError(f"{reason}\nmore lines")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(UserError, match=advice) as refusal:
        machine.check_gpu(torch.device("cuda", 1))
    assert f"cuda:1 ({reason})" in str(refusal.value)


@pytest.mark.slow
def test_wandb_takes_the_id_of_any_folder(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    ids = []
    session = SimpleNamespace(define_metric=lambda *_, **__: None, finish=lambda: None)
    monkeypatch.setattr(wandb, "init", lambda id, **_: ids.append(id) or session)
    for name in ("plain name", " a:b;c,d#e?f'g", " a;b;c,d#e?f'g", "x" * 200):
        args = train_tagger.parse_args(["--wandb", "p", "--out_dir", str(tmp_path / name)])
        args.resume_from = None
        Records(args, 0).close()
        assert wandb.Settings(run_id=ids[-1]).run_id == ids[-1] and len(ids[-1]) <= 128
    assert ids[0].startswith("plain name-") and len(set(ids)) == 4


def count_opened_sidecars(script, flags):
    opened = []
    sys.addaudithook(lambda event, given: event == "open" and opened.append(str(given[0])))
    module = __import__(script.removesuffix(".py"))
    args = module.parse_args([*map(str, flags), "--workers", "0"])
    args.resume_from = None
    module.data.read_training_data(args, True if "mmvid" in script else None)
    return len({name for name in opened if name.endswith(".txt") and "/train/" in name})


@pytest.mark.parametrize("name", ["tagger", "mmvid"])
@pytest.mark.slow
def test_each_rank_reads_half_of_the_sidecars(name, tmp_path):
    stage = make_stage(name, tmp_path)
    assert on_ranks(count_opened_sidecars, stage.script, stage.flags) == [16, 16]


def gather_both_ways():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 5, 2), nn.Conv2d(5, 2, 1))
    optimizer = shard(adamw(model.to(memory_format=torch.channels_last), 0.1, 0.1), True)
    optimizer.consolidate_state_dict()  # with no state yet
    model(torch.randn(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    states = []
    for kind in (type(optimizer), ZeroRedundancyOptimizer):
        kind.consolidate_state_dict(optimizer)
        states += [kind.state_dict(optimizer)] if distributed.is_main() else []
    return states


@pytest.mark.slow
def test_a_sharded_state_is_gathered_as_pytorch_would():
    ours, theirs = on_ranks(gather_both_ways, ranks=3)[0]
    assert ours["param_groups"] == theirs["param_groups"] and list(ours["state"]) == [*range(6)]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


SPLIT = "--batch_size {} --gradient_accumulation_steps {} --out_dir run"
ONLY_BATCH = "an update's batch, with fewer samples for BatchNorm and negatives"
RECOMPUTE = "To keep the recipe, add --grad_checkpointing --out_dir run"


@pytest.mark.parametrize(
    "flags, batch, ranks, mixes, advice",
    [
        ("", 56, 1, True, f"{RECOMPUTE}\nTo keep {ONLY_BATCH}, add " + SPLIT.format(14, 4)),
        ("", 56, 1, False, "To keep the recipe, add " + SPLIT.format(14, 4)),
        ("", 224, 2, False, SPLIT.format(28, 4)),  # as when a run of four GPUs goes on with two
        ("--gradient_accumulation_steps 2", 6, 1, False, SPLIT.format(1, 12)),
        ("--grad_checkpointing", 4, 1, True, "BatchNorm and negatives, add " + SPLIT.format(2, 2)),
        ("", 1, 1, False, RECOMPUTE),
        ("--grad_checkpointing", 2, 1, True, "Use a larger device, or a smaller model or input."),
        ("", None, 1, False, "Use a larger device, or --batch_size 8"),
    ],
)
def test_advice_on_memory(monkeypatch, flags, batch, ranks, mixes, advice):
    args = train_tagger.parse_args(["--imgs_train", "photos", *flags.split()])
    vars(args).update({"global_batch": batch} if batch else {}, out_dir="run")
    args._flags.mixes_samples = mixes
    monkeypatch.setattr(distributed, "world_size", lambda: ranks)
    code, said = launch._explain(torch.OutOfMemoryError("CUDA out of memory."), args)
    assert code == 1 and said.endswith(advice)


WITH_A_GPU = """
import torch
from tests.conftest import *

torch.cuda.device_count = lambda: 1
"""
WHO_FINDS_IT = """
import os, pytest, torch
from common import distributed, predictor

@pytest.fixture(scope="module")
def device():
    with predictor.on_device(None):
        return distributed.device().type

def test_plain(device):
    assert (device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")

@pytest.mark.gpu
def test_marked():
    assert (torch.cuda.device_count(), os.environ["CUDA_VISIBLE_DEVICES"]) == (1, "99")
"""


@pytest.mark.slow
def test_only_the_tests_marked_gpu_find_one(tmp_path):
    (tmp_path / "conftest.py").write_text(WITH_A_GPU)
    (tmp_path / "test_two.py").write_text(WHO_FINDS_IT)
    (tmp_path / "main.py").write_text("import pytest; pytest.main(['--basetemp=own'])")
    said = run(tmp_path / "main.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "99"}).stdout
    assert " 2 passed" in said


@pytest.mark.slow
def test_the_gpu_command_in_its_cpu_form():
    command = ["bash", ROOT / "launch.sh", "gpu", "--device", "cpu", "--patience", "5"]
    env = environment(PYTHON=sys.executable)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines() if line.endswith("% |")]
    assert [row[0] for row in rows] == [f"| {stage}" for stage in STAGES]
    assert all(float(row[3]) > 0 for row in rows) and result.stdout.count(" ms |") == 4
