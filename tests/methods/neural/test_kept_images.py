"""Resized stimuli that are kept between epochs."""

import errno
import multiprocessing
import os
import pickle
from types import SimpleNamespace

import torch

from common import distributed
from common.data.parallel import shared_by_ranks
from common.methods.neural.stimuli import KeptImages
from tests.helpers import on_ranks


def image(number):
    return torch.arange(number, number + 48).byte().view(4, 4, 3).permute(2, 0, 1)


def made_again(kept, indices):
    """Those that were not kept. All must come out right."""
    made = []
    for index in indices:
        found = kept.get(index, lambda index=index: made.append(index) or image(index))
        assert found.equal(image(index))
    return made


def keep_in_a_worker_of_each_rank():
    with shared_by_ranks():
        kept = KeptImages(5, 4)
    if distributed.is_main():
        KeptImages(5, 4)  # outside that block, one rank alone may make one
    mine = [distributed.rank(), distributed.rank() + 2]
    worker = multiprocessing.get_context("fork").Process(target=made_again, args=(kept, mine))
    worker.start()
    worker.join()
    distributed.barrier()
    return made_again(kept, range(4))


def test_workers_and_ranks_share_what_any_has_made():
    assert on_ranks(keep_in_a_worker_of_each_rank) == [[], []]


def test_a_pickled_copy_touches_no_file(monkeypatch):
    copy = pickle.loads(pickle.dumps(KeptImages(5, 4)))
    monkeypatch.delattr(os, "pread")
    monkeypatch.delattr(os, "pwrite")
    assert made_again(copy, [0, 0]) == [0, 0]


def test_a_small_or_full_disk_costs_only_time(monkeypatch, tmp_path, capsys):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=2 * 3 * 48))
    kept = KeptImages(5, 4)
    assert "room for 3 of the 5" in capsys.readouterr().err and not os.listdir(tmp_path)
    assert made_again(kept, [0, 1, 4, 0, 1, 4]) == [0, 1, 4, 4]
    monkeypatch.setattr(os, "pwrite", full)
    assert made_again(kept, [0, 2, 2]) == [2, 2]
    assert "No space left" in capsys.readouterr().err
