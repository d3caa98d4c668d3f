"""What a GPU would run, checked without one, in each script's own loop. The last test needs one."""

import importlib
import math
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from common import distributed
from common.run import Run
from tests.helpers import ROOT, column, needs_fake_cuda, newest, on_ranks
from tests.methods.mmvid.tools import small
from tests.stages import FLAGS, make_stage

# Code that the tiny presets turn off, and the published recipes use.
PUBLISHED_PARTS = {
    "xkd": "--local_color 0.4 0.4 0.4 0.2 --local_p_gray 0.2 --local_p_blur 0.5",
    "tagger": "--frelu 1 --dropout 0.1",
    "vqgan": "--disc_start 0 --restart_every 1",
    "finetune": "--input_size 24 --dropout 0.5",
}


@pytest.fixture(scope="module", params=FLAGS)
def stage(request, tmp_path_factory):
    stage = make_stage(request.param, tmp_path_factory.mktemp(request.param))
    stage.flags += PUBLISHED_PARTS.get(request.param, "").split()
    if request.param == "mmvid":  # the first stage has its own turn
        vqgan = small(ch=4, ch_mult=[1] * 4, z_channels=8, embed_dim=8, norm_groups=2)
        torch.save(vqgan.state_dict(), stage.data / "vqgan.pt")
        stage.flags += ["--vae_path", stage.data / "vqgan.pt"]
    return stage


def train(stage, out_dir, *flags):
    """Run the script's command line in this process."""
    flags = [*stage.command(), "--device", "cpu", "--out_dir", out_dir, *flags]
    sys.argv = [stage.script, *map(str, flags)]
    with pytest.raises(SystemExit) as end:
        importlib.import_module(stage.script.removesuffix(".py")).main()
    assert end.value.code == 0


def in_new_process(function, *arguments):
    return on_ranks(function, *arguments, ranks=1)[0]


# ------------------------------------------------------------------------ devices that hold no data


def move(run, batch, device):
    """Replace the tensors of the run's modules, and of the batch, by empty ones on `device`."""

    def empty(x):
        new = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
        return nn.Parameter(new, x.requires_grad) if isinstance(x, nn.Parameter) else new

    modules = nn.ModuleList(part for part in run._state.values() if isinstance(part, nn.Module))
    if device == "meta":  # in place, so that optimisers and averages follow
        for x in [*modules.parameters(), *modules.buffers()]:
            torch.utils.swap_tensors(x, empty(x))
    else:  # fake tensors cannot be swapped
        for module in modules.modules():
            for own in (module._parameters, module._buffers):
                own.update({name: empty(x) for name, x in own.items() if x is not None})
    distributed._device = torch.device(device)
    return {name: empty(x) if isinstance(x, Tensor) else x for name, x in batch.items()}


def one_step_on(device, stage, out_dir):
    """Start on the CPU, then run the loop's body once on `device`. Return the losses' devices."""
    batches, devices = Run.batches, []

    def backward(run, loss, optimizer=None):
        devices.append(loss.device.type)
        if device == "cuda":  # fake CUDA tensors have no backward pass
            return False
        loss.backward()
        run.grad_norm = torch.empty((), device=device)
        for group in (optimizer or run._optimizers[0]).param_groups:
            assert group["fused"] and all(p.grad is not None for p in group["params"])
            group["fused"] = False  # which has no meta kernel
        return True

    def one_batch(run, loader):
        real = batches(run, loader)
        batch = next(real)
        Run.backward = backward
        with ExitStack() as modes:
            if device == "cuda":
                modes.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
                modes.enter_context(torch.no_grad())
                torch.autograd.grad = lambda loss, weight, **options: (weight,)
            yield move(run, batch, device)
        sys.exit(0)

    Run.batches = one_batch
    Run.forward = lambda run, *nets: ExitStack()  # neither device has autocast
    train(stage, out_dir)
    return devices


@needs_fake_cuda
@pytest.mark.slow
def test_no_tensor_is_left_on_the_cpu(stage, tmp_path):
    assert set(in_new_process(one_step_on, "cuda", stage, tmp_path)) == {"cuda"}


