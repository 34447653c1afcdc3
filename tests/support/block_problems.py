"""Families of problems for `norm_mlp`, the loss and whole layers, and their hard values."""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import flashnorm
from flashnorm import reference
from flashnorm.gemm import cublas, heuristics
from flashnorm.loss import chunks, kept, plan
from flashnorm.runtime.operator import forget_plans
from flashnorm.verify import accuracy
from flashnorm.verify.adaptive_problems import AdaptiveProblem
from flashnorm.verify.block_problems import LayerProblem, LossProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import RandomNorm, is_differentiable
from tests.support.linear_problems import FP16, LAYER, RMS
from tests.support.problems import AFFINE_LAYER, assert_identical, assert_passed

GELU = {"activation": "gelu", "gated": False}

MLPS = {
    "swiglu": MlpProblem(300, 136, 392, RMS),
    "vit": MlpProblem(300, 72, 264, AFFINE_LAYER, FP16, bias=True, **GELU),
    "bare": MlpProblem(300, 64, 72, None, bias=True, transposed=True, activation="gelu_tanh", residual=None),
    "autocast": MlpProblem(300, 136, 256, RMS, autocast=True, bias=True, activation="relu2", residual="other"),
}
LAYERS = {
    "lora": LayerProblem(300, 72, 136, RMS, rank=16),
    "lora-gpt2": LayerProblem(300, 64, 128, AFFINE_LAYER, FP16, bias=True, transposed=True, rank=8, **GELU),
    "gemma-autocast": LayerProblem(300, 136, 128, RMS, autocast=True, out_norm=RMS, rank=8),
    "vit-autocast": LayerProblem(300, 264, 72, LAYER, FP16, bias=True, autocast=True, **GELU),
    "bert": LayerProblem(300, 72, 200, None, bias=True, out_norm=AFFINE_LAYER, **GELU),
}
ODD_WIDTHS = {
    "norm-1020": LinearProblem("norm_linear", 40, 1020, (24, 7), AFFINE_LAYER, bias=True),
    "norm-1": LinearProblem("linear_norm", 40, 16, (1,), RMS._replace(eps=1.0)),
    "norm-2731": LinearProblem(
        "linear_norm_linear", 9, 16, (2731, 8), AFFINE_LAYER, FP16, residual=True, autocast=True
    ),
    "gate-45": AdaptiveProblem("norm_mlp", 2, 50, 45, 27, LAYER),
    "dropout-702": LinearProblem("linear_norm_linear", 21, 16, (702, 8), LAYER, residual=True, dropout=0.1),
    "late-dropout-13": LinearProblem(
        "linear_norm", 70, 16, (13,), RMS, residual=True, residual_after_norm=True, autocast=True, dropout=0.3
    ),
    "few-rows": LayerProblem(5, 44, 27, RMS, bias=True, dropout=0.1, hidden_dropout=0.2),
    "tall": LinearProblem("linear_norm", 150, 13, (11,), RMS, bias=True, residual=True),
    "many-words": LossProblem(20, 13, 301, RMS, bias=True, autocast=True),
    "few-words": LossProblem(150, 13, 11, LAYER, FP16, bias=True),
    "hidden-85": MlpProblem(150, 64, 85, RMS, bias=True),
    "hidden-lora": LayerProblem(
        150, 64, 100, RMS, transposed=True, rank=8, lora_dropout=0.1, hidden_dropout=0.1, **GELU
    ),
}
LOSSES = {
    "mean": LossProblem(300, 72, 1000, RMS),
    "odd-softcap": LossProblem(300, 264, 777, LAYER, bias=True, options={"softcap": 5.0, "reduction": "sum"}),
    "per-token": LossProblem(300, 64, 520, None, autocast=True, options={"reduction": "none", "ignore_index": 3}),
    "smoothed": LossProblem(40, 64, 9001, RMS, bias=True, options={"label_smoothing": 0.1, "softcap": 9.0}),
    "fp16": LossProblem(40, 72, 333, RMS, FP16, transposed=True, options={"reduction": "none"}),
}
OVERWRITTEN = {"gated": MLPS["swiglu"], "plain": MLPS["vit"], "logits": LossProblem(40, 72, 333, RMS)}
BLOCK_FAMILIES = MLPS | LAYERS | LOSSES
LOSS_TROUBLES = ("confident", "confidently wrong", "large logits", "huge logits", "masked words")


@contextlib.contextmanager
def small_chunks(keeps_logits=False):
    with (
        mock.patch.multiple(plan, USUAL_ROWS=128, FEW_LOGITS=0),
        mock.patch.object(chunks, "LEAST_WORK_TO_SPLIT", 0),
        mock.patch.object(kept, "excess_of_logits", lambda call: int(not keeps_logits)),
    ):
        forget_plans()
        yield
    forget_plans()


@contextlib.contextmanager
def padding_for_cublas():
    """At any size."""
    with mock.patch.object(heuristics, "padding_pays", lambda m, k, n, *_: m * k * n > 0):
        forget_plans()
        yield
    forget_plans()


@contextlib.contextmanager
def padding_in_pieces():
    with mock.patch.multiple(cublas, LEAST_PIECE_BYTES=1, PIECE_UNIT=8), padding_for_cublas():
        yield


each_padding = pytest.mark.parametrize("padding", [contextlib.nullcontext, padding_for_cublas, padding_in_pieces])


