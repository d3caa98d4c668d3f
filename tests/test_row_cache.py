"""The cache of rows, when it is shared, damaged in use, or on a full disk."""

import errno
import os

import numpy as np
import pytest
import torch

from common.errors import RunError
from common.loader import EvalLoader
from common.row_cache import RowCache
from tests.toy import parse_args

EXPECTED = torch.arange(10.0)[:, None].expand(10, 3)


class Numbers(list):
    def load(self, index, rng):
        return {"row": torch.full([3], float(self[index]))}


def opened(folder, code="a = 1"):
    (folder / "maker.py").write_text(code)
    return RowCache(folder, np.dtype((np.float32, 3)), ["data"], [str(folder / "maker.py")])


def filled(rows, compute=lambda batch: batch["row"]):
    rows.fill(EvalLoader(Numbers(range(10)), parse_args(["--workers=0"]), batch_size=4), compute)
    return rows


def test_two_jobs_fill_one_entry_and_damage_in_use_is_noticed(tmp_path):
    first, second = opened(tmp_path), opened(tmp_path)
    filled(first, lambda batch: filled(second).floats(batch["index"].tolist()))
    assert torch.equal(first.floats(range(10)), EXPECTED)
    assert torch.equal(second.floats(range(10)), EXPECTED)
    first.path.write_bytes(bytes(first.path.stat().st_size))
    with pytest.raises(RunError, match="damaged while in use"):
        first.floats([0])


def test_new_code_replaces_an_entry_once_no_job_uses_it(tmp_path):
    old = filled(opened(tmp_path))
    opened(tmp_path, "a = 2")
    assert old.path.exists()
    del old
    new = opened(tmp_path, "a = 3")
    assert list(tmp_path.glob("*.rows")) == [new.path]


def test_a_full_disk_loses_no_row(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    assert torch.equal(filled(opened(tmp_path)).floats(range(10)), EXPECTED)


def test_rows_that_are_not_finite_are_refused(tmp_path):
    with pytest.raises(RunError, match="not finite"):
        filled(opened(tmp_path), lambda batch: 1 / batch["row"])
