"""Every family, built from its config, against the stock model."""

import copy
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flashnorm
from flashnorm.runtime import gpu
from tests.support.linear_problems import routed
from tests.support.models import (
    DECODERS,
    FAMILIES,
    VOCABULARY,
    assert_accurate,
    batch,
    build,
    each_decoder,
    each_family,
    own_code,
    pair,
    step,
    with_lora,
)

TOKENS = 300


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


def on_gpu(family, dtype=torch.bfloat16, **settings):
    """Stock, patched, and stock in fp64."""
    stock, patched = (model.to("cuda", dtype) for model in pair(family, head_dim=64, window=70, **settings))
    return stock, patched, copy.deepcopy(stock).double()


def check(models, inputs, call=None, wrap=lambda model: model):
    """PyTorch's attention kernels disagree on padding that sees no key, so all take its plain one."""
    stock, patched, exact = models
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = step(patched, inputs, wrap(patched if call is None else call))
        assert_accurate(results, step(stock, inputs, wrap(stock)), step(exact, inputs))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (family, kind)
        for family in FAMILIES
        for kind in ("plain", "both", "holes", *("cached", "packed") * (family in DECODERS))
    ],
)
def test_the_rule_holds(family, kind):
    check(on_gpu(family), batch(family, kind, TOKENS, "cuda"))


@pytest.mark.parametrize("family", ["Llama", "Gemma 3"])
def test_short_padded_rows_in_fp16(family):
    check(on_gpu(family, torch.float16), batch(family, "both", 150, "cuda"))


@each_family
def test_our_kernels_are_in_the_profile_and_no_norm_of_pytorchs(family):
    patched, inputs = on_gpu(family)[1], batch(family, "both", TOKENS, "cuda")
    assert own_code(patched, inputs).keys() == ({"qk norm and rope"} if family == "OLMo 2" else set())
    step(patched, inputs)
    with torch.profiler.profile() as profile:
        step(patched, inputs)
    events = [event.name for event in profile.events()]
    # An eager RMSNorm has one rsqrt. Only the LayerNorms outside the layers may be PyTorch's.
    outside = sum(
        isinstance(module, torch.nn.LayerNorm) and not re.search(r"\.\d+\.", name)
        for name, module in patched.named_modules()
    )
    assert events.count("aten::rsqrt") + events.count("aten::native_layer_norm") == outside
    names = " ".join(events)
    attention = "resident" if family == "ViT" else "streaming"
    for kernel in (f"{attention}_forward", f"{attention}_backward", "ActivationGradient"):
        assert kernel in names
    assert ("SoftmaxDelta" in names) == (attention == "streaming" and gpu.generation(0) == "sm90")
    assert events.count("aten::conv2d") == (family == "ViT")  # its decoder's, and not its patch embedding's
    assert ("PreNorm" in names) == (family not in ("BERT", "OLMo 2"))


@each_family
def test_autocast_with_checkpointing(family):
    models = on_gpu(family, torch.float32)
    models[1].gradient_checkpointing_enable({"use_reentrant": False})
    check(
        models, batch(family, "both", TOKENS, "cuda"), wrap=lambda m: torch.autocast("cuda", torch.bfloat16)(m.__call__)
    )


@each_family
def test_torch_compile(family):
    torch.compiler.reset()
    models = on_gpu(family, layers=1)
    compiled = torch.compile(flashnorm.patch(models[1], padding_at_ends=True), fullgraph=True)
    check(models, batch(family, "both", TOKENS, "cuda"), compiled)


