"""Once a call's lengths change, no later length needs a kernel that has not been asked for."""

from unittest import mock

import pytest
import torch

import flashnorm
from benchmarks import models
from flashnorm.runtime import ahead, cache
from flashnorm.runtime.ahead import note_new_plan
from flashnorm.runtime.plan import recording
from flashnorm.runtime.program import TorchCall
from tests.support.stand_in import stand_in_gpu


def kernels_of_step(model, rows, tokens, padded):
    mask = torch.arange(tokens) < torch.tensor([tokens, *[tokens - padded] * (rows - 1)])[:, None]
    x = torch.empty(rows, tokens, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    with recording() as plans:
        out = model(inputs_embeds=x, attention_mask=mask)[0]
        out.backward(torch.empty_like(out))
    return {kernel for plan in plans for kernel in plan.program.kernels}


@pytest.mark.parametrize("case", [models.qwen3, models.bert])
def test_a_model_with_padded_batches(case, monkeypatch):
    model, asked = flashnorm.patch(case(layers=1).model.base_model.bfloat16()), set()
    model.config.use_cache = False
    monkeypatch.setattr(ahead, "_plans_made", {})
    monkeypatch.setattr(ahead, "note_new_plan", note_new_plan)
    monkeypatch.setattr(cache, "compile_in_background", asked.update)
    with stand_in_gpu(), mock.patch.object(TorchCall, "action", lambda call: lambda buffers, stream: None):
        first = kernels_of_step(model, 8, 200, True)
        assert not asked
        first |= kernels_of_step(model, 8, 203, True)
        sizes = [(2, 20), (8, 100), (8, 300), (8, 512), (24, 500)]
        later = {x for size in sizes for padded in (True, False) for x in kernels_of_step(model, *size, padded)}
    assert later - first and not later - first - asked
