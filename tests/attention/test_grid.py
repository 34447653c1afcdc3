import random

import pytest

from flashnorm.attention import resident_grid as grid
from flashnorm.attention import streaming_grid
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


@pytest.mark.parametrize(
    ("key_blocks", "tiles", "heads"), [(6, 1, 1), (48, 1, 4), (128, 1, 8), (20, 7, 2), (384, 26, 8)]
)
def test_a_group_is_shared_out_while_sms_would_idle(key_blocks, tiles, heads):
    assert streaming_grid.heads_per_cta(8, key_blocks, tiles, 0, 132, even=True) == heads


def test_every_split_of_the_last_wave_has_a_tile_and_an_sm():
    draw = random.Random(0)
    for _ in range(500):
        ctas, heads, tiles = draw.randint(1, 600), draw.randint(1, 8), draw.randint(0, 40)
        whole, splits = streaming_grid.split_last_wave(ctas, heads, tiles, 132)
        assert (whole, splits) == (ctas, 1) or (whole % 132 == 0 and splits <= min(tiles, 132 // (ctas - whole)))
    assert streaming_grid.split_last_wave(150, 1, 14, 132).splits > 2


@pytest.mark.parametrize(
    ("head_dim", "queries", "forward", "backward"),
    [(64, 128, 128, 128), (64, 129, 192, 128), (80, 106, 128, 64), (72, 270, 192, 96), (128, 256, 128, 64)],
)
def test_tiles_are_small_unless_larger_ones_would_be_fewer(head_dim, queries, forward, backward):
    with stand_in_gpu():
        plans = plans_of(Problem(8, head_dim, queries, 1000, batch=32))
    rows = {x.name: x.config.rows for plan in plans for x in plan.program.kernels if x.name.startswith("Streaming")}
    assert rows == {"StreamingForward": forward, "StreamingBackward": backward}