@pytest.mark.parametrize("family", ["Qwen3", "BERT"])
def test_cuda_graphs_follow_new_padding(family):
    torch.compiler.reset()
    models = on_gpu(family, layers=1)
    compiled = torch.compile(flashnorm.patch(models[1], padding_at_ends=True), fullgraph=True, mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for kind in ("both", "left padding", "right padding", "both"):
        torch.compiler.cudagraph_mark_step_begin()
        check(models, batch(family, kind, TOKENS, "cuda"), compiled)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


@pytest.mark.parametrize("family", ["Qwen3", "ViT"])
def test_capture_by_hand(family):
    (stock, patched, exact), inputs = on_gpu(family), batch(family, "plain", TOKENS, "cuda")
    flashnorm.patch(patched, padding_at_ends=True)

    def run(model):
        out, (names, parameters) = model(**inputs)[0], zip(*model.named_parameters(), strict=True)
        gradients = torch.autograd.grad(out, parameters, upstream.to(out), materialize_grads=True)
        return {"out": out.detach()} | dict(zip(names, gradients, strict=True))

    upstream = torch.randn_like(stock(**inputs)[0])
    run(patched)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(patched)
    for x in inputs.values():
        if torch.is_tensor(x):
            x.copy_(x.flip(1))
    graph.replay()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_accurate(results, run(stock), run(exact))


@pytest.mark.parametrize("loss", [False, True])
@pytest.mark.parametrize("kind", ["plain", "right padding"])
def test_pytorchs_recipe_for_capturing_a_step(kind, loss):
    (stock, patched, exact), inputs = on_gpu("Qwen3"), batch("Qwen3", kind, TOKENS, "cuda")
    inputs |= {"labels": inputs["input_ids"]}
    flashnorm.patch(patched, loss=loss)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            patched.zero_grad()
            patched(**inputs).loss.backward()
    torch.cuda.current_stream().wait_stream(side)
    patched.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        patched(**inputs).loss.backward()
    inputs["input_ids"].copy_(inputs["input_ids"].flip(1))
    graph.replay()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for model in (stock, exact):
            model(**inputs).loss.backward()
    assert_accurate(*[{name: x.grad for name, x in model.named_parameters()} for model in (patched, stock, exact)])


@each_decoder
def test_decoding_from_the_cache(family):
    ids = batch(family, tokens=TOKENS + 2, device="cuda")["input_ids"]

    def last_logits(model):
        out = model(ids[:, :TOKENS], use_cache=True)
        for position in (TOKENS, TOKENS + 1):
            out = model(ids[:, position : position + 1], past_key_values=out[1], use_cache=True)
        return {"out": out.logits}

    with torch.no_grad():
        plain, results, exact = map(last_logits, on_gpu(family))
    assert_accurate(results, plain, exact)


@each_family
def test_flops_are_counted_as_for_the_stock_model(family):
    """PyTorch's formula for attention takes no grouped heads."""
    counts, settings = [], {"num_key_value_heads": 4} if family in DECODERS else {}
    for model in on_gpu(family, **settings)[:2]:
        with FlopCounterMode(display=False) as counter:
            step(model, batch(family, "plain", TOKENS, "cuda"))
        counts.append(counter.get_total_flops())
    assert any("flashnorm" in str(operator) for operator in counter.get_flop_counts()["Global"])
    assert counts[0] == counts[1]


def test_by_default_an_fp32_model_keeps_its_code():
    with flashnorm.backend("auto"):
        reasons = own_code(on_gpu("Llama", torch.float32)[1], batch("Llama", device="cuda"))
    assert "bf16 or fp16" in reasons["whole layer"]


@each_decoder
@pytest.mark.parametrize("setting", ["plain", "autocast", "lora", "compiled"])
def test_the_rule_holds_with_the_loss(family, setting):
    torch.compiler.reset()
    dtype, stock = torch.float32 if setting == "autocast" else torch.bfloat16, build(family, 64, 70, layers=1).cuda()
    stock.loss_type = "ForCausalLM"  # GPT-2 has none, and logs a warning that breaks a graph
    stock = with_lora(stock.to(dtype)) if setting == "lora" else stock.to(dtype)
    patched, inputs = flashnorm.patch(copy.deepcopy(stock), loss=True), batch(family, "plain", TOKENS, "cuda")
    inputs |= {"labels": inputs["input_ids"], "num_items_in_batch": torch.tensor(7, device="cuda")}
    check(
        (stock, patched, copy.deepcopy(stock).double()),
        inputs,
        torch.compile(patched, fullgraph=True) if setting == "compiled" else None,
        wrap=lambda model: torch.autocast("cuda", torch.bfloat16, enabled=setting == "autocast")(model.__call__),
    )
    assert [finding.route for finding in flashnorm.explain(patched) if finding.part == "loss"] == ["fused"]


@pytest.mark.parametrize("family", ["Qwen3", "GPT-2"])
def test_training_follows_the_stock_models_loss_curve(family):
    """As the Trainer does it: fp32 weights under autocast. Each token follows from the one before, but for noise."""
    stock, curves = build(family, 64, 70).cuda(), []
    for model in (copy.deepcopy(stock), flashnorm.patch(stock, loss=True)):
        optimiser, generator, curve = torch.optim.AdamW(model.parameters(), 3e-4), torch.Generator().manual_seed(0), []
        for _ in range(300):
            ids = (5 + torch.randint(3, (8, 128), generator=generator)).cumsum(1).remainder(VOCABULARY).cuda()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            curve.append(loss.detach())
        curves.append(torch.stack(curve))
    assert curves[0][-1] < 0.4 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=0.01, atol=0)
