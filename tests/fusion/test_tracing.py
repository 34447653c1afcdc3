"""The operators under torch.compile and torch.export, on meta tensors: one graph serves every length."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem, RandomBias, pffn, qk_norm
from tests.support.adaptive_problems import ADAPTIVE, JOINT
from tests.support.block_problems import BLOCK_FAMILIES
from tests.support.head_problems import HEADS
from tests.support.linear_problems import LINEAR_FAMILIES
from tests.support.models import batch, each_family, pair
from tests.support.problems import DROPOUT, OurOperators, each, leaves_of
from tests.support.stand_in import kernels_in, on_meta, stand_in_gpu, traced_as_on_a_gpu

NORM = flashnorm.Norm("rms")
BLOCKS = {name: BLOCK_FAMILIES[name] for name in ("swiglu", "vit", "lora", "mean", "fp16")}
BLOCKS |= {f"head-{name}": HEADS[name] for name in ("trained", "frozen", "all")}


@pytest.fixture(autouse=True)
def hopper():
    with stand_in_gpu(), traced_as_on_a_gpu():
        yield


def kernels_of_step(function, arguments, leaves, retain_graph=False):
    with recording() as plans:
        results = function(*arguments)
        total = sum(out.sum() for out in (results if isinstance(results, tuple) else [results]))
        torch.autograd.grad(total, [*leaves.values()], retain_graph=retain_graph)
    return kernels_in(plans)


def assert_one_graph(function, steps):
    """Each step is the function's arguments, and the leaves among them."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for number, (arguments, leaves) in enumerate(steps):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            kernels = kernels_of_step(compiled, arguments, leaves)
        # Like a compiled backward, that of a retained graph writes over nothing that was kept.
        assert kernels and kernels == kernels_of_step(function, arguments, leaves, retain_graph=True)
    assert any(getattr(node.target, "namespace", "") == "flashnorm" for node in counter.graphs[-1].graph.nodes)


def step_of(problem, *rest):
    tensors = on_meta(problem)
    leaves = leaves_of(tensors)
    return (flashnorm, tensors | leaves, *rest), leaves


@each(LINEAR_FAMILIES | BLOCKS)
def test_one_graph_for_any_number_of_rows(problem):
    assert_one_graph(problem.call, [step_of(replace(problem, rows=rows)) for rows in (301, 5, 9001, 200_001)])


@each(
    {
        "qk-norm": qk_norm(6, 0, 0, batch=5),
        "qk-norm-packed": qk_norm(6, (), (), head_dim=64),
        "dropout-mask": Problem(6, 64, 0, 0, batch=5, bias=RandomBias("bqk", torch.bool), options=DROPOUT),
        "t5-packed": Problem(6, 64, (), (), bias=RandomBias(), alibi="h", options=DROPOUT),
        "pffn-packed": pffn(6, (), (), affine=True),
        **{name: CHECKS[name] for name in ("long-d96-softcap", "norm-rope")},
    }
)
def test_one_graph_for_lengths_that_take_either_family(problem):
    steps = []
    for length in (333, 77, 129, 1000):
        queries, keys = (n if isinstance(problem.queries, int) else (n, 70) for n in (length + 9, length))
        shaped = replace(problem, queries=queries, keys=keys)
        steps.append(step_of(shaped, shaped.packing("meta")))
    assert_one_graph(problem.call, steps)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


