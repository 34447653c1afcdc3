"""Bad input gets an error that names the argument, what came and what was expected."""

import numpy as np
import pytest
import torch

import flashnorm
from flashnorm import Norm, Rope

ones = torch.ones
DENSE = {"q": ones(2, 5, 4, 8), "k": ones(2, 6, 2, 8), "v": ones(2, 6, 2, 8)}


def boundaries(*values):
    return torch.tensor(values, dtype=torch.int32)


PACKED = {name: x.flatten(0, 1) for name, x in DENSE.items()} | {
    "cu_seqlens_q": boundaries(0, 5, 10),
    "cu_seqlens_k": boundaries(0, 6, 12),
    "max_seqlen_q": 5,
    "max_seqlen_k": 6,
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": DENSE["q"].int()}, TypeError, "q must have one of the dtypes .* got torch.int32"),
        ({"q": DENSE["q"].to_sparse()}, TypeError, "q must be an ordinary strided tensor"),
        ({"k": DENSE["k"].half()}, TypeError, "k must have q's dtype, torch.float32, got torch.float16"),
        ({"v": DENSE["v"].to("meta")}, ValueError, "v must be on q's device, cpu, got meta"),
        ({"q": ones(5, 4, 8)}, ValueError, r"q must have shape \[B, S, H, D\].* got \[5, 4, 8\]"),
        ({"q": ones(2, 5, 0, 8)}, ValueError, "H and D at least 1"),
        ({"k": ones(3, 6, 2, 8)}, ValueError, r"k must have shape \[2, 6, 2, 8\], got \[3, 6, 2, 8\]"),
        ({"k": ones(2, 6, 2, 4)}, ValueError, "k must have shape"),
        ({"v": ones(2, 7, 2, 8)}, ValueError, "v must have shape"),
        ({"q": ones(2, 5, 3, 8)}, ValueError, "k's number of heads must divide q's 3, got 2"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be finite"),
        ({"softmax_scale": ones(())}, TypeError, "softmax_scale must be a number, got Tensor"),
        ({"softcap": -1.0}, ValueError, "softcap must be .* at least 0, got -1.0"),
        ({"softcap": float("inf")}, ValueError, "softcap must be finite"),
        ({"causal": "yes"}, TypeError, "causal must be a bool, got str"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
        ({"window_size": (1, 2, 3)}, ValueError, "window_size must be a pair"),
        ({"window_size": (-2, 0)}, ValueError, "window_size must be at least -1, got -2"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size must be an int or None, got float"),
        ({"activation": "swish"}, ValueError, "activation must be one of .*silu.* got 'swish'"),
        ({"q_norm": torch.nn.RMSNorm(8)}, TypeError, "q_norm must be a flashnorm.Norm or None, got RMSNorm"),
        ({"k_norm": Norm("rms", ones(4, 8))}, ValueError, r"k_norm.weight must have shape \[8\] or \[2, 8\]"),
        ({"q_norm": Norm("rms", ones(32))}, ValueError, r"q_norm.weight must have shape \[8\]"),
        ({"out_norm": Norm("rms", None, ones(8), across_heads=True)}, ValueError, r"out_norm.bias .* \[32\]"),
        ({"v_norm": Norm("rms", ones(8).half())}, TypeError, "v_norm.weight must have v's dtype"),
        ({"v_norm": Norm("rms", ones(8, device="meta"))}, ValueError, "v_norm.weight must be on v's device"),
        ({"q_rope": (ones(5, 4), ones(5, 4))}, TypeError, "q_rope must be a flashnorm.Rope"),
        ({"k_rope": Rope(ones(5, 4), ones(5, 4))}, ValueError, r"k_rope.cos must have shape \[6, 4\] or .*\[2, 6, 4\]"),
        ({"q_rope": Rope(ones(5, 8), ones(5, 8))}, ValueError, "q_rope.cos must have 1 to 4 columns"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p must be finite"),
        ({"attn_bias": 0.5}, TypeError, "attn_bias must be a tensor, got float"),
        ({"attn_bias": ones(5, 6).long()}, TypeError, "attn_bias must have one of the dtypes"),
        ({"attn_bias": ones(5, 6).half()}, TypeError, "attn_bias must have q's dtype"),
        ({"attn_bias": ones(5, 6, device="meta").bool()}, ValueError, "attn_bias must be on q's device"),
        ({"attn_bias": ones(2, 5, 6)}, ValueError, r"attn_bias must broadcast to .*\[2, 4, 5, 6\], got \[2, 5, 6\]"),
        ({"attn_bias": ones(1, 1, 1, 5, 6)}, ValueError, "attn_bias must broadcast to"),
        ({"alibi_slopes": ones(4).bfloat16()}, TypeError, "alibi_slopes must have dtype torch.float32"),
        ({"alibi_slopes": ones(2)}, ValueError, r"alibi_slopes must have shape \[4\] or \[2, 4\]"),
    ],
)
def test_dense_attention(change, error, message):
    with pytest.raises(error, match=message):
        flashnorm.flashnorm_attn_func(**DENSE | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": DENSE["q"]}, ValueError, r"q must have shape \[T, H, D\]"),
        ({"cu_seqlens_q": [0, 5, 10]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 10])}, TypeError, "cu_seqlens_q must have dtype torch.int32, got"),
        ({"cu_seqlens_k": boundaries(0, 6, 12).to("meta")}, ValueError, "cu_seqlens_k must be on k's device"),
        ({"cu_seqlens_k": boundaries(0, 6)}, ValueError, r"cu_seqlens_k must have shape \[3\], got \[2\]"),
        ({"cu_seqlens_q": boundaries()}, ValueError, r"cu_seqlens_q must have shape \[B \+ 1\]"),
        ({"cu_seqlens_q": boundaries(0, 5, 4)}, ValueError, "cu_seqlens_q must rise"),
        ({"cu_seqlens_k": boundaries(0, 6, 13)}, ValueError, "cu_seqlens_k must rise .* 12 rows"),
        ({"max_seqlen_k": 5}, ValueError, "max_seqlen_k must be at least the longest length, 6, got 5"),
        ({"max_seqlen_q": torch.tensor(5)}, TypeError, "max_seqlen_q must be an int, got Tensor"),
        ({"q_rope": Rope(ones(2, 5, 4), ones(2, 5, 4))}, ValueError, r"q_rope.cos must have shape \[10, 4\]"),
    ],
)
def test_packed_attention(change, error, message):
    with pytest.raises(error, match=message):
        flashnorm.flashnorm_attn_varlen_func(**PACKED | change)


