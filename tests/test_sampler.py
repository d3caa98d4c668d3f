"""Which samples make each batch."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from common.sampler import Sampler
from tests.helpers import vector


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
            shards = list(sampler.shards(step, step + 1, rank, ranks))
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


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("buckets", [None, [np.arange(20), np.arange(20, 59)]])
def test_smaller_passes_change_no_update(drop_last, buckets):
    def updates(pass_size):
        sampler, found = Sampler(59, 12, 0, 2, drop_last, buckets, pass_size), [{}]
        for shard in sampler.shards(1, 8, rank=0, ranks=1):
            assert len(shard.indices) <= pass_size
            for index in shard.indices:
                key = shard.epoch, index
                found[-1][key] = found[-1].get(key, 0) + shard.weight / len(shard.indices)
            found += [{}] * shard.closes_update
        return found

    assert updates(3) == [pytest.approx(update) for update in updates(12)]
