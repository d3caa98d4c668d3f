"""What a loader must leave alone."""

import gc
import pickle
import weakref

import pytest
import torch

from common import distributed, machine
from common.loader import EvalLoader, TrainLoader, as_batch, examples, gather
from tests import toy
from tests.helpers import on_ranks


class Garbage:
    pass


class Collects:
    """Reports whether its process freed a piece of garbage from before the loader started."""

    def __init__(self):
        garbage = Garbage()
        garbage.cycle = garbage
        self.garbage = weakref.ref(garbage)

    def __len__(self):
        return 1

    def load(self, index, rng):
        gc.collect()
        return {"freed": self.garbage() is None, "draw": torch.rand(())}


def test_default_workers_go_by_the_bytes_of_a_batch_and_change_no_sample(monkeypatch):
    asked, args = [], toy.parse_args(["--bad", "0"])
    args.global_batch = args.batch_size
    monkeypatch.setattr(machine, "loader_workers", lambda size: asked.append(size) or 0)

    def first_batches():
        training = next(TrainLoader(toy.Points(args), args).between(0, 1))[0]
        return training, next(iter(EvalLoader(toy.Points(args), args, batch_size=5)))

    chosen, state = first_batches(), torch.get_rng_state()
    assert not asked
    args.workers = None
    torch.testing.assert_close(first_batches(), chosen, rtol=0, atol=0)
    assert asked == [12 * 20, 5 * 20]  # a sample has five floats
    assert torch.equal(state, torch.get_rng_state())


def loader_results():
    gc.disable()
    state = torch.get_rng_state()
    batches = [list(EvalLoader(Collects(), toy.parse_args(["--workers", n]))) for n in "10"]
    return batches, torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_a_loader_spares_the_garbage_and_the_generators_of_its_rank():
    ([[forked], [inline]], undisturbed), *_ = on_ranks(loader_results, ranks=1)
    assert not forked["freed"] and inline["freed"]
    assert forked["draw"] == inline["draw"] and undisturbed


def test_gather_sends_a_view_without_the_rest_of_its_tensor(monkeypatch):
    whole, sent = torch.randn(48, 1000), []
    monkeypatch.setattr(distributed, "all_objects", lambda mine: sent.append(mine) or [mine])
    assert torch.equal(gather([{"index": torch.tensor([0]), "x": whole[:1]}])["x"], whole[:1])
    assert len(pickle.dumps(sent)) < 2 * whole[:1].nbytes


class Products:
    def __len__(self):
        return 2

    def load(self, index, rng):
        return {"x": torch.eye(3) @ torch.full((3, 3), 1 / 3), "half": torch.ones(2).half()}


def test_autocast_on_the_cpu_changes_no_sample():
    def batches():
        loader = EvalLoader(Products(), toy.parse_args(["--workers", "0"]))
        return [*loader, as_batch(examples(Products(), 2))]

    with torch.autocast("cpu", torch.bfloat16):
        found = batches()
    torch.testing.assert_close(found, batches(), rtol=0, atol=0)
