"""Blocks under autocast, which round their fp32 weights and gradients, and odd layouts for those."""

import torch

from flashnorm.runtime.program import Launch
from flashnorm.verify.block_problems import LayerProblem, MlpProblem
from flashnorm.verify.problems import Problem, qk_norm
from flashnorm.verify.projected_problems import ProjectedProblem
from tests.support.linear_problems import FP16, LAYER, RMS

ROUNDED = {
    "mlp": MlpProblem(270, 264, 136, RMS, autocast=True),
    "layer": LayerProblem(270, 136, 72, LAYER, FP16, bias=True, transposed=True, autocast=True, gated=False),
    "post-norm": LayerProblem(140, 136, 264, RMS, autocast=True, out_norm=RMS),
    "projected": ProjectedProblem(qk_norm(2, 140, 140, batch=1), 264, bias=True, autocast=True),
    "projected-resident": ProjectedProblem(Problem(2, 64, 50, 50), 136, bias=True, autocast=True),
}
ODD_LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "off by one": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "rows with gaps": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "one row for all": lambda x: x[:1].expand_as(x),
    "lazily negated": lambda x: torch._neg_view(-x),
}


def launches_in(plans):
    return [step for plan in plans if plan.program for step in plan.program.steps if isinstance(step, Launch)]


def converted_in(plans):
    """The matrices that passes round."""
    return [view for launch in launches_in(plans) if launch.kernel.name == "Convert" for view in launch.views[::2]]


def with_odd_layout(problem, layout, device):
    """Of one of two weights that share a GEMM, and of the upstream gradient."""
    tensors = problem.tensors(device)
    return tensors | {name: ODD_LAYOUTS[layout](tensors[name]) for name in ("up_weight", "out0_upstream")}
