import random

from flashnorm.attention import resident_grid as grid


def test_plans_are_launchable_and_within_their_memory_allowance():
    draw = random.Random(0)
    for _ in range(500):
        columns, sequences, tiles, max_splits = (int(2 ** draw.uniform(0, bits)) for bits in (8, 17, 12, 8))
        assert 1 <= grid.forward_shares(columns, 132, tiles) <= min(tiles, 4095)
        shares, splits = grid.backward_shares_and_splits(columns, 132, sequences, tiles, 2 * tiles, max_splits - 1)
        assert 1 <= shares <= min(sequences, 4095)
        assert 1 <= splits <= max(max_splits - 1, 1)


def test_a_large_batch_fills_one_wave_without_splitting():
    assert grid.forward_shares(4, 120, 7000) == 30
    assert grid.backward_shares_and_splits(4, 120, 768, 4, 8, 4) == (30, 1)


def test_one_long_sequence_is_split_over_the_gpu():
    shares, splits = grid.backward_shares_and_splits(4, 132, 1, 800, 800, 800)
    assert (shares, splits) == (1, 33)
