"""The smallest script on `common`, with flags that inject faults. It tests the run guarantees."""

import copy
import errno
import os
import resource
import signal
import time

import torch
from torch import nn

from common import distributed, flags
from common.cli import Parser
from common.data.files import output_file, write_text
from common.errors import Unreadable
from common.job import Job
from common.launch import launch
from common.loader import EvalLoader, TrainLoader
from common.optim import EMA, adamw, set_lr, shard
from common.precision import evaluating
from common.run import Run
from common.schedules import cosine
from common.sync_bn import convert_sync_bn


def parse_args(argv=None):
    parser = Parser(__doc__, "toy", {"tiny": {"epochs": 4}}, data_flags=["data"])
    parser.run_files.append("scores/*.csv")
    parser.set_defaults(batch_size=12, workers=0, log_every=1)
    add = parser.group("toy")
    add("--data", None, "only selects the preset")
    add("--dropout", 0.0, "dropout", type=flags.share)
    add("--sync_bn", True, "synchronise BatchNorm", type=flags.boolean)
    add("--norm", True, "use BatchNorm", type=flags.boolean)
    add("--bad", [], "unreadable samples", type=int, nargs="*")
    add("--start", None, "a starting file, which is not read", type=flags.path)
    add("--baseline", 1e9, "the error to beat", type=float)
    add = parser.group("faults", kind="action")
    add("--size", 61, "samples; 61 leaves a last batch of one", type=int)
    add("--pause", 0.0, "seconds to sleep in each step", type=float)
    add("--fault", None, "strikes the last rank: nan, raise, kill, term, oom or full")
    add("--at", [], "in these steps, counted from 1", type=int, nargs="*")
    return parser.resolve(argv)


class Points:
    def __init__(self, args):
        self.size, self.bad = args.size, args.bad

    def __len__(self):
        return self.size

    def load(self, index, rng):
        if index in self.bad:
            raise Unreadable(f"point{index}", "bad on purpose")
        x = torch.sin(index * torch.arange(1.0, 5.0))
        noise = torch.randn(4) + torch.from_numpy(rng.normal(size=4)).float()
        return {"x": x + 0.1 * noise, "y": x.sum()}


def strike(fault, x):
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        return x  # once is enough
    if fault == "raise":
        raise ValueError("the injected fault")
    if fault == "oom":
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        # Linux would grant these untouched pages, and kill the process once it used them.
        return [torch.empty(half, dtype=torch.uint8) for _ in range(3)]
    if fault == "full":  # from now on, no write to any file succeeds
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        raise OSError(errno.ENOSPC, "No space left on device")
    if fault in ("kill", "term"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGTERM)
    return x * torch.nan if fault == "nan" else x


def evaluate(model, loader, args):
    sums = torch.zeros(2, dtype=torch.float64, device=distributed.device())
    with evaluating(model, args):
        for batch in loader:
            sums[0] += (model(batch["x"])[:, 0] - batch["y"]).square().sum()
            sums[1] += len(batch["x"])
    error, count = distributed.all_sum(sums).tolist()
    return {"error": error / count, "count": int(count)}


def train(args):
    loader, val_loader = TrainLoader(Points(args), args), EvalLoader(Points(args), args)
    norm = nn.BatchNorm1d(4) if args.norm else nn.Identity()
    layers = [nn.Linear(4, 16, bias=False), nn.Unflatten(1, (4, 4)), norm, nn.Flatten(), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Dropout(args.dropout), nn.Linear(16, 1))
    if args.sync_bn:
        convert_sync_bn(model)
    net = distributed.wrap(model.to(distributed.device()), args.compile)
    ema, optimizer = EMA(model), shard(adamw(model, 0.01, 0.1), args.shard_optimizer)
    with Run(args, {"samples": args.size}, model=model, ema=ema.model, optimizer=optimizer) as run:
        for batch in run.batches(loader):
            time.sleep(args.pause)
            if run.step + 1 in args.at and distributed.rank() == distributed.world_size() - 1:
                batch["x"] = strike(args.fault, batch["x"])
            with run.forward(net):
                loss = (net(batch["x"])[:, 0].float() - batch["y"]).square().mean()
            if run.backward(loss):
                set_lr(optimizer, cosine(run.step, loader.total_steps, 0.03, 0.001))
                optimizer.step()
                ema.update(0.5)
            run.log(loss=loss)
            if run.eval_due:
                metrics = evaluate(ema.model, val_loader, args)
                run.log_eval(metrics, score=-metrics["error"])
                run.compare("error", metrics["error"], args.baseline, "a guess", True)


def predict(args):
    def compute(batch):
        if set(batch["index"].tolist()) & set(args.at):
            time.sleep(0.5)  # for rank 0 to keep the batches before this one
            strike(args.fault, None)
        pairs = zip(batch["x"], batch["y"], strict=True)
        return [{"x": x.numpy(), "y": float(y)} for x, y in pairs]

    output = output_file(args.output, "rows.txt")
    faultless = copy.copy(args)
    faultless.fault = faultless.at = None
    with Job(output, faultless, [args.input]) as job:
        for row in job.run(EvalLoader(Points(args), args), compute):
            print(row["index"], flush=True)
        if distributed.is_main():
            lines = [f"{row['index']} {row['x'].tolist()} {row['y']}\n" for row in job.rows()]
            write_text(output, "".join(lines))


if __name__ == "__main__":
    launch(parse_args, train=train, predict=predict)
