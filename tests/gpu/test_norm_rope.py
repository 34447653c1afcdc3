"""`norm_rope` as a kernel of its own."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from tests.support.problems import NORM_ROPE, assert_identical, assert_passed, assert_rule, each, leaves_of

each_kind = each(NORM_ROPE)


@each_kind
def test_the_rule_at_any_number_of_tokens(problem):
    for tokens in (0, 1, 129, 5000):
        assert_rule(replace(problem, queries=tokens if isinstance(problem.queries, int) else (tokens,)))


@each_kind
def test_awkward_layouts_give_the_same_bits_and_stay_unchanged(problem):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    padded = {name: torch.nn.functional.pad(x, (0, 8))[..., :-8] for name, x in tensors.items()}
    shifted = {name: torch.nn.functional.pad(x, (1, 0))[..., 1:] for name, x in tensors.items()}
    for awkward in (padded, shifted):
        assert_identical(problem.run(flashnorm, awkward), expected)
        assert_identical(awkward, tensors)


def test_more_than_2_to_the_31_elements():
    problem = replace(NORM_ROPE["qwen"], batch=1, queries=4096)
    small = problem.tensors("cuda")
    copies = 2**31 // small["q"].numel() + 2
    results = problem.run(flashnorm, small | {name: small[name].repeat(copies, 1, 1, 1) for name in ("q", "upstream")})
    assert_passed(accuracy.judge(problem, small, {name: results[name][-1:] for name in ("out", "dq")}))


def test_torch_compile_with_changing_lengths():
    problem = NORM_ROPE["qwen"]
    compiled = torch.compile(problem.call, fullgraph=True)
    for tokens in (50, 77, 300):
        tensors = replace(problem, queries=tokens).tensors("cuda")
        leaves, expected = leaves_of(tensors), problem.run(flashnorm, tensors)
        out = compiled(flashnorm, tensors | leaves)
        out.backward(tensors["upstream"])
        assert_identical({"out": out} | {f"d{name}": x.grad for name, x in leaves.items()}, expected)


def test_tables_get_no_gradient():
    tensors = {name: x.requires_grad_() for name, x in NORM_ROPE["qwen"].tensors("cuda").items()}
    NORM_ROPE["qwen"].call(flashnorm, tensors).sum().backward()
    assert (tensors["q_cos"].grad, tensors["q_sin"].grad) == (None, None)


def test_what_is_too_wide_is_refused():
    x = torch.ones(1, 1, 16392, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="16384 channels"):
        flashnorm.norm_rope(x, flashnorm.Norm("rms"))
