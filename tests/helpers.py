"""Running scripts and ranks from tests, and reading what they leave behind."""

import gc
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parent.parent
TIMEOUT = 900
needs_fake_cuda = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="fake CUDA tensors need a driver in torch 2.9"
)

# Importing PyTorch takes longer than most tests, so new processes are forked from one that has.
_forks = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = """torch._dynamo torch.utils.tensorboard timm pytest scipy.stats scipy.io nibabel av
    ftfy regex matplotlib.figure sklearn.metrics sklearn.linear_model sklearn.neighbors"""
_forks.set_forkserver_preload(_SLOW_IMPORTS.split())


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    group: int  # the id of the job's process group

    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def metrics(self):
        """What `--mode eval` printed."""
        return json.loads(self.stdout.splitlines()[-1])


def environment(**changes):
    return {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", **changes}


def run(script, *flags, code=0, env=None, cwd=None):
    """Run a script's real command line on the CPU, in a process of its own, and check its exit
    code. A refusal (code 2) must be one message, with no traceback. To save time, ranks are forked
    and the report has no curves, unless `env` has UNPATCHED."""
    argv = [str(ROOT / script), *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = (argv, environment(**env or {}), cwd or folder, folder)
        process = _forks.Process(target=_as_main, args=arguments)
        process.start()
        process.join(TIMEOUT)
        process.kill()
        streams = (Path(folder, name).read_text() for name in ("stdout", "stderr"))
        result = Result(process.exitcode, *streams, process.pid)
    assert result.code == code, result.text
    if code == 2:
        assert result.stderr.count("error:") == 1 and "Traceback" not in result.text, result.text
    return result


def run_faulty(faults, script, *flags, code):
    """`run`, with faults that tests/faulty.py injects."""
    env = {"FAULTS": json.dumps(faults)}
    return run("tests/faulty.py", ROOT / script, *flags, code=code, env=env)


def _as_main(argv, env, cwd, output):
    """`output` is a folder for the two streams, or one pipe for both."""
    gc.freeze()  # or each collection copies the parent's pages
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (
            open(Path(output, name), "a") if isinstance(output, str) else nullcontext(output) as to
        ):
            os.dup2(to.fileno(), descriptor)
    sys.argv, sys.orig_argv = argv, [sys.executable, *argv]
    sys.path[:0] = [os.path.dirname(argv[0]), env["PYTHONPATH"]]
    if "UNPATCHED" not in env:
        from common import cluster, report

        cluster.subprocess = SimpleNamespace(Popen=_ForkedRank)
        report._draw_curves = lambda series, baselines: []
    runpy.run_path(argv[0], run_name="__main__")


class _ForkedRank:
    """Stands in for the launcher's Popen, to spare each rank its imports."""

    def __init__(self, command, env):
        def main():
            os.environ.update(env)
            sys.argv = command[1:]
            runpy.run_path(command[1], run_name="__main__")

        self.process = multiprocessing.get_context("fork").Process(target=main)
        self.process.start()
        self.kill, self.wait = self.process.kill, self.process.join

    def poll(self):
        return self.process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.process.pid, number)


def assert_group_ends(group):
    deadline = time.monotonic() + 10
    while True:
        listing = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True)
        states = [state for g, state in map(str.split, listing.splitlines()) if int(g) == group]
        if all(state.startswith("Z") for state in states):
            return
        assert time.monotonic() < deadline, "processes were left behind"
        time.sleep(0.1)


def unpack_release(commit, folder):
    """Return whether git has it."""
    command = ["git", "archive", commit]
    archive = shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True)
    if not archive or archive.returncode:
        return False
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return True


