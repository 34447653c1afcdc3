"""The benchmarks of models with their own dropout build and run."""

import pytest
import torch

import flashnorm
from benchmarks import models


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["bert-dropout", "bert-dropout-autocast", "gpt2", "t5", "qwen3-lora-dropout"])
def test_a_small_step_has_dropout_and_fused_attention(name):
    case = models.CASES[name](rows=2, layers=1, length=16)
    model = models.fuse(case.model)
    with torch.autocast("cpu", enabled=case.autocast):
        losses = [model(**case.inputs)[0] for _ in range(2)]
    gradients = torch.autograd.grad(losses[0], [x for x in model.parameters() if x.requires_grad])
    assert all(x.isfinite().all() for x in gradients)
    assert losses[0] != losses[1] or name.endswith("lora-dropout")  # a new adapter adds 0
    assert {x.route for x in flashnorm.explain(model) if x.part == "attention"} == {"reference"}
