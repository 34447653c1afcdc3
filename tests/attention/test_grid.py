import random

import pytest

from flashnorm.attention import resident_grid as grid
from flashnorm.attention.kernels.resident.config import Shares
from flashnorm.verify.problems import Forward, Problem
from tests.support.stand_in import plans_of, stand_in_gpu


def count(shares):
    early = shares.total // 2
    assert early * shares.first_weight + (shares.total - early) * shares.second_weight < 4096
    return shares.total


def test_plans_are_launchable_and_within_their_memory_allowance():
    draw = random.Random(0)
    for _ in range(500):
        columns, sequences, tiles, max_splits = (int(2 ** draw.uniform(0, bits)) for bits in (8, 17, 12, 8))
        assert 1 <= count(grid.forward_shares(columns, 132, tiles)) <= tiles
        assert 1 <= count(grid.packed_backward_shares(columns, 132, tiles, draw.choice([1, 4, 64]))) <= tiles
        shares, splits = grid.backward_shares_and_splits(columns, 132, sequences, tiles, max_splits - 1)
        assert 1 <= count(shares) <= sequences
        assert 1 <= splits <= max(max_splits - 1, 1)


def test_a_large_batch_takes_a_long_wave_and_a_short_one_without_splitting():
    assert grid.forward_shares(4, 120, 12000) == Shares(60, 2, 1)
    assert grid.backward_shares_and_splits(4, 120, 768, 4, 4) == (Shares(60, 17, 9), 1)


def test_a_small_batch_takes_one_wave():
    assert grid.forward_shares(4, 120, 300) == Shares(30)


def test_one_long_sequence_is_split_over_the_gpu():
    shares, splits = grid.backward_shares_and_splits(4, 132, 1, 800, 800)
    assert (shares, splits) == (Shares(1), 33)


@pytest.mark.parametrize(
    ("batch", "keys", "route"), [(1, 8192, "decoding"), (1, 65536, "streaming"), (9, 65536, "decoding")]
)
def test_a_lone_query_streams_where_a_cluster_has_too_few_splits(batch, keys, route):
    with stand_in_gpu():
        (plan,) = plans_of(Forward(Problem(32, 128, 1, keys, batch=batch, group=8)))
    assert plan.route.name == route