def flip_a_bit(path):
    """Damage a checkpoint in the middle of its largest tensor."""
    with zipfile.ZipFile(path) as archive:
        record = max(archive.infolist(), key=lambda r: ("/data/" in r.filename, r.file_size))
        tensor = archive.read(record)
    data = bytearray(path.read_bytes())
    data[data.index(tensor, record.header_offset) + len(tensor) // 2] ^= 1
    path.write_bytes(data)


def start(script, *flags, env=None):
    """Start a script in its own process group, to send it signals. Output goes to one pipe.
    It is forked as in `run`, unless it has an `env`, which only a new interpreter heeds in full."""
    if not env:
        return _ForkedJob([str(ROOT / script), *map(str, flags)])
    return subprocess.Popen(
        [sys.executable, ROOT / script, *map(str, flags)],
        env=environment(**env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


class _ForkedJob:
    """The part of Popen that the callers of `start` use."""

    def __init__(self, argv):
        self.output, writer = _forks.Pipe(duplex=False)
        self.process = _forks.Process(target=_as_main, args=(argv, environment(), ROOT, writer))
        self.process.start()
        writer.close()
        self.pid, self.kill = self.process.pid, self.process.kill

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=TIMEOUT):
        deadline, said = time.monotonic() + timeout, b""
        while self.output.poll(max(0, deadline - time.monotonic())):
            if not (more := os.read(self.output.fileno(), 2**16)):
                self.process.join()
                return said.decode(), None
            said += more
        raise TimeoutError(said.decode())


def wait_for_step(process, out_dir, step):
    deadline = time.monotonic() + TIMEOUT
    while not any(row["step"] >= step for row in read_rows(out_dir)):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[0]
        time.sleep(0.01)


def kill_at_step(script, *flags, out_dir, step):
    """SIGKILL a whole job once it has logged `step`."""
    process = start(script, *flags, "--out_dir", out_dir)
    wait_for_step(process, out_dir, step)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert process.returncode == -signal.SIGKILL, "the run ended before it could be killed"


def on_ranks(function, *arguments, ranks=2):
    """Call a module-level function on gloo ranks, and return each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        job = function, arguments, ranks, folder, os.environ.get("CUDA_VISIBLE_DEVICES")
        processes = [_forks.Process(target=_as_rank, args=(rank, *job)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT)
            process.kill()
        assert [process.exitcode for process in processes] == [0] * ranks
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(ranks)]


def _as_rank(rank, function, arguments, ranks, folder, gpus):
    from common import distributed

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it is that of the test which forked first
    os.environ.update({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus})
    gc.freeze()
    distributed.join(torch.device("cpu"), rank, ranks, f"file://{folder}/store")
    torch.save(function(*arguments), Path(folder, f"{rank}.pt"))
    distributed.barrier()


def read_rows(out_dir):
    path = Path(out_dir, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(out_dir, name):
    return [row[name] for row in read_rows(out_dir) if name in row]


def newest(out_dir):
    return torch.load(max(Path(out_dir, "checkpoints").glob("step_*.pt")), weights_only=True)


def assert_same_run(first, second):
    """The same records and the same final tensors, bit for bit."""
    assert read_rows(first) == read_rows(second)
    assert_same_state(first, second)


def assert_same_state(first, second):
    states = newest(first), newest(second)
    assert states[0]["step"] == states[1]["step"]
    tensors = [dict(_tensors(state)) for state in states]
    assert tensors[0]
    torch.testing.assert_close(*tensors, rtol=0, atol=0, equal_nan=True)


def _tensors(value, prefix=""):
    if isinstance(value, torch.Tensor):
        yield prefix, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _tensors(item, f"{prefix}/{name}")


def vector(method, name):
    """A reference case: (inputs, expected, tolerance as keywords for pytest.approx)."""
    cases = json.loads((ROOT / "tests" / "vectors" / f"{method}.json").read_text())
    case = next(case for case in cases if case["name"] == name)
    return case["inputs"], case["expected"], case["tolerance"]


def tiny_image_text(folder, kind):
    """Save a random "clip" or "siglip" for 32 x 32 images, which spells letter by letter."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, processors

    letters = ["<pad>", "<unk>", *map(chr, range(32, 127)), "<end>"]
    end = len(letters) - 1
    spelling = Tokenizer(models.BPE({x: n for n, x in enumerate(letters)}, [], unk_token="<unk>"))
    spelling.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", end)])
    saved = transformers.PreTrainedTokenizerFast(tokenizer_object=spelling, pad_token="<pad>")
    saved.save_pretrained(folder)

    sizes = {"hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(letters), "max_position_embeddings": 40}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": end}
    vision = sizes | {"image_size": 32, "patch_size": 8}
    name = {"clip": "CLIP", "siglip": "Siglip"}[kind]
    options = {"projection_dim": 12} if kind == "clip" else {}
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=vision, **options
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, f"{name}Model")(config).eval()
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.logit_scale.data.fill_(4.6)
    model.save_pretrained(folder)
    size = {"size": {"height": 32, "width": 32}, "crop_size": 32}
    getattr(transformers, f"{name}ImageProcessor")(**size).save_pretrained(folder)
    return model
