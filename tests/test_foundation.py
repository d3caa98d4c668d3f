"""The parts of `common` that need no run: sampler, flags, schedules, optimiser and collectives."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from common import checkpoint, distributed, report
from common.data.files import write_atomically
from common.errors import RunError, UserError
from common.loader import EvalLoader
from common.meters import AverageMeter
from common.optim import EMA, adamw, clip_each_, set_lr
from common.sampler import Sampler
from common.schedules import cosine, one_cycle
from common.sync_bn import convert_sync_bn
from tests import toy
from tests.helpers import on_ranks, vector


@given(
    st.integers(1, 60), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(0, 9)
)
def test_ranks_share_each_sample_once_with_weights_that_make_the_mean(
    size, ranks, each, passes, seed
):
    assume(size >= ranks * each)
    sampler = Sampler(size, ranks * each, seed, passes)
    seen = []
    for step in range(sampler.steps_per_epoch):
        weights = np.zeros(size)
        for rank in range(ranks):
            shards = list(sampler._shards(step, step + 1, rank, ranks))
            assert [shard.closes_update for shard in shards] == [False] * (len(shards) - 1) + [True]
            for shard in shards:
                weights[shard.indices] += shard.weight / len(shard.indices) / ranks
        used = np.flatnonzero(weights)
        assert weights[used] == pytest.approx(1 / len(used))
        seen += used.tolist()
    assert sorted(seen) == list(range(size))


def test_order_changes_with_epoch_and_seed_and_drop_last_drops():
    orders = [np.concatenate(Sampler(50, 8, s).batches(e)).tolist() for s in (0, 1) for e in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert [len(batch) for batch in Sampler(50, 8, 0, drop_last=True).batches(0)] == [8] * 6


def test_buckets_reference():
    inputs, expected, _ = vector("tagger", "buckets")
    buckets = [np.array(ids) for ids in inputs["buckets"].values()]
    for epoch in range(2):
        batches = Sampler(7, inputs["global_batch"], 0, buckets=buckets).batches(epoch)
        assert sum(map(len, batches)) == expected["length"]
        assert set(np.concatenate(batches)) == set(np.concatenate(buckets))
        assert all(any(set(batch) <= set(bucket) for bucket in buckets) for batch in batches)


def test_precedence_is_preset_then_config_then_command_line(tmp_path):
    config = tmp_path / "flags.yaml"
    config.write_text(
        "\ufeffbatch-size: 3\r\ndropout: 1e-1\r\nbad: [1, 2]\r\nnorm: no\r\nnproc:\r\n"
    )
    args = toy.parse_args(["--config", str(config), "--batch-size=5"])
    assert (args.epochs, args.batch_size, args.dropout, args.bad) == (4, 5, 0.1, [1, 2])
    assert args.demo and args.norm is False
    args = toy.parse_args(["--data", "x"])
    assert (args.preset, args.epochs, args.demo) == ("paper", 10, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch 3", "unknown flag --batch; try --batch_size"),
        ("--epochs 0", "--epochs: expected a whole number above 0"),
        ("--dropout nan", "--dropout: expected a number from 0 to 1"),
        ("--norm maybe", "--norm: expected true or false"),
        ("--mode eval", "needs --checkpoint"),
        ("--resume 1", "--out_dir"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_bad_flags(words, message):
    with pytest.raises(UserError, match=message):
        toy.parse_args(words.split())


@pytest.mark.parametrize(
    "text",
    [
        "epochs: [",
        "- 1",
        "epoch: 3",
        "epochs: many",
        "epochs:",
        pytest.param("[" * 2000, id="nested"),
    ],
)
def test_bad_config_is_named(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        toy.parse_args(["--config", str(tmp_path / "bad.yaml")])


def test_a_flag_of_another_mode_says_so():
    assert toy.parse_args(["--input", "x"])._flags.notes == [
        "--input has no effect with --mode train"
    ]


def test_one_cycle_reference():
    inputs, expected, tolerance = vector("tagger", "one_cycle")
    lr, beta1 = zip(*(one_cycle(step, 20, inputs["peak"]) for step in range(20)), strict=True)
    assert lr == pytest.approx(expected["lr"], **tolerance, abs=0)
    assert beta1 == pytest.approx(expected["beta1"], **tolerance)


@pytest.mark.parametrize("total", range(1, 8))
def test_one_cycle_trains_in_very_short_runs(total):
    rates = [one_cycle(step, total, 1.0)[0] for step in range(total)]
    assert min(rates) > 0 and 0.5 < max(rates) <= 1


def test_cosine():
    values = [cosine(step, 7, 1.0, 0.2, warmup=3) for step in (0, 1, 2, 3, 5, 7)]
    assert values == pytest.approx([0, 0.5, 1, 1, 0.6, 0.2])


def test_average_meter():
    meter = AverageMeter()
    meter.update(1.0, 3)
    meter.update(5.0)
    assert meter.mean == 2


def test_ema_reference_averages_statistics_and_copies_counters():
    inputs, expected, tolerance = vector("tagger", "ema")
    model = nn.BatchNorm1d(2)
    ema = EMA(model)
    for values, wanted in zip(inputs["values"], expected["weight_after_each"], strict=True):
        with torch.no_grad():
            model.weight[:] = model.running_mean[:] = torch.tensor(values)
        model.num_batches_tracked += 1
        ema.update(inputs["decay"])
        assert ema.model.weight.tolist() == pytest.approx(wanted, **tolerance)
    wanted = expected["correct_running_mean"]
    assert ema.model.running_mean.tolist() == pytest.approx(wanted, **tolerance)
    assert ema.model.num_batches_tracked == 3


def test_schedules_reach_the_right_groups():
    optimizer = adamw(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 1, 1, lr_scales={"1": 0.5})
    set_lr(optimizer, 0.2, beta1=0.8, weight_decay=0.3)
    groups = [(g["lr"], g["weight_decay"], g["betas"][0]) for g in optimizer.param_groups]
    assert groups == [(0.2, 0.3, 0.8), (0.2, 0, 0.8), (0.1, 0.3, 0.8), (0.1, 0, 0.8)]


def test_clip_each():
    small, large = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    small.grad, large.grad = torch.tensor([0.3, 0.4]), torch.tensor([30.0, 40.0])
    clip_each_([small, large, nn.Parameter(torch.zeros(1))], 1.0)
    assert [*small.grad, *large.grad] == pytest.approx([0.3, 0.4, 0.6, 0.8])


def norm_results():
    """Five rows, split 3 + 2 on two ranks, through three kinds of BatchNorm and a gather."""
    from timm.layers import BatchNormAct2d

    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 1), BatchNormAct2d(3), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(8, affine=False)).double()
    keys = list(model.state_dict())
    convert_sync_bn(model)
    assert list(model.state_dict()) == keys
    x, target = torch.randn(5, 2, 2, 2).double(), torch.randn(5, 8).double()
    rows = torch.arange(5).tensor_split(distributed.world_size())[distributed.rank()]
    total = distributed.all_cat((model(x[rows]) * target[rows]).sum(0, keepdim=True)).sum(0)
    (total.square().sum() / distributed.world_size()).backward()
    grads = {name: distributed.all_sum(p.grad) for name, p in model.named_parameters()}
    return grads, model.state_dict(), copy.deepcopy(model).eval()(x).detach()


def test_sync_bn_and_gather_on_two_ranks_equal_one_process():
    for result in on_ranks(norm_results):
        torch.testing.assert_close(result, norm_results(), rtol=1e-9, atol=1e-9)


class Collects:
    """Reports whether its process freed a piece of garbage from before the loader started."""

    def __init__(self):
        garbage = NotATensor()
        garbage.cycle = garbage
        self.garbage = weakref.ref(garbage)

    def __len__(self):
        return 1

    def load(self, index, rng):
        gc.collect()
        return {"freed": self.garbage() is None, "draw": torch.rand(())}


def loader_results():
    gc.disable()
    state = torch.get_rng_state()
    batches = [list(EvalLoader(Collects(), toy.parse_args(["--workers", n]))) for n in "10"]
    return batches, torch.equal(state, torch.get_rng_state())


def test_a_loader_spares_the_garbage_and_the_generators_of_its_rank():
    ([[forked], [inline]], undisturbed), *_ = on_ranks(loader_results, ranks=1)
    assert not forked["freed"] and inline["freed"]
    assert forked["draw"] == inline["draw"] and undisturbed


class NotATensor:
    pass


def test_checkpoints_are_data(tmp_path):
    torch.save({"model": NotATensor()}, tmp_path / "code.pt")
    (tmp_path / "text.pt").write_text("hello")
    torch.save({"format": 2}, tmp_path / "future.pt")
    for name, message in (("code", "unpickled"), ("text", "not a checkpoint"), ("future", "newer")):
        with pytest.raises(UserError, match=message):
            checkpoint.load(tmp_path / f"{name}.pt")


def test_numpy_scalars_in_published_checkpoints_load(tmp_path):
    torch.save({"lr": np.float64(0.5)}, tmp_path / "published.pth")
    assert checkpoint.load(tmp_path / "published.pth") == {"lr": 0.5}


def test_wrapped_keys_load_and_others_are_named():
    source, target = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2))
    wrapped = {f"_orig_mod.module.{name}": value for name, value in source.state_dict().items()}
    checkpoint.load_weights(target, wrapped, "file")
    assert torch.equal(source[0].weight, target[0].weight)
    with pytest.raises(UserError, match=r"1 missing \(0.bias\).*0.weight is \[3\]"):
        checkpoint.load_weights(target, {"0.weight": torch.zeros(3)}, "file")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(RunError, match="No space"), write_atomically(path) as temporary:
        temporary.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_report_keeps_text_as_text_and_replaces_a_section(tmp_path):
    for step, caption in enumerate(["earlier", "<script>x</script>"]):
        picture = report.Picture(Image.new("RGB", (2, 2)), caption)
        report._add_section(tmp_path, step, "<b>", [picture])
    report._write(tmp_path, "<i>", [{"step": 1, "val/<u>": 1.0}, {"step": 2, "val/<u>": 2.0}])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "<i>", "<u>", "earlier", "http"))


def test_a_config_means_what_the_command_line_would(tmp_path):
    (config := tmp_path / "c.yaml").write_text("epochs: 020\ndata: 1.10\nwandb: no\nnorm: off\n")
    args = toy.parse_args(["--config", str(config)])
    assert (args.epochs, args.data, args.wandb, args.norm) == (20, "1.10", "no", False)
    for text, message in (("seed: 1\nseed: 2", "seed twice"), ("data: {a: 1}", "not a section")):
        config.write_text(text)
        with pytest.raises(UserError, match=message):
            toy.parse_args(["--config", str(config)])