X, W, RMS = ones(3, 4), ones(5, 4), Norm("rms")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Norm("batch"), ValueError, "kind must be one of"),
        (lambda: Norm("rms", [1.0]), TypeError, "weight must be a tensor"),
        (lambda: Norm("rms", eps=-1e-5), ValueError, "eps must be"),
        (lambda: Norm("rms", weight_offset=1.0), ValueError, "weight_offset must be 0 when there is no weight"),
        (lambda: Norm.from_module(torch.nn.GroupNorm(1, 4)), TypeError, "got GroupNorm"),
        (lambda: Norm.from_module(torch.nn.LayerNorm((2, 4))), ValueError, "across_heads=True"),
        (lambda: Rope(ones(5, 4), ones(5, 2)), ValueError, "sin must have the shape of cos"),
        (lambda: flashnorm.backend("fast"), ValueError, "backend must be one of"),
        (lambda: flashnorm.norm_rope(X), ValueError, "x must have shape"),
        (lambda: flashnorm.norm_linear(X, W.T, norm=RMS), ValueError, r"weight must have shape \[N, 4\], got \[4, 5\]"),
        (lambda: flashnorm.norm_linear(X, W, ones(4), norm=RMS), ValueError, r"bias must have shape \[5\]"),
        (lambda: flashnorm.norm_linear(X, W, [None], norm=RMS), TypeError, "bias must be a tensor or None"),
        (lambda: flashnorm.norm_linear(X, [W, W], ones(5), norm=RMS), TypeError, "bias must be a sequence"),
        (lambda: flashnorm.norm_linear(X, [W, W], [None], norm=RMS), ValueError, "each of the 2 weights"),
        (lambda: flashnorm.norm_linear(X, [], norm=RMS), ValueError, "at least one"),
        (lambda: flashnorm.norm_linear(X, [W, W.half()], norm=RMS), TypeError, r"weight\[1\] must have x's dtype"),
        (lambda: flashnorm.norm_linear(X, W, norm=None), TypeError, "norm must be a flashnorm.Norm"),
        (lambda: flashnorm.norm_linear(X, W, norm=Norm("rms", across_heads=True)), ValueError, "across_heads"),
        (lambda: flashnorm.linear_norm(X, W, norm=Norm("rms", ones(4))), ValueError, r"norm.weight .* \[5\]"),
        (lambda: flashnorm.linear_norm(X, W, norm=RMS, residual=X), ValueError, r"residual must have shape \[3, 5\]"),
        (lambda: flashnorm.linear_norm(X, W, norm=RMS, residual_after_norm=True), ValueError, "residual must be"),
        (lambda: flashnorm.linear_norm_linear(X, W, W, norm=RMS), ValueError, r"weight2 must have shape \[N, 5\]"),
    ],
)
def test_everything_else(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "softmax"}, ValueError, "activation must be one of"),
        ({"activation": torch.relu}, TypeError, "activation must be a str"),
        ({"norm": "rms"}, TypeError, "norm must be"),
        ({"norm": Norm("rms", ones(5))}, ValueError, r"norm.weight .* \[4\]"),
        ({"up_weight": W.T}, ValueError, r"up_weight must have shape \[N, 4\]"),
        ({"down_weight": W}, ValueError, r"down_weight must have shape \[N, 5\]"),
        ({"down_weight": W.T.half()}, TypeError, "down_weight must have x's dtype"),
        ({"gate_weight": ones(6, 4)}, ValueError, r"gate_weight must have shape \[5, 4\]"),
        ({"gate_bias": ones(5)}, ValueError, "gate_bias must be None"),
        ({"down_bias": ones(5)}, ValueError, r"down_bias must have shape \[4\]"),
        ({"norm": Norm("rms", scale=ones(2, 4))}, ValueError, r"norm.scale must have shape \[1, 4\] or \[3, 4\]"),
        ({"norm": Norm("rms", shift=ones(4))}, ValueError, "norm.shift must have shape"),
        ({"norm": Norm("rms", shift=ones(1, 4).half())}, TypeError, "norm.shift must have x's dtype"),
        ({"residual_gate": ones(1, 4)}, ValueError, "residual must be a tensor when there is a residual_gate"),
        ({"residual": X, "residual_gate": ones(3, 1)}, ValueError, "residual_gate must have shape"),
        ({"residual": ones(4)}, ValueError, r"residual must have shape \[3, 4\]"),
        ({"residual": X.to("meta")}, ValueError, "residual must be on"),
    ],
)
def test_the_mlp(change, error, message):
    with pytest.raises(error, match=message):
        flashnorm.norm_mlp(**{"x": X, "up_weight": W, "down_weight": W.T, "norm": RMS, "activation": "gelu"} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": ones(3)}, TypeError, "target must hold class numbers"),
        ({"target": [0, 1, 2]}, TypeError, "target must be a tensor"),
        ({"target": torch.tensor([[0, 1, 2]])}, ValueError, r"target must have shape \[3\]"),
        ({"target": torch.tensor([0, 5, 2])}, IndexError, "from 0 to 4, got 5"),
        ({"ignore_index": 0}, IndexError, "got -100"),
        ({"weight": W.T}, ValueError, r"weight must have shape \[N, 4\]"),
        ({"weight": W[:0]}, ValueError, "a row for each class"),
        ({"softcap": -1.0}, ValueError, "softcap must be"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be at most 1"),
    ],
)
def test_the_loss(change, error, message):
    given = {"x": X, "weight": W, "target": torch.tensor([0, -100, 4]), "norm": RMS}
    with pytest.raises(error, match=message):
        flashnorm.norm_linear_cross_entropy(**given | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"outputs": ("logprobs", "logits")}, ValueError, "outputs must name some of"),
        ({"outputs": ()}, ValueError, "outputs must name some of"),
        ({"outputs": "entropy"}, TypeError, "outputs must be a tuple of names"),
        ({"outputs": ["lse"], "reduction": "sum"}, ValueError, 'needs "logprobs"'),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": -1.0}, ValueError, "temperature must be positive"),
        ({"temperature": torch.nan}, ValueError, "temperature must be finite"),
        ({"target": torch.tensor([0, 1])}, ValueError, r"target must have shape \[3\]"),
    ],
)
def test_logprobs(change, error, message):
    given = {"x": X, "weight": W, "target": torch.tensor([0, -100, 4]), "norm": RMS}
    with pytest.raises(error, match=message):
        flashnorm.norm_linear_logprobs(**given | change)


