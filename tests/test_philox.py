"""Dropout's mask. The kernels draw the same one as the reference, which the accuracy rule shows."""

import itertools

import pytest
import torch

from flashnorm import reference
from flashnorm.device import philox
from flashnorm.runtime.seeds import fixed_seed


def masks(rate, seed=1, shape=(4, 4, 512, 512)):
    sample, head, row = [torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape[:3])]
    with fixed_seed.set_to(seed):
        return reference.dropout(torch.ones(shape), rate, sample, head, row)


def test_it_is_philox():
    """Random123's known answer for seven rounds, with a counter and a key of 0."""
    words = philox.philox_states([torch.tensor(0, dtype=torch.int32)] * 4, reference.multiply_wide)[-1]
    assert [int(word) % 2**32 for word in words] == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


@pytest.mark.parametrize("rate", [1e-9, 0.001, 0.05, 0.1, 1 / 3, 0.999, 1 - 1e-9])
def test_the_chance_is_the_rate_and_the_factor_undoes_it(rate):
    _, digits, factor = philox.Dropout.of(rate, None)
    chance = sum(-digit << place for place, digit in enumerate(digits)) / 2**philox.DIGITS
    assert abs(1 - chance - rate) < 2e-5
    assert chance * factor == pytest.approx(1)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_share_that_is_dropped(rate):
    dropped = masks(rate) == 0
    assert abs(float(dropped.float().mean()) - rate) < 4 * (rate * (1 - rate) / dropped.numel()) ** 0.5


@pytest.mark.sweep
def test_the_share_is_right_to_within_a_ten_thousandth():
    shares = [(masks(0.1, seed) == 0).float().mean() for seed in range(0, 4000, 100)]
    assert abs(float(torch.stack(shares).mean()) - 0.1) < 1e-4


def test_no_two_places_go_together():
    first, second = [((masks(0.1, seed) == 0).float() - 0.1) / 0.3 for seed in (1, 99)]
    neighbours = [first.roll(step, axis) for axis in (2, 3) for step in (1, 2, 4, 8, 16, 64)]
    for other in (second, first.roll(1, 0), first.roll(1, 1), *neighbours):
        assert abs(float((first * other).mean())) < 4 * first.numel() ** -0.5


def test_no_two_elements_of_a_block_go_together():
    dropped = ((masks(0.1) == 0).float() - 0.1) / 0.3
    blocks = dropped.view(16, 32, 16, 32, 16).transpose(2, 3).reshape(-1, 256)
    correlations = blocks.T @ blocks / len(blocks)
    pairs = torch.tensor([*itertools.combinations(range(256), 2)])
    assert float(correlations[*pairs.T].abs().max()) < 5.5 * len(blocks) ** -0.5
