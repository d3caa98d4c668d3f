"""BatchNorm and collectives on two ranks."""

import copy
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import nn

from common import distributed
from common.data import fingerprints, video
from common.data.video_index import index_videos
from common.errors import UserError
from common.sync_bn import convert_sync_bn
from tests import toy
from tests.helpers import on_ranks

pytestmark = pytest.mark.slow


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


def wait_for_rank_0():
    """With half a second in place of half an hour. A `main_first` block outlasts that."""
    distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
    with distributed.main_first():
        time.sleep(distributed.is_main())
    time.sleep(distributed.is_main())
    assert distributed.all_objects(distributed.rank()) == [0, 1]
    if distributed.is_main():
        time.sleep(1)
    else:
        with pytest.raises(RuntimeError, match="Timed out"):
            distributed.all_sum(torch.zeros(1))


def test_ranks_wait_for_long_work_on_rank_0_but_not_in_a_step():
    assert on_ranks(wait_for_rank_0) == [None, None]


def shared_work(paths):
    seen = []

    def square(number):
        seen.append(number)
        if number < 0:
            raise UserError(f"bad {number}")
        return number**2

    assert distributed.shared_map(square, range(100), threads=3) == [n**2 for n in range(100)]
    assert len(seen) == 50 and distributed.shared_map(square, []) == []
    with pytest.raises(UserError, match="bad -7"):
        distributed.shared_map(square, [0, 1, 2, -7, -8])
    args = toy.parse_args(["--workers=0", "--max_bad_share=0.5"])
    args.cache_dir = paths[0].parent / f"cache{distributed.rank()}"  # as on two machines
    frames = [index_videos(paths, args, False).records["frames"].tolist() for _ in range(2)]
    return fingerprints.hashes(paths).tolist(), frames


def test_ranks_share_work_on_files_and_agree_on_results_and_errors(tmp_path):
    paths = [tmp_path / f"{count}.mp4" for count in range(40)]
    paths[0].touch()
    for count in range(1, 40):
        video.write_video(paths[count], np.zeros((count, 16, 16, 3), np.uint8), 4)
    expected = fingerprints.hashes(paths).tolist(), [list(range(1, 40))] * 2
    assert on_ranks(shared_work, paths) == [expected] * 2
