"""The `fp8` option through each interface, and the reference's rounding. No kernel runs."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import flashnorm
from flashnorm import Norm, fp8_reference, reference
from flashnorm.gemm import fp8 as planning
from flashnorm.gemm.call import Layer
from flashnorm.runtime import plan, trust
from flashnorm.verify.accuracy import Error
from flashnorm.verify.block_problems import LayerProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from tests.support import graphs
from tests.support.fp8_problems import FP8, RMS
from tests.support.linear_problems import routed
from tests.support.models import build
from tests.support.problems import assert_identical
from tests.support.stand_in import B200, H100, kernels_in, plans_of, stand_in_gpu, traced_as_on_a_gpu

pytestmark = pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")

X, WEIGHT, TARGET = torch.ones(2, 16), torch.ones(16, 16), torch.ones(2, dtype=torch.long)
INTERFACES = {
    "norm_linear": lambda fp8: flashnorm.norm_linear(X, WEIGHT, norm=Norm("rms"), fp8=fp8),
    "linear_norm": lambda fp8: flashnorm.linear_norm(X, WEIGHT, norm=Norm("rms"), fp8=fp8),
    "linear_norm_linear": lambda fp8: flashnorm.linear_norm_linear(X, WEIGHT, WEIGHT, norm=Norm("rms"), fp8=fp8),
    "norm_mlp": lambda fp8: flashnorm.norm_mlp(X, WEIGHT, WEIGHT, norm=None, activation="relu", fp8=fp8),
    "the loss": lambda fp8: flashnorm.norm_linear_cross_entropy(X, WEIGHT, TARGET, norm=None, fp8=fp8),
    "logprobs": lambda fp8: flashnorm.norm_linear_logprobs(X, WEIGHT, TARGET, norm=None, fp8=fp8),
    "a module": lambda fp8: flashnorm.nn.NormLinear(16, 16, norm="rms", fp8=fp8),
    "patch": lambda fp8: flashnorm.patch(build("Llama", layers=1), fp8=fp8),
}
MODULES = {
    "NormLinear": lambda **options: flashnorm.nn.NormLinear(64, (32, 16), **options),
    "LinearNorm": lambda **options: flashnorm.nn.LinearNorm(64, 32, **options),
    "LinearNormLinear": lambda **options: flashnorm.nn.LinearNormLinear(64, 32, 16, **options),
    "NormMLP": lambda **options: flashnorm.nn.NormMLP(64, 32, activation="silu", gated=True, **options),
}


def matrices_read(one):
    passes = [x for x in one.program.kernels if x.name == "Quantise" and x.config.phase == "guessed"]
    return [len(job.inputs) for x in passes for job in dict(x.parameters)["jobs"]]


def precisions(plans):
    return [[route.precision for route in one.routes] for one in plans]


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(("value", "error"), [("forward", ValueError), (1, TypeError), (None, TypeError)])
def test_another_value_is_refused(interface, value, error):
    INTERFACES[interface](True)
    with pytest.raises(error, match='fp8 must be False, "backward" or True'):
        INTERFACES[interface](value)


def test_the_reference_keeps_four_bits_of_each_row_at_any_scale():
    x = torch.tensor([[1.0, 1.0625, 1.1875, -1.9, 2**-15, 2**-18], [0] * 6])
    expected = torch.tensor([[1.0, 1.0, 1.25, -1.875, 2**-15, 0], [0] * 6])
    for scale in (1.0, 2.0**-100, 2.0**100):
        assert torch.equal(fp8_reference.rounded(x * scale), expected * scale)


@pytest.mark.parametrize("name", ["swiglu", "swiglu-backward", "qkv", "wide"])
def test_the_reference_rounds_what_the_mode_says_and_a_cpu_call_nothing(name):
    problem, in_16_bits = FP8[name], type(FP8[name])(**vars(FP8[name]) | {"fp8": False})
    tensors = problem.tensors("cpu")
    rounded, plain = problem.run(reference, tensors), in_16_bits.run(reference, tensors)
    assert_identical(problem.run(flashnorm, tensors), plain)
    assert torch.equal(rounded["out0"], plain["out0"]) == (problem.fp8 == "backward")
    assert 0.01 < Error.of(rounded["dx"], plain["dx"].double()).whole < 0.15


@pytest.mark.parametrize(
    ("problem", "card", "words"),
    [
        (MlpProblem(16384, 4096, 12288, RMS, fp8=True), H100, "FP8"),
        (MlpProblem(16384, 4096, 12288, RMS, fp8=True), B200, "only Hopper"),
        (MlpProblem(16384, 4096, 12296, RMS, fp8=True), H100, "no multiple of 16"),
        (MlpProblem(0, 4096, 12288, RMS, fp8=True), H100, "no rows"),
        (MlpProblem(256, 4096, 12288, RMS, fp8=True), H100, "faster at this shape"),
        (MlpProblem(16384, 256, 512, RMS, fp8=True), H100, "faster at this shape"),
    ],
)
def test_the_plan_takes_16_bits_where_fp8_does_not_serve(problem, card, words):
    with stand_in_gpu(card):
        plans = plans_of(problem)
    assert [[words in x for x in one] for one in precisions(plans)] == [[True, True]] * 2
    assert ("Quantise" in kernels_in(plans)) == (words == "FP8")


def test_a_norm_that_is_too_wide_for_an_epilogue_keeps_fp8():
    with stand_in_gpu():
        _, backward = plans_of(LinearProblem("norm_linear", 16384, 12288, (4096,), RMS, fp8="backward"))
    assert {"Linear", "NormBackward"} <= {*backward.kernels}


@pytest.mark.parametrize("layer", [lambda x, w, b: F.linear(x[None], w.T, b), lambda x, w, b: torch.addmm(b, x, w)])
def test_checks_plain_run_rounds_each_spelling_and_may_change_it_in_place(layer):
    x, weight = torch.full((2, 2, 2), 1.03, requires_grad=True)
    with fp8_reference.in_every_linear(True):
        assert (layer(x, weight, torch.zeros(2)).relu_() == 2).all() and (x @ weight == 2).all()


@pytest.mark.parametrize(("rank", "takes_fp8"), [(1, False), (8, True)])
def test_an_adapter_of_an_odd_rank_keeps_its_layer_in_16_bits(rank, takes_fp8):
    with stand_in_gpu():
        plans = plans_of(LayerProblem(16384, 4096, 12288, RMS, rank=rank, fp8=True))
    assert ("Quantise" in kernels_in(plans)) == takes_fp8


def test_an_adapter_of_rank_0_keeps_its_layer_in_16_bits():
    weight = torch.empty(4096, 2048, device="meta")
    layers = [Layer(weight, lora_a=weight[:0], lora_b=weight[:, :0], fp8=True, generation="sm90")]
    assert planning.fewest_rows_to_keep(trust.ALWAYS, layers) is None
    assert "16 bits" in planning.precision(SimpleNamespace(gpu=H100), trust.ALWAYS, 16384, layers, 1, is_forward=True)


@pytest.mark.parametrize(("rows", "in_backward"), [(8191, [1] * 5 + [3]), (8192, [1] * 3)])
def test_each_matrix_is_rounded_once_and_the_hidden_layers_gradients_never_exist_in_16_bits(rows, in_backward):
    """With few rows, the backward rounds the weights again."""
    with stand_in_gpu():
        forward, backward = plans_of(MlpProblem(rows, 4096, 12288, RMS, fp8=True))
    assert matrices_read(forward) == [1] * 3  # the weights: the norm and the activation round their own results
    assert sorted(matrices_read(backward)) == in_backward and "ActivationGradient" not in backward.kernels


def test_adapters_add_no_pass():
    with stand_in_gpu():
        plain, adapted = [plans_of(LayerProblem(8192, 4096, 12288, RMS, rank=rank, fp8=True)) for rank in (0, 16)]
    assert [*map(matrices_read, adapted)] == [*map(matrices_read, plain)]


@pytest.mark.parametrize(("rows", "card", "share"), [(16384, H100, 0.85), (2048, H100, 1.001), (16384, B200, 1.001)])
def test_an_mlp_keeps_no_more_than_in_16_bits(rows, card, share):
    def kept_bytes(fp8):
        sizes = []
        with (
            stand_in_gpu(card),
            torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x),
        ):
            plans_of(MlpProblem(rows, 4096, 12288, RMS, fp8=fp8))
        return sum(sizes) - 6 * 4096 * 12288

    assert kept_bytes(True) <= share * kept_bytes(False)


def test_one_graph_serves_rows_on_both_sides_of_keeping_the_weights():
    module, passes = MODULES["NormMLP"](norm="rms", fp8=True, dtype=torch.bfloat16), []
    with stand_in_gpu(), traced_as_on_a_gpu(), routed(fused=True):
        compiled = graphs.compiled(module, backend="aot_eager", dynamic=True)
        for rows, stance in ((50, "default"), (300, "fail_on_recompile")):
            with plan.recording() as plans, torch.compiler.set_stance(stance):
                compiled(torch.zeros(rows, 64, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
            passes.append(len(matrices_read(plans[-1])))
    assert passes[0] > passes[1]


@pytest.mark.parametrize("fp8", [False, "backward", True])
def test_a_patched_head_takes_it_for_its_gradients(fp8):
    sizes = {"hidden_size": 4096, "intermediate_size": 64, "num_key_value_heads": 8, "num_hidden_layers": 1}
    with torch.device("meta"):
        model, ids = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).bfloat16(), torch.empty(8, 2048, dtype=torch.long)
    model = copy.deepcopy(flashnorm.patch(flashnorm.patch(model, loss=True, fp8=not fp8), fp8=fp8))
    with stand_in_gpu():
        model(ids, labels=ids, use_cache=True)
        (line,) = [x for x in str(flashnorm.explain(model)).splitlines() if "loss" in x]
    assert ("backward in FP8" in line) == bool(fp8) and "forward in" not in line, line


@pytest.mark.parametrize("name", MODULES)
def test_a_module_and_its_pickle_pass_it_on(name):
    module = pickle.loads(pickle.dumps(MODULES[name](norm="rms", fp8=True, dtype=torch.bfloat16)))
    with stand_in_gpu(), routed(fused=True), plan.recording() as plans:
        module(torch.zeros(100, 64, dtype=torch.bfloat16))
    assert {x for one in precisions(plans) for x in one} == {"FP8"} and "fp8=True" in repr(module)


def test_the_last_patch_decides_and_explain_tells():
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8, "num_hidden_layers": 1}
    with torch.device("meta"):
        model, ids = hf.LlamaModel(hf.LlamaConfig(**sizes)).bfloat16(), torch.empty(8, 2048, dtype=torch.long)
    for fp8 in ("backward", True, False):
        model = copy.deepcopy(flashnorm.patch(model, fp8=fp8)) if fp8 is True else flashnorm.patch(model, fp8=fp8)
        with stand_in_gpu():
            model(ids, use_cache=True)
            text = str(flashnorm.explain(model))
        assert (text.count("forward in FP8"), text.count("backward in FP8")) == (4 * (fp8 is True), 4 * bool(fp8)), text


@pytest.mark.parametrize(("width", "precision"), [(32, "FP8"), (256, "")])
def test_the_backend_takes_it_as_an_option_and_spares_a_heads_forward(width, precision):
    block = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, width)).bfloat16()
    x = torch.zeros(100, 64, dtype=torch.bfloat16, requires_grad=True)
    with stand_in_gpu(), traced_as_on_a_gpu(), routed(fused=True), graphs.without_inductor():
        with plan.recording() as plans:
            graphs.compiled(block, options={"fp8": True})(x).sum().backward()
        with pytest.raises(Exception, match="fp8 must be"):
            graphs.compiled(block, options={"fp8": "on"})(x)
    assert precisions(plans) == [[precision], ["FP8"]]