@pytest.mark.parametrize("flag", [False, True])
def test_numpys_bools_and_integers_are_bools_and_integers(flag):
    torch.manual_seed(0)
    q, k, v = (torch.randn(10, 2, 8) for _ in range(3))
    x, weight, cu, table = torch.randn(5, 8), torch.randn(8, 8), boundaries(0, 4, 10), torch.randn(10, 4)

    def results(as_bool, as_int):
        on = as_bool(flag)
        norm, rope = Norm("rms", across_heads=on), Rope(table, table, interleaved=on, before_norm=on)
        attention = flashnorm.flashnorm_attn_varlen_func(
            q, k, v, cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=as_int(6), max_seqlen_k=as_int(6),
            causal=on, window_size=(as_int(2), as_int(0)), deterministic=on,
            q_norm=norm, q_rope=rope, inner_residual=on, outer_residual=on,
        )  # fmt: skip
        linear = flashnorm.linear_norm(
            x, weight, norm=Norm("rms"), residual=x, residual_after_norm=on, return_prenorm=on
        )
        module = flashnorm.nn.NormLinear(as_int(8), (as_int(16), as_int(8)), norm="rms", bias=on)
        return attention, linear, [torch.tensor(parameter.shape) for parameter in module.parameters()]

    torch.testing.assert_close(results(np.bool_, np.int64), results(bool, int), rtol=0, atol=0)


def test_what_takes_no_adaptive_norm_or_gate_says_so():
    adaptive, q = Norm("rms", scale=ones(1, 1, 4)), ones(1, 3, 2, 4)
    with pytest.raises(ValueError, match="q_norm must have no scale or shift"):
        flashnorm.flashnorm_attn_func(q, q, q, q_norm=adaptive)
    with pytest.raises(ValueError, match="norm must have no scale or shift"):
        flashnorm.nn.NormLinear(4, 4, norm=adaptive)
    with pytest.raises(ValueError, match="residual_gate must be None"):
        flashnorm.linear_norm(X, ones(4, 4), norm=RMS, residual=X, residual_after_norm=True, residual_gate=X)
    with pytest.raises(ValueError, match="two for each pair"):
        flashnorm.norm_rope(q, rope=flashnorm.Rope(ones(3, 3), ones(3, 3), per_channel=True))