@pytest.mark.slow
def test_a_whole_update_never_reads_the_device(stage, tmp_path):
    assert set(in_new_process(one_step_on, "meta", stage, tmp_path)) == {"meta"}


# ---------------------------------------------------------------------------------- half precision


class Watch(TorchDispatchMode):
    """Notes the types that matrix products and convolutions return."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if operator in (torch.ops.aten.addmm.default, torch.ops.aten.convolution.default):
            self.dtypes.add(str(result.dtype))
        return result


def train_in(precision, stage, out_dir):
    """Return the types that the networks computed in, and those of the losses."""
    forward, backward, watch, losses = Run.forward, Run.backward, Watch(), set()

    def watched_forward(run, *nets):
        both = ExitStack()
        both.enter_context(forward(run, *nets))
        both.enter_context(watch)
        return both

    def watched_backward(run, loss, *optimizer):
        losses.add(str(loss.dtype))
        return backward(run, loss, *optimizer)

    Run.forward, Run.backward = watched_forward, watched_backward
    train(
        stage, out_dir, "--precision", precision, "--stop_after", 4 if precision == "bf16" else 12
    )
    return sorted(watch.dtypes), sorted(losses)


@pytest.mark.slow
@pytest.mark.parametrize("precision, dtype", [("bf16", "bfloat16"), ("fp16", "float16")])
def test_half_precision_trains_with_float32_losses(stage, tmp_path, precision, dtype):
    products, losses = in_new_process(train_in, precision, stage, tmp_path)
    assert f"torch.{dtype}" in products and losses == ["torch.float32"]
    saved = newest(tmp_path)
    assert bool(saved["scaler"]) == (precision == "fp16")
    assert saved["optimizer"]["state"], "every update was skipped"
    assert all(weight.isfinite().all() for weight in saved["model"].values())
    assert any(loss is not None and math.isfinite(loss) for loss in column(tmp_path, "loss"))


# --------------------------------------------------------------------------------------- --compile


def train_compiled(stage, out_dir):
    """Return the step at which each graph was compiled, and the reasons for graph breaks."""
    compile_module, enter, runs, steps = nn.Module.compile, Run.__enter__, [], []

    def backend(graph, inputs):
        steps.append(runs[-1].step)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = "train_vae" not in stage.flags  # the adaptive weight needs the last layer left out
    Run.__enter__ = lambda run: runs.append(run) or enter(run)
    nn.Module.compile = lambda net: compile_module(net, backend=backend, fullgraph=whole)
    train(stage, out_dir, "--compile", "--stop_after", 8)
    return steps, list(torch._dynamo.utils.counters["graph_break"])


@pytest.mark.slow
def test_compile_has_no_graph_break_and_settles(stage, tmp_path):
    steps, breaks = in_new_process(train_compiled, stage, tmp_path)
    assert all("torch.compiler.disable" in why and "Conv2d" in why for why in breaks), breaks
    assert steps[0] == 0
    assert set(steps) <= {0, 3}, "only the first step and the first evaluation bring new inputs"


# -------------------------------------------------------------------------------------- a real GPU


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ranks, flags",
    [
        (1, "--precision fp32"),
        (1, "--precision bf16"),
        pytest.param(1, "--precision bf16 --compile", marks=pytest.mark.slow),
        (1, "--precision fp16 --workers 2"),
        (2, "--precision auto --workers 2"),  # NCCL
    ],
)
def test_a_run_on_gpus_stops_and_resumes(stage, tmp_path, ranks, flags):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    if "bf16" in flags and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")
    flags = [*stage.command(ranks), "--nproc", ranks, "--device", "cuda", *flags.split()]
    command = [sys.executable, stage.script, *map(str, flags), "--out_dir", tmp_path]
    for last in (8, 16):
        subprocess.run([*command, "--stop_after", str(last)], cwd=ROOT, check=True)
        assert newest(tmp_path)["step"] == last
    losses = column(tmp_path, "loss")
    assert len(losses) == 16 and math.isfinite(losses[-1])
