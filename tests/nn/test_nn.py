import pytest
import torch

import flashnorm
from flashnorm import Norm
from flashnorm.nn import FlashNormAttention, LinearNorm, LinearNormLinear, NormLinear, NormMLP


def shapes(module):
    return {name: tuple(x.shape) for name, x in module.state_dict().items()}


def test_state_dict_keys_and_shapes_stay_as_released():
    assert shapes(FlashNormAttention.pffn(4, 8)) == {
        "q_norm.weight": (32,),
        "q_norm.bias": (32,),
        "out_norm.weight": (32,),
    }
    grouped = FlashNormAttention(
        4, 8, num_kv_heads=2, k_norm=Norm("rms", across_heads=True), v_norm="layer", bias=False
    )
    assert shapes(grouped) == {"k_norm.weight": (16,), "v_norm.weight": (8,)}
    assert shapes(FlashNormAttention.pffn(4, 8, elementwise_affine=False)) == {}


def test_it_computes_the_function_with_its_own_copy_of_the_parameters():
    torch.manual_seed(0)
    norm = Norm("rms", torch.randn(4, 8), eps=0.1, weight_offset=1.0)
    module = FlashNormAttention(4, 8, num_kv_heads=2, q_norm=norm, out_norm="layer", causal=True)
    q, k, v = torch.randn(2, 5, 4, 8), torch.randn(2, 5, 2, 8), torch.randn(2, 5, 2, 8)
    expected = flashnorm.flashnorm_attn_func(q, k, v, q_norm=norm, out_norm=Norm("layer"), causal=True)
    norm.weight.zero_()
    cu_seqlens = torch.tensor([0, 5, 10], dtype=torch.int32)
    packed = module(*(x.flatten(0, 1) for x in (q, k, v)), cu_seqlens, cu_seqlens, 5, 5)
    torch.testing.assert_close(packed.view_as(q), expected)
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(q, k, v), expected)
    packed.square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_reset_parameters_after_building_on_meta():
    gemma = Norm("rms", torch.ones(8), weight_offset=1.0)
    module = FlashNormAttention(2, 8, q_norm=gemma, k_norm="layer", device="meta").to_empty(device="cpu")
    module.reset_parameters()
    assert [x.unique().tolist() for x in module.parameters()] == [[0.0], [1.0], [0.0]]


def test_the_linear_modules_state_dicts_stay_as_released():
    assert shapes(NormLinear(8, 3, norm="rms")) == {"weight": (3, 8), "bias": (3,), "norm.weight": (8,)}
    shared = NormLinear(8, [3, 2], norm="layer", elementwise_affine=False)
    assert shapes(shared) == {"weight.0": (3, 8), "weight.1": (2, 8), "bias.0": (3,), "bias.1": (2,)}
    assert shapes(LinearNorm(8, 3, False, norm="layer")) == {"weight": (3, 8), "norm.weight": (3,), "norm.bias": (3,)}
    assert shapes(LinearNormLinear(8, 4, 2, norm="layer", norm_bias=False)) == {
        "weight1": (4, 8),
        "bias1": (4,),
        "weight2": (2, 4),
        "bias2": (2,),
        "norm.weight": (4,),
    }


def test_the_linear_modules_compute_what_pytorchs_layers_do():
    torch.manual_seed(0)
    x, residual, gamma = torch.randn(2, 5, 8), torch.randn(2, 5, 8), torch.randn(8)
    norm, linear = Norm("rms", gamma, eps=0.1), torch.nn.functional.linear

    def rms(x):
        return torch.nn.functional.rms_norm(x, (8,), gamma, 0.1)

    pre, post = NormLinear(8, (3, 2), False, norm=norm), LinearNorm(8, 8, norm=norm, residual_after_norm=True)
    both = LinearNormLinear(8, 8, 3, norm=norm)
    h = linear(x, both.weight1, both.bias1) + residual
    compiled = torch.compile(pre, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), tuple(linear(rms(x), weight) for weight in pre.weight))
    torch.testing.assert_close(post(x, residual), residual + rms(linear(x, post.weight, post.bias)))
    torch.testing.assert_close(both(x, residual, return_prenorm=True), (linear(rms(h), both.weight2, both.bias2), h))


def test_the_mlps_state_dict_keeps_its_keys():
    gated = NormMLP(8, 24, bias=False, norm="rms", activation="silu", gated=True)
    assert shapes(gated) == {"gate_weight": (24, 8), "up_weight": (24, 8), "down_weight": (8, 24), "norm.weight": (8,)}
    plain = NormMLP(8, 24, 3, norm=None, activation="gelu")
    assert shapes(plain) == {"up_weight": (24, 8), "up_bias": (24,), "down_weight": (3, 24), "down_bias": (3,)}


def test_the_mlp_computes_what_pytorchs_layers_do():
    torch.manual_seed(0)
    x, mlp, functional = (
        torch.randn(2, 5, 8),
        NormMLP(8, 24, norm="layer", activation="silu", gated=True),
        torch.nn.functional,
    )
    normalised = functional.layer_norm(x, (8,), eps=mlp.norm.eps)
    gate = functional.silu(functional.linear(normalised, mlp.gate_weight, mlp.gate_bias))
    hidden = gate * functional.linear(normalised, mlp.up_weight, mlp.up_bias)
    compiled = torch.compile(mlp, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, x), x + functional.linear(hidden, mlp.down_weight, mlp.down_bias))


def test_a_linear_module_resets_after_building_on_meta():
    module = NormLinear(64, [300, 200], norm="rms", device="meta").to_empty(device="cpu")
    module.reset_parameters()
    assert module.norm.weight.unique().tolist() == [1.0]
    assert all(0.11 < x.abs().max() <= 0.125 for x in (*module.weight, *module.bias))


X = torch.ones(1, 3, 2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NormLinear(8, [], norm="rms"), "at least one size"),
        (lambda: NormLinear(8, [4, 0], norm="rms"), "out_features must be at least 1"),
        (lambda: LinearNorm(8, 4, norm=Norm("rms", torch.ones(8))), r"norm.weight must have shape \[4\]"),
        (lambda: LinearNorm(8, 4, norm=Norm("rms", across_heads=True)), "across_heads must be False"),
        (lambda: LinearNormLinear(8, 4, 2, norm="batch"), "norm must be one of"),
        (lambda: NormMLP(8, 0, norm="rms", activation="silu"), "hidden_features must be at least 1"),
        (lambda: NormMLP(8, 4, norm="rms", activation="softmax"), "activation must be one of"),
        (lambda: FlashNormAttention(0, 8), "num_heads must be at least 1"),
        (lambda: FlashNormAttention(4, 8, num_kv_heads=3), "num_kv_heads must divide"),
        (lambda: FlashNormAttention(2, 8, q_norm="batch"), "q_norm must be one of"),
        (lambda: FlashNormAttention(2, 8, q_norm=Norm("rms", torch.ones(4))), "q_norm.weight must have shape"),
        (lambda: FlashNormAttention(2, 8, activation="tanh"), "activation must be one of"),
        (lambda: FlashNormAttention(4, 8)(X, X, X), r"q must have shape \[1, 3, 4, 8\]"),
        (lambda: FlashNormAttention(2, 8)(X, X, X, max_seqlen_q=3), "must come together"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
