"""Both front ends fuse dropout around linear layers. On a CPU they draw the stock model's numbers."""

import copy
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flashnorm
from tests.support import architectures
from tests.support.dropout_problems import seeded_step
from tests.support.graphs import compiled, fused
from tests.support.models import assert_same, batch, build, own_code, with_lora
from tests.support.stand_in import stand_in_gpu

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

WIDTH = 16
LINEAR_PARTS = {"attention input", "attention output", "mlp input", "mlp output"}


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.norm, self.dropout = formula, nn.LayerNorm(WIDTH), nn.Dropout(0.3)
        self.gate, self.up, self.down = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        self.both, self.scale = nn.Linear(WIDTH, 2 * WIDTH), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        if self.formula == "post-norm":
            return self.norm(x + self.dropout(self.down(F.gelu(self.up(x)))))
        if self.formula == "late":
            return x + F.dropout(self.norm(self.down(F.gelu(self.up(x)))), p=0.2, training=self.training)
        if self.formula == "no residual":
            return self.norm(self.dropout(self.down(F.gelu(self.up(x)))))
        normalised = self.norm(x)
        if self.formula == "scaled":
            return x + self.scale * self.dropout(self.down(F.relu(self.up(normalised))))
        if self.formula == "halves":
            gate, up = self.both(normalised).chunk(2, -1)
        else:
            gate, up = self.gate(normalised), self.up(normalised)
        hidden = self.dropout(F.silu(gate) * up)
        return x + self.dropout(self.down(hidden.to(self.down.weight.dtype) if self.formula == "cast" else hidden))


FORMULAS = ("post-norm", "late", "no residual", "scaled", "halves", "gated", "cast")


def patched(block):
    return flashnorm.patch(nn.Sequential(copy.deepcopy(block)), layers={Block: ["norm"]})


def trained(model, autocast=False):
    torch.manual_seed(3)
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        out = model(x)
    gradients = torch.autograd.grad(out, [x, *model.parameters()], torch.randn_like(out), materialize_grads=True)
    return {"out": out.detach()} | dict(enumerate(gradients))


def dropouts_left(model, autocast=False):
    """Those that run outside our calls."""
    with mock.patch("flashnorm.reference.dropout", lambda x, rate, head: x):
        outs = []
        for _ in range(2):
            with torch.autocast("cpu", enabled=autocast):
                outs.append(model(torch.arange(10.0 * WIDTH).sin().view(2, 5, WIDTH)))
    return not torch.equal(*outs)


@pytest.mark.parametrize("formula", FORMULAS)
def test_patch_fuses_every_dropout(formula):
    block = Block(formula)
    assert_same(trained(model := patched(block)), trained(block))
    assert not dropouts_left(model)
    assert_same(trained(model.eval()), trained(block.eval()))


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_backend_fuses_every_dropout(formula):
    block = Block(formula)
    assert_same(trained(compiled(block)), trained(block))
    assert not dropouts_left(compiled(block))


@pytest.mark.parametrize("front_end", [patched, compiled])
@pytest.mark.parametrize("formula", ["post-norm", "cast"])
def test_under_autocast_the_stream_stays_fp32(front_end, formula):
    block = Block(formula)
    assert_same(trained(model := front_end(block), autocast=True), trained(block, autocast=True), tolerance=0.02)
    with torch.autocast("cpu"):
        findings = flashnorm.explain(model, torch.randn(2, 5, WIDTH))
    assert not [x for x in findings if x.reason and x.part in ("mlp output", "norm")]
    assert not dropouts_left(front_end(block), autocast=True)


def test_a_rate_may_follow_a_schedule_and_a_bad_one_raises_as_in_the_stock_model():
    block = Block("gated")
    model = patched(block)
    for rate in (0.1, 0.6, 1, 0.0):
        block.dropout.p = model[0].dropout.p = rate
        assert_same(trained(model), trained(block))
    model[0].dropout.p = 1.5
    with pytest.raises(ValueError, match="between 0 and 1"):
        trained(model)


def test_a_dropout_with_a_hook_keeps_its_code():
    block = Block("post-norm")
    trained(model := patched(block))
    for one in (block, model[0]):
        one.dropout.register_forward_hook(lambda module, args, out: 2 * out)
    assert_same(trained(model), trained(block))
    assert "dropout has hooks" in own_code(model, {"input": torch.randn(2, 5, WIDTH)})["mlp output"]


def test_the_halves_of_one_layer_share_their_adapters_mask():
    config = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules=["both", "down"], init_lora_weights=False)
    block = peft.inject_adapter_in_model(config, Block("halves")).requires_grad_()
    assert_same(trained(model := patched(block)), trained(block))
    assert not dropouts_left(model)


@pytest.mark.sweep
def test_several_active_adapters_with_dropout_keep_their_code():
    stock = with_lora(build("Llama", layers=1), lora_dropout=0.2)
    stock.add_adapter(
        "second", peft.LoraConfig(target_modules=["down_proj"], lora_dropout=0.1, init_lora_weights=False)
    )
    stock.base_model.set_adapter(["default", "second"])
    model, inputs = flashnorm.patch(copy.deepcopy(stock.train())), batch("Llama")
    assert_same(seeded_step(model, inputs), seeded_step(stock, inputs))
    assert own_code(model, inputs) == {"mlp output": "mlp.down_proj has several active adapters, with dropout"}


def default_model(model_type):
    stock = architectures.build(model_type).train()
    return stock, *next(architectures.batches(stock))


@pytest.mark.parametrize(
    "model_type", ["t5", *[pytest.param(x, marks=pytest.mark.sweep) for x in ("roberta", "gpt2", "bart", "mt5")]]
)
def test_patch_fuses_a_model_with_its_default_dropout(model_type):
    stock, inputs, expected = default_model(model_type)
    assert_same(architectures.step(model := flashnorm.patch(stock), inputs), expected)
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast):
            assert LINEAR_PARTS.isdisjoint(own_code(model, inputs))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "branches"), [("bert", (2, 2)), ("gpt2", (2, 2)), ("bart", (6, 4)), ("t5", (6, 4))]
)
def test_the_backend_fuses_a_model_with_its_default_dropout(model_type, branches):
    stock, inputs, expected = default_model(model_type)
    results = architectures.step(model := compiled(stock, fullgraph=False), inputs)
    assert_same({name: results.get(f"_orig_mod.{name}", results["out"]) for name in expected}, expected)
    counts = fused(flashnorm.explain(model, **inputs))
    assert (counts["attention output"], counts["mlp output"]) == branches


def test_an_adapters_dropout_over_an_odd_width_is_refused():
    config = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules=["up"], init_lora_weights=False)
    block = Block("post-norm")
    block.norm, block.up, block.down = nn.LayerNorm(12), nn.Linear(12, WIDTH), nn.Linear(WIDTH, 12)
    model = patched(peft.inject_adapter_in_model(config, block).bfloat16())
    with stand_in_gpu(), flashnorm.backend("fused"), pytest.raises(NotImplementedError, match="multiple of 8"):
        model(torch.randn(2, 5, 12).bfloat16())
