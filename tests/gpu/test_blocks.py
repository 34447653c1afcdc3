"""`norm_mlp`, the loss, adapters and fp32 streams: the accuracy rule, hard inputs, and PyTorch's own machinery."""

import random
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime import cache
from flashnorm.verify import accuracy
from flashnorm.verify.block_problems import LossProblem, MlpProblem
from flashnorm.verify.checks import BLOCK_CHECKS
from tests.gpu import test_linear as linear
from tests.gpu import test_linear_pytorch as under_pytorch
from tests.support.block_problems import (
    BLOCK_FAMILIES,
    GATE_TROUBLES,
    LOSS_TROUBLES,
    LOSSES,
    MLPS,
    OVERWRITTEN,
    assert_ignored_rows_have_no_say,
    assert_kept_tensors_survive_while_others_hold_them,
    assert_rows_are_independent,
    early_in_training,
    random_block_problem,
    small_chunks,
    troubled_loss,
    with_scaled_gate,
)
from tests.support.linear_problems import RMS, TROUBLES, routed, troubled
from tests.support.problems import (
    assert_identical,
    assert_opcheck,
    assert_passed,
    assert_rule,
    each,
    leaves_of,
)

PUBLIC = MLPS | LOSSES


@pytest.fixture
def fused():
    with routed(fused=True), small_chunks():
        yield


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def either_route(request):
    with routed(fused=request.param), small_chunks():
        yield


@each(BLOCK_CHECKS)
def test_what_verify_checks(problem):
    assert_rule(problem)


@each(BLOCK_FAMILIES)
def test_any_number_of_rows(problem, either_route):
    for rows in (1, 127, 129, 257, 8193 if isinstance(problem, LossProblem) else 65537):
        # For one token, a row of lora_a's gradient has the error of a single number. The worst of eight is chance.
        adapters = {"rank": 64} if rows == 1 and getattr(problem, "rank", 0) else {}
        assert_rule(replace(problem, rows=rows, **adapters))


@each(BLOCK_FAMILIES)
def test_no_rows(problem):
    problem = replace(problem, rows=0)
    tensors = problem.tensors("cuda")
    results, expected = problem.run(flashnorm, tensors), problem.run(flashnorm.reference, tensors)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(24))
def test_random_options_and_shapes(seed, fused):
    problem = random_block_problem(seed)
    assert_rule(problem)
    assert_rule(replace(problem, rows=random.Random(seed).randint(10_000, 20_000)))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", flashnorm.reference.ACTIVATIONS)
def test_every_activation(activation, gated, either_route):
    assert_rule(replace(MLPS["bare"], activation=activation, gated=gated))


@each(MLPS)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_hard_values(problem, trouble, either_route):
    assert_rule(problem, troubled(problem, trouble, "cuda"))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("trouble", GATE_TROUBLES)
def test_hard_gates(trouble, activation, either_route):
    problem = replace(MLPS["swiglu"], activation=activation, residual=None)
    assert_rule(problem, with_scaled_gate(problem, trouble, "cuda"))


@pytest.mark.parametrize("common_targets", [False, True])
@pytest.mark.parametrize("trouble", LOSS_TROUBLES)
def test_hard_logits(trouble, common_targets, either_route):
    problem = replace(LOSSES["mean"], options={"reduction": "none"})
    assert_rule(problem, troubled_loss(problem, trouble, "cuda", common_targets))


def test_a_rows_loss_does_not_depend_on_other_targets(either_route):
    assert_rows_are_independent(lambda problem, tensors: problem.run(flashnorm, tensors), "cuda")


@pytest.mark.parametrize("upstream", [torch.nan, torch.inf])
def test_an_ignored_rows_upstream_gradient_reaches_nothing(upstream, either_route):
    assert_ignored_rows_have_no_say(lambda problem, tensors: problem.run(flashnorm, tensors), "cuda", upstream)


@pytest.mark.parametrize("in_epilogue", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "words"), [(2048, 20011), (3000, 50257), (9000, 1000)])
def test_the_rule_holds_early_in_training(rows, words, dtype, in_epilogue):
    problem = LossProblem(rows, 1024, words, None, dtype)
    with routed(fused=in_epilogue):
        for seed in range(4):
            assert_rule(problem, early_in_training(problem, "cuda", seed))


@pytest.mark.parametrize(("width", "words"), [(72, 1), (72, 7), (100, 9), (64, 262_147)])
def test_any_vocabulary_and_width(width, words, either_route):
    assert_rule(LossProblem(300, width, words, None))


def test_targets_that_are_all_ignored_or_out_of_range(either_route):
    problem = LOSSES["mean"]
    ignored = problem.run(flashnorm, problem.tensors("cuda") | {"target": torch.full((300,), -100, device="cuda")})
    assert ignored.pop("out0").isnan() and not any(x.any() for x in ignored.values())
    problem = replace(problem, options={"reduction": "none"})
    tensors = problem.tensors("cuda")
    tensors["target"][:3] = torch.tensor([-1, problem.inner, 2**32 + 5])
    assert problem.run(flashnorm, tensors)["out0"].isnan().nonzero().flatten().tolist() == [0, 1, 2]


