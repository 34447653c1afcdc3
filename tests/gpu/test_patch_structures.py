"""A family of each structure that `test_patch.py` lacks, and the settings that people use."""

import copy

import pytest
import torch

import flashnorm
from tests.support import architectures
from tests.support.linear_problems import routed
from tests.support.models import assert_accurate, batch, build, compile_blocks, step, with_lora

TOKENS = 300
GEMMS, ATTENTION = ("PreNorm", "kernelsepilogues"), ("_forward_flashnormattention", "_backward_flashnormattention")
# With every expert chosen, no rounding can change the routing.
EXPERTS = {"num_experts_per_tok": 4, "experts_implementation": "eager"}
STRUCTURES = {
    "qwen3_moe": EXPERTS,  # experts behind a norm
    "phi3": {},  # one projection for q, k and v
    "glm4": {},  # interleaved RoPE on half of the channels
    "granite": {},  # scaled branches
    "cohere": {"use_qk_norm": True},  # attention beside the MLP, and a norm's weight for each head
    "gemma2": {"attn_implementation": "eager"},  # softcap
    # A norm of v. With only 16 per-layer inputs, some rows reach a norm near 0, and chance decides the worst row.
    "gemma4_text": {"global_head_dim": 128, "hidden_size_per_layer_input": 256},
    "qwen2_5_vl": {},  # RoPE in sections
    "qwen3_next": EXPERTS | {"layer_types": ["full_attention"] * 2},  # a gate on attention's result
    # Sinks. Their gradient has one value for each head, and the error of only four is mostly chance.
    "gpt_oss": EXPERTS | {"attn_implementation": "eager", "num_attention_heads": 32},
    "modernbert": {},  # a window to both sides
    "dinov3_vit": {},  # RoPE on patches alone
    "whisper": {"use_cache": False},  # attention to an encoder
}


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


def moved(inputs, dtype):
    tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
    return inputs | {name: x.to("cuda", dtype if x.is_floating_point() else None) for name, x in tensors.items()}


def check(stock, inputs, kernels, step=architectures.step, prepare=id, exact=None):
    """Returns the parts that kept their code."""
    stock = stock.to("cuda")
    patched, exact = flashnorm.patch(copy.deepcopy(stock)), (exact or copy.deepcopy(stock)).to("cuda").double()
    prepare(patched)
    step(patched, half := moved(inputs, torch.bfloat16))
    with torch.profiler.profile() as profile:
        results = step(patched, half)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_accurate(results, step(stock, half), step(exact, moved(half, torch.float64)))
    names = " ".join(event.name for event in profile.events())
    assert [kernel for kernel in kernels if kernel not in names] == []
    return {x.part for x in flashnorm.explain(patched) if x.route == "own code" and x.reason != "it did not run"}


@pytest.mark.parametrize("model_type", STRUCTURES)
def test_a_structure_meets_the_rule_on_our_kernels(model_type):
    stock = architectures.build(model_type, **{"head_dim": 64} | STRUCTURES[model_type])
    inputs = next(architectures.batches(stock))[0]
    if "input_ids" in inputs:
        inputs = batch("Llama", "right padding", TOKENS)
    if model_type == "gemma4_text":  # its scores have no scale, so a trained model has that in its norms' weights
        for layer in stock.layers:
            layer.self_attn.k_norm.weight.data /= 8
    # Five layers share Cohere's norm, and one GEMM takes four.
    kept = check(stock.bfloat16(), inputs, GEMMS[model_type == "cohere" :] + ATTENTION)
    assert not kept & {"attention input", "qk norm and rope", "attention"}


def test_an_eager_layer_takes_our_attention_with_no_norm_to_fuse_in_it():
    stock = architectures.build("siglip_vision_model", head_dim=72)
    inputs = next(architectures.batches(stock))[0]
    assert check(stock.bfloat16(), inputs, GEMMS[:1]) == set()


def test_gemma_3_with_images():
    stock = architectures.build("gemma3", head_dim=64)
    inputs = architectures.with_images(stock, TOKENS)
    assert check(stock.bfloat16(), inputs, GEMMS + ATTENTION) == set()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", ["Qwen3", "Gemma 3"])
def test_lora(family, compiled):
    torch.compiler.reset()
    stock = with_lora(build(family, head_dim=64, window=70, layers=1).bfloat16())
    stock.enable_input_require_grads()
    prepare = (lambda model: compile_blocks(model, backend="inductor", fullgraph=True)) if compiled else id
    kernels = "launchersLinear", "ActivationGradient", *ATTENTION
    assert check(stock, batch(family, "both", TOKENS), kernels, step, prepare) == set()


@pytest.mark.parametrize("kind", ["plain", "right padding"])
def test_a_model_that_is_set_to_flash_attn(kind):
    exact = build("Llama", head_dim=64, layers=1).bfloat16()
    stock, inputs = copy.deepcopy(exact), batch("Llama", kind, TOKENS)
    stock.config._attn_implementation = "flash_attention_4"
    real = inputs.get("attention_mask", torch.ones(3, TOKENS)).cuda()[..., None] != 0

    def on_real_tokens(model, inputs):
        """sdpa, which gives the exact result, has other outputs at padding."""
        return step(model, inputs, lambda **given: [model(**given)[0] * real])

    assert check(stock, inputs, GEMMS + ATTENTION, on_real_tokens, exact=exact) == set()


@pytest.mark.parametrize(
    ("replaced", "kernels", "kept"),
    [
        (("swiglu",), GEMMS + ATTENTION, {"mlp input", "mlp output"}),
        (
            ("swiglu", "rms_norm"),
            (GEMMS[1], *ATTENTION),
            {"attention input", "qk norm and rope", "mlp input", "mlp output"},
        ),
    ],
)
def test_beside_liger_kernel(replaced, kernels, kept, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.qwen3 import modeling_qwen3  # noqa: PLC0415

    for name in ("Qwen3RMSNorm", "Qwen3MLP"):
        monkeypatch.setattr(modeling_qwen3, name, getattr(modeling_qwen3, name))  # Liger replaces them for good
    stock = build("Qwen3", head_dim=64, window=70, layers=1).bfloat16()
    switches = {name: name in replaced for name in ("rope", "swiglu", "rms_norm", "fused_linear_cross_entropy")}

    def prepare(model):
        liger.apply_liger_kernel_to_qwen3(model=model, **switches)

    assert check(stock, batch("Qwen3", "both", TOKENS), kernels, step, prepare) == kept