EXPORTED = {
    "attention": (lambda q, w: flashnorm.flashnorm_attn_func(q, q, q, q_norm=NORM), (4, 64)),
    "norm_rope": (lambda q, w: flashnorm.norm_rope(q, NORM), (4, 64)),
    "norm_linear": (lambda x, w: flashnorm.norm_linear(x, w, norm=NORM), (1024,)),
    "linear_norm": (lambda x, w: flashnorm.linear_norm(x, w, norm=NORM, residual=x), (1024,)),
    "linear_norm_linear": (lambda x, w: flashnorm.linear_norm_linear(x, w, w, norm=NORM), (1024,)),
    "norm_mlp": (lambda x, w: flashnorm.norm_mlp(x, w, w, norm=NORM, activation="gelu", residual=x), (1024,)),
    "loss": (lambda x, w: flashnorm.norm_linear_cross_entropy(x, w, x[..., 0].long(), norm=NORM), (1024,)),
    "logprobs": (lambda x, w: flashnorm.norm_linear_logprobs(x, w[:, :8], x[..., 0].long(), norm=NORM)[0], (8,)),
}


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize(("function", "token"), EXPORTED.values(), ids=EXPORTED)
def test_an_export_takes_any_length_and_has_gradients(function, token, wants_gradient):
    def inputs(length, requires_grad):
        shapes = (3, length, *token), (1024, 1024)
        return tuple(torch.empty(s, device="meta", dtype=torch.bfloat16, requires_grad=requires_grad) for s in shapes)

    lengths = {1: torch.export.Dim("length", min=2)}
    exported = torch.export.export(Calling(function), inputs(9000, wants_gradient), dynamic_shapes=(lengths, None))
    assert "flashnorm" in str(exported.graph)
    for length in (7, 100_000):
        x, weight = inputs(length, True)
        exported.module()(x, weight).sum().backward()
        assert x.grad.shape == x.shape


@each({name: problem for name, problem in ADAPTIVE.items() if name.startswith(("dit", "per-token-mlp"))})
def test_one_graph_for_any_samples_and_tokens(problem):
    sizes = [(3, 301), (5, 9), (2, 9001)]
    assert_one_graph(problem.call, [step_of(replace(problem, samples=a, tokens=b)) for a, b in sizes])


def test_one_graph_for_any_lengths_of_two_streams():
    sizes = [(3, (77, 301)), (5, (19, 9)), (2, (512, 9001))]
    assert_one_graph(JOINT["joint"].call, [step_of(replace(JOINT["joint"], samples=a, tokens=b)) for a, b in sizes])


@each(CHECKS | LINEAR_FAMILIES | BLOCKS | {name: ADAPTIVE[name] for name in ("dit-mlp", "per-token", "rotated")})
def test_the_fake_results_are_those_of_the_plan(problem):
    tensors = on_meta(problem)
    with OurOperators() as recorded:
        fake = problem.run(flashnorm, tensors)
    assert recorded.calls
    for name, result in problem.run(flashnorm, tensors).items():
        assert (result.shape, result.dtype, result.stride()) == (
            fake[name].shape,
            fake[name].dtype,
            fake[name].stride(),
        )


@each(
    {"joint": JOINT["joint-autocast"]}
    | {name: replace(BLOCK_FAMILIES[name], transposed=True) for name in ("autocast", "gemma-autocast")}
)
def test_what_only_the_backward_reads_has_the_fake_results_layout_too(problem):
    """Inductor asserts every result's strides."""
    with OurOperators() as recorded:
        problem.run(flashnorm, problem.tensors("cpu"))
    assert recorded.calls
    for operator, arguments in recorded.calls:
        with torch.no_grad(), FakeTensorMode() as mode:
            fake = operator(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
        both = tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype, x.stride()), (fake, operator(*arguments)))
        assert both[0] == both[1]


def test_too_many_tokens_for_a_graph_of_any_length_are_refused():
    q = torch.empty(2, 9, 1, 64, device="meta", dtype=torch.bfloat16)
    with OurOperators() as recorded:
        flashnorm.flashnorm_attn_func(q, q, q)
    operator, (_, *description) = recorded.calls[0]
    with pytest.raises(ValueError, match="tokens"):
        operator([q.new_empty(2, 2**30, 1, 64)], *description)


@each_family
def test_all_layers_of_a_patched_model_share_as_few_graphs_as_the_stock_ones(family):
    counts = []
    for model in pair(family, head_dim=64):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("eager")
        for layer in model.bfloat16().modules():
            if type(layer).__name__.endswith(("DecoderLayer", "BertLayer", "ViTLayer", "GPT2Block")):
                layer.compile(backend=counter, fullgraph=True, dynamic=True)
        for tokens in (19, 300, 77):
            model(**batch(family, tokens=tokens))
        counts.append(counter.frame_count)
    assert 0 < counts[1] <= counts[0]