def test_an_fp32_stream_past_the_range_of_fp16(either_route):
    problem = replace(MLPS["autocast"], dtype=torch.float16, residual="x")
    tensors = problem.tensors("cuda")
    tensors["x"][::2, 5] = 1e6
    assert_rule(problem, tensors)


@each(MLPS)
def test_nan_in_one_row_reaches_no_other(problem, fused):
    linear.test_nan_in_one_row_reaches_no_other(problem, fused)


def test_more_than_2_to_the_31_hidden_values():
    problem = MlpProblem(2**20 + 300, 64, 2048, RMS)
    tensors = problem.tensors("cuda")
    tensors["out0_upstream"][:-600] = 0  # so that the last rows alone make the weights' gradients
    with routed(fused=True):
        results = problem.run(flashnorm, tensors)
    tail, results = ({n: x[-600:] if len(x) == problem.rows else x for n, x in d.items()} for d in (tensors, results))
    assert_passed(accuracy.judge(problem, tail, results))


def test_the_logits_never_exist_whole():
    problem = LossProblem(32768, 64, 131072, None)
    tensors = problem.tensors("cuda")
    assert flashnorm.verify.timing.peak_bytes(lambda: problem.run(flashnorm, tensors)) < 2 * 32768 * 131072 / 6


@each(PUBLIC)
@pytest.mark.parametrize("layout", ["every other", "off by one"])
def test_inputs_that_need_a_copy(problem, layout, fused):
    linear.test_inputs_that_need_a_copy(problem, layout, fused)


@each(BLOCK_FAMILIES)
def test_inputs_are_unchanged_and_runs_agree_to_the_bit(problem, fused):
    problem = replace(problem, rows=3000 if isinstance(problem, LossProblem) else 100_000)
    tensors = problem.tensors("cuda")
    first = problem.run(flashnorm, tensors)
    for _ in range(19):
        assert_identical(problem.run(flashnorm, tensors), first)
    assert_identical(tensors, problem.tensors("cuda"))


@each(PUBLIC)
def test_new_rows_compile_nothing(problem, fused):
    problem.run(flashnorm, problem.tensors("cuda"))
    known = set(cache._loaded)
    assert_rule(replace(problem, rows=900))
    assert set(cache._loaded) == known


@each(BLOCK_FAMILIES)
def test_any_one_input_alone_can_want_a_gradient(problem, either_route):
    under_pytorch.test_any_one_input_alone_can_want_a_gradient(problem)


@each(PUBLIC)
def test_no_gradients_checkpointing_and_retain_graph(problem, fused):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    with torch.inference_mode():
        assert torch.equal(problem.call(flashnorm, tensors)[0], expected["out0"])
    for reentrant in (False, True):
        leaves = leaves_of(tensors)

        def call(*values, leaves=leaves):
            return problem.call(flashnorm, tensors | dict(zip(leaves, values, strict=True)))

        outputs = torch.utils.checkpoint.checkpoint(call, *leaves.values(), use_reentrant=reentrant)
        if not reentrant:
            torch.autograd.grad(outputs[0], leaves["x"], torch.randn_like(outputs[0]), retain_graph=True)
        assert_identical(under_pytorch.results_of(outputs, leaves, tensors), expected)


@each(BLOCK_FAMILIES)
def test_a_second_derivative_is_refused(problem, fused):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)
    out = problem.call(flashnorm, tensors | leaves)[0]
    for gradient in torch.autograd.grad(out.sum(), list(leaves.values()), create_graph=True):
        if gradient.dim() == 2 and gradient.requires_grad:
            # PyTorch refuses first where an fp32 gradient comes from its product of 16-bit matrices.
            with pytest.raises(RuntimeError, match=r"no second derivative|derivative for aten::mm"):
                gradient.square().sum().backward(retain_graph=True)


@each(BLOCK_FAMILIES)
def test_side_streams_and_cuda_graphs(problem, fused):
    under_pytorch.test_a_side_stream_without_a_host_sync(problem)
    under_pytorch.test_cuda_graph_replay_with_new_values(problem)


@pytest.mark.parametrize("family", ["swiglu", "autocast", "lora", "mean", "per-token"])
def test_torch_compile_with_changing_rows(family, fused):
    problem = BLOCK_FAMILIES[family]
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True)
    for step, rows in enumerate((300, 77, 1000)):
        tensors = replace(problem, rows=rows).tensors("cuda")
        leaves = leaves_of(tensors)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            outputs = compiled(flashnorm, tensors | leaves)
        assert_passed(accuracy.judge(problem, tensors, under_pytorch.results_of(outputs, leaves, tensors)))


@pytest.mark.parametrize("family", ["swiglu", "mean"])
def test_opcheck(family, fused):
    assert_opcheck(BLOCK_FAMILIES[family])


@each(OVERWRITTEN)
@pytest.mark.parametrize("fused", [False, True])
def test_kept_tensors_survive_while_others_hold_them(problem, fused):
    with routed(fused=fused):
        assert_kept_tensors_survive_while_others_hold_them(problem, "cuda")
