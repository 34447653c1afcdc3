"""Linear layers in FP8."""

from dataclasses import replace
from typing import NamedTuple

import torch

from flashnorm.verify import accuracy
from flashnorm.verify.accuracy import Error
from flashnorm.verify.adaptive_problems import AdaptiveProblem
from flashnorm.verify.block_problems import LayerProblem, LossProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import RandomNorm
from tests.support.problems import AFFINE_LAYER, assert_passed

RMS, LAYER = RandomNorm("rms", weight=True), RandomNorm("layer")
FP8 = {
    "swiglu": MlpProblem(150, 144, 272, RMS, fp8=True),
    # These have enough rows to keep their weights and their activation's operands in FP8.
    "swiglu-kept": MlpProblem(300, 144, 272, RMS, fp8=True),
    "gelu-kept": MlpProblem(
        130, 64, 336, AFFINE_LAYER, torch.float16, True, True, activation="gelu", gated=False, fp8=True
    ),
    "layer-kept": LayerProblem(140, 64, 128, RMS, autocast=True, fp8=True),
    "swiglu-backward": MlpProblem(150, 144, 272, RMS, fp8="backward"),
    "qkv": LinearProblem("norm_linear", 261, 80, (144, 48, 16), AFFINE_LAYER, bias=True, fp8=True),
    "wide": LinearProblem("linear_norm_linear", 70, 2064, (528, 32), AFFINE_LAYER, bias=True, residual=True, fp8=True),
    "transposed-fp16": MlpProblem(
        99, 64, 160, AFFINE_LAYER, torch.float16, True, True, activation="gelu", gated=False, dropout=0.1, fp8=True
    ),
    "lora-autocast": LayerProblem(70, 64, 128, RMS, autocast=True, rank=8, fp8=True),
    "lora-kept": LayerProblem(140, 64, 272, RMS, bias=True, rank=72, fp8=True),
    "lora-more-steps-than-stages": LayerProblem(70, 64, 128, RMS, rank=456, fp8=True),
    "lora-post-norm-fp16": LayerProblem(
        140,
        64,
        128,
        None,
        torch.float16,
        True,
        True,
        activation="gelu",
        gated=False,
        rank=8,
        out_norm=AFFINE_LAYER,
        fp8=True,
    ),
    "lora-dropout": LayerProblem(70, 64, 128, RMS, rank=16, lora_dropout=0.1, out_norm=RMS, fp8="backward"),
    "gelu-biases": MlpProblem(150, 144, 272, AFFINE_LAYER, bias=True, activation="gelu", gated=False, fp8=True),
    "ten-blocks": MlpProblem(70, 64, 1168, RMS, fp8=True),  # more than two words have exponents for
    "adaptive": AdaptiveProblem("norm_mlp", 3, 77, 80, 144, LAYER, fp8=True),
    "adaptive-per-token": AdaptiveProblem("norm_linear", 2, 70, 80, 64, RMS, torch.float16, True, fp8="backward"),
    "loss": LossProblem(300, 64, 1003, RMS, bias=True, fp8="backward"),
    "loss-few-rows": LossProblem(40, 144, 400, None, torch.float16, fp8="backward"),
    "logprobs": LossProblem(300, 64, 528, None, options={"outputs": ("logprobs",), "softcap": 9.0}, fp8="backward"),
    "loss-frozen": LossProblem(300, 32, 528, RMS, autocast=True, frozen=True, fp8="backward"),
}
TROUBLES = (
    "outliers",
    "late outliers",
    "zeros at first",
    "zero rows",
    "a loss scale of 1e-12",
    "a loss scale of 2**24",
    "no gradient",
)


def troubled(trouble, device, name):
    problem = replace(FP8[name], residual=None)
    tensors = problem.tensors(device)
    x, upstream = tensors["x"], tensors["out0_upstream"]
    if trouble == "outliers":
        x[::37, 5], upstream[3::41, 7] = 1e4, -1e4
    elif trouble == "late outliers":  # past the columns from which the scales are guessed
        x[::37, 100], upstream[3::41, 130], tensors["up_weight"][200:, 99] = 1e4, -1e4, 3.0
    elif trouble == "zeros at first":
        upstream[:, :64], tensors["up_weight"][:64], tensors["down_weight"][:, :64] = 0, 0, 0
    elif trouble == "zero rows":
        x[::3], upstream[::5] = 0, 0
    else:
        upstream *= {"a loss scale of 1e-12": 1e-12, "a loss scale of 2**24": 2**24, "no gradient": 0}[trouble]
    return problem, tensors


def assert_an_overflow_reaches_the_gradients(run, device):
    """A GradScaler looks for it there. The other rows' gradients stay right."""
    problem = FP8["swiglu-backward"]
    tensors = problem.tensors(device)
    sound = run(problem, tensors)
    tensors["out0_upstream"][7, 3] = torch.inf
    results = run(problem, tensors)
    assert not any(results[name].isfinite().all() for name in ("ddown_weight", "dup_weight", "dnorm_weight"))
    assert not results["dx"][7].isfinite().any() and torch.equal(results["dx"][8:], sound["dx"][8:])


def assert_blocks_may_differ_by_any_factor(run, device):
    """Of the hidden layer: tiny, large, all zeros, tiny again. An infinity reaches only its own row."""
    problem = replace(FP8["ten-blocks"], norm=None, residual=None)
    tensors = problem.tensors(device)
    for block, factor in enumerate([1e-30, 4, 0, 0, 0, 0, 1e-25, 1, 1e-9, 0]):
        tensors["up_weight"][128 * block : 128 * (block + 1)] *= factor
    sound = run(problem, tensors)
    assert_passed(accuracy.judge(problem, tensors, sound))
    tensors["x"][7] *= 1e20
    out = run(problem, tensors)["out0"]
    assert out[7].isnan().all() and torch.equal(out[8:], sound["out0"][8:])


def assert_rare_words_keep_their_gradients(run, device):
    problem = FP8["loss"]
    tensors = problem.tensors(device)
    tensors["bias"][100:900:2] -= 25
    tensors["target"][(tensors["target"] >= 100) & (tensors["target"] < 900)] = 7
    rare, in_16_bits = [run(x, tensors)["dweight"][100:900:2].float() for x in (problem, replace(problem, fp8=False))]
    assert ((rare - in_16_bits).norm(dim=1) < 0.1 * in_16_bits.norm(dim=1)).all()


def assert_each_gradient_alone_agrees(run, device, name):
    """Some of these backwards do not read the compressed operands in their pass to FP8."""
    problem = FP8[name]
    tensors = problem.tensors(device)
    together = run(problem, tensors)
    for alone in ("x", "up_weight", "down_weight"):
        result = run(_Alone(problem, alone), tensors)["gradient"]
        assert Error.of(result, together[f"d{alone}"].double()).whole < 0.01, alone


class _Alone(NamedTuple):
    problem: MlpProblem
    name: str
    fp8 = True

    def run(self, library, tensors):
        leaf = tensors[self.name].detach().requires_grad_()
        (out,) = self.problem.call(library, tensors | {self.name: leaf})
        return {"gradient": torch.autograd.grad(out, leaf, tensors["out0_upstream"])[0]}