def assert_kept_tensors_survive_while_others_hold_them(problem, device):
    """The last backward writes over them."""
    tensors, held = problem.tensors(device), []
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if is_differentiable(name)}

    def gradients(out, **options):
        found = torch.autograd.grad(out, [*leaves.values()], tensors["out0_upstream"], **options)
        return dict(zip(leaves, found, strict=True))

    (out,) = problem.call(flashnorm, tensors | leaves)
    first = gradients(out, retain_graph=True)
    assert_identical(gradients(out), first)
    for hold in (lambda x: x, torch.Tensor.detach, lambda x: x[...]):

        def pack(x, hold=hold):
            held.append((hold(x), x.clone()))
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            (out,) = problem.call(flashnorm, tensors | leaves)
        assert_identical(gradients(out), first)
    assert held and all(torch.equal(x.nan_to_num(), before.nan_to_num()) for x, before in held)


def with_common_targets(problem, device):
    """As in text, most of the vocabulary's tiles have no target. The epilogue walks those another way."""
    tensors = problem.tensors(device)
    tensors["target"] = torch.where(tensors["target"] < 0, tensors["target"], tensors["target"] % 250)
    return tensors


def troubled_loss(problem, trouble, device, common_targets):
    tensors = with_common_targets(problem, device) if common_targets else problem.tensors(device)
    x, weight, target = (tensors[name] for name in ("x", "weight", "target"))
    if trouble in ("large logits", "huge logits"):
        weight *= 30 if trouble == "large logits" else 1e12
    elif trouble == "masked words":
        tensors["bias"] = torch.zeros_like(weight[:, 0]).index_fill(
            0, torch.arange(0, 300, 2, device=device), -torch.inf
        )
        target |= (target >= 0) & (target < 300)
    else:
        wrong = torch.arange(len(x), device=device) * 7 % 997 if common_targets else (target + 1) % len(weight)
        likeliest = target.clamp(min=0) if trouble == "confident" else wrong
        x[::2] = weight[likeliest[::2]] * 8
    return tensors


def assert_rows_are_independent(run, device):
    """Every other row keeps its bits when the targets of the rest move to other tiles."""
    problem = replace(LOSSES["mean"], rows=40, options={"reduction": "none"})
    tensors = with_common_targets(problem, device)
    moved = tensors["target"].clone()
    moved[1::2] = torch.arange(20, device=device) * 397 % problem.inner
    first, second = run(problem, tensors), run(problem, tensors | {"target": moved})
    assert_passed(accuracy.judge(problem, tensors, first))
    assert_identical(*[{name: results[name][::2] for name in ("out0", "dx")} for results in (first, second)])


def assert_ignored_rows_have_no_say(run, device, upstream):
    """Whatever gradient arrives at them, with any reduction."""
    problem = replace(LOSSES["mean"], rows=40, bias=True, options={"reduction": "none"})
    tensors = problem.tensors(device)
    spoiled = tensors["out0_upstream"].masked_fill(tensors["target"] < 0, upstream)
    assert_identical(run(problem, tensors | {"out0_upstream": spoiled}), run(problem, tensors))
    problem = replace(problem, options={"reduction": "sum"})
    nothing = {"target": torch.full_like(tensors["target"], -100), "out0_upstream": spoiled.new_tensor(upstream)}
    assert not any(x.any() for x in run(problem, tensors | nothing).values())


def early_in_training(problem, device, seed=0):
    """Every word is about as likely, so that a row of the head's gradient is its targets' rows and little else."""
    tensors = problem.tensors(device, seed)
    generator = torch.Generator(device).manual_seed(seed)
    tensors["x"].normal_(generator=generator)
    tensors["weight"].normal_(0, 0.02, generator=generator)
    tensors["target"].random_(problem.inner, generator=generator)
    return tensors | {"out0_upstream": torch.ones((), device=device)}


def random_block_problem(seed, most=3000):
    draw = random.Random(seed)

    def coin(chance=0.5):
        return draw.random() < chance

    def size():
        return 8 * draw.randint(4, draw.choice([40, most // 8]))

    def norm():
        return RandomNorm(draw.choice(["rms", "layer"]), weight=coin(0.7), bias=coin(), fp32=coin(), eps=1e-6)

    rows, width, inner, first = draw.randint(20, most), size(), size(), norm() if coin(0.8) else None
    shared = {
        "dtype": draw.choice([torch.bfloat16, FP16]),
        "bias": coin(),
        "transposed": coin(0.3),
        "autocast": coin(0.3),
    }
    if seed % 3 == 0:
        options = {"softcap": draw.choice([0.0, 7.0]), "label_smoothing": draw.choice([0.0, 0.0, 0.2])}
        options["reduction"] = draw.choice(["mean", "sum", "none"])
        return LossProblem(rows, width, inner + draw.randint(0, 7), first, **shared, options=options)
    shared |= {"activation": draw.choice([*reference.ACTIVATIONS]), "gated": coin()}
    if seed % 3 == 1:
        return MlpProblem(rows, width, inner, first, **shared, residual=draw.choice([None, "x", "other"]))
    if (rank := draw.choice([0, 8, 72])) == 8 and shared["activation"] in ("relu", "leaky_relu", "hardswish"):
        # One product that rounds across a kink would decide both sides of the rule, in a row of only 8 gradients.
        shared["activation"] = "silu"
    return LayerProblem(rows, width, inner, first, **shared, rank=rank, out_norm=norm() if coin() else None)


GATE_TROUBLES = {"zero": 0.0, "tiny": 1e-12, "huge": 300.0}


def with_scaled_gate(problem, trouble, device):
    tensors = problem.tensors(device)
    tensors["gate_weight"] *= GATE_TROUBLES[trouble]
    return tensors
