"""The reference against PyTorch's own operators and against finite differences."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from flashnorm import Norm, Rope, reference
from flashnorm.verify.problems import Problem, RandomNorm, everywhere

AFFINE = RandomNorm("layer", weight=True, bias=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def sdpa(q, k, v, **options):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 9), (9, 3)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [(None, None), (2, 1), (-1, 0), (0, -1)])
def test_masks_align_to_the_bottom_right(queries, keys, causal, window):
    q, k, v = randn(2, queries, 4, 8), randn(2, keys, 2, 8), randn(2, keys, 2, 8)
    left, right = (99 if side in (None, -1) else side for side in window)
    mask = torch.ones(queries, keys, dtype=torch.bool)
    mask = mask.triu(keys - queries - left).tril(keys - queries + (0 if causal else right))
    out = flashnorm.flashnorm_attn_func(q, k, v, causal=causal, window_size=window)
    torch.testing.assert_close(out, sdpa(q, k, v, attn_mask=mask))


def test_norms_per_head_are_pytorchs():
    q, k, v = randn(2, 5, 4, 8), randn(2, 6, 2, 8), randn(2, 6, 2, 8)
    weight, bias, by_head = randn(8), randn(8), randn(2, 8)
    out = flashnorm.flashnorm_attn_func(
        q,
        k,
        v,
        softmax_scale=0.3,
        q_norm=Norm("layer", weight, bias, eps=0.1),
        k_norm=Norm("rms", weight, weight_offset=1),
        v_norm=Norm("rms", by_head),
        out_norm=Norm("layer"),
    )
    normed = F.layer_norm(q, [8], weight, bias, 0.1), F.rms_norm(k, [8], weight + 1, 1e-5)
    expected = F.layer_norm(sdpa(*normed, F.rms_norm(v, [8], eps=1e-5) * by_head, scale=0.3), [8])
    torch.testing.assert_close(out, expected)


def test_the_pffn_block():
    q, k, v = randn(2, 5, 3, 8), randn(2, 6, 3, 8), randn(2, 6, 3, 8)
    q1 = F.layer_norm(q, [3, 8])
    weights = F.gelu(torch.einsum("bqhd,bkhd->bhqk", q1, k), approximate="tanh")
    expected = F.rms_norm(torch.einsum("bhqk,bkhd->bqhd", weights, v) + q1, [3, 8], eps=1e-5) + q
    torch.testing.assert_close(flashnorm.nn.FlashNormAttention.pffn(3, 8)(q, k, v), expected)


FORMULAS = {
    "identity": lambda s: s,
    "relu": lambda s: s.clamp(min=0),
    "relu2": lambda s: s.clamp(min=0) ** 2,
    "leaky_relu": lambda s: torch.maximum(s, 0.01 * s),
    "gelu": lambda s: s * torch.special.ndtr(s),
    "gelu_tanh": lambda s: s / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (s + 0.044715 * s**3))),
    "silu": lambda s: s / (1 + torch.exp(-s)),
    "hardswish": lambda s: s * (s + 3).clamp(0, 6) / 6,
}


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_with_softcap_and_a_mask(activation):
    q, k, v = (2 * randn(6, 4) for _ in range(3))
    expected = FORMULAS[activation](5 * torch.tanh(q @ k.T / 2 / 5)).tril() @ v
    batched = (x[None, :, None] for x in (q, k, v))
    out = flashnorm.flashnorm_attn_func(*batched, activation=activation, softcap=5.0, causal=True)
    torch.testing.assert_close(out[0, :, 0], expected)


@pytest.mark.parametrize(("interleaved", "before_norm", "batched"), list(itertools.product([False, True], repeat=3)))
def test_rope_is_a_complex_product(interleaved, before_norm, batched):
    x, weight, angles = randn(2, 5, 3, 8), randn(8), randn(2, 5, 3) if batched else randn(5, 3)
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])

    def turn(x):
        turned, x = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles)[..., None, :], x.clone()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    def norm(x):
        return F.rms_norm(x, [8], weight, 1e-5)

    rope = Rope(angles.cos(), angles.sin(), interleaved, before_norm)
    expected = norm(turn(x)) if before_norm else turn(norm(x))
    torch.testing.assert_close(flashnorm.norm_rope(x, Norm("rms", weight), rope), expected)
    out = flashnorm.flashnorm_attn_func(x, x, x, q_norm=Norm("rms", weight), q_rope=rope, k_rope=rope)
    torch.testing.assert_close(out, sdpa(expected, turn(x), x))


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_a_packed_batch_is_its_sequences_one_by_one(activation):
    options = {"activation": activation, "causal": True, "inner_residual": True, "outer_residual": True}
    problem = Problem(
        4,
        8,
        (5, 0, 3, 9),
        (2, 4, 0, 9),
        tail=3,
        group=2,
        dtype=torch.float64,
        norms=everywhere(AFFINE),
        options=options,
    )
    tensors = problem.tensors("cpu")
    for name in ("q", "k", "v", "upstream"):
        tensors[name][-3:] = torch.nan
    results = problem.run(flashnorm, tensors)
    expected = {name: torch.zeros_like(x) for name, x in results.items()}
    cu_q, cu_k = (cu.tolist() for cu in problem.packing("cpu")[:2])
    for b in range(4):
        queries, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        rows = {"q": queries, "upstream": queries, "out": queries, "dq": queries} | dict.fromkeys(
            ("k", "v", "dk", "dv"), keys
        )
        alone = {name: x[None, rows[name]] if name in rows else x for name, x in tensors.items()}
        for name, x in problem.run(flashnorm, alone, ()).items():
            expected[name][rows.get(name, ...)] += x[0] if name in rows else x
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("lengths", [((), ()), ((0, 0), (1, 2)), ((2, 1), (0, 0)), (0, 3), (3, 0)], ids=str)
def test_empty_input_gives_zero_gradients(lengths):
    problem = Problem(2, 4, *lengths, dtype=torch.float64, norms={"q": AFFINE, "k": AFFINE})
    assert not any(x.any() for x in problem.run(flashnorm, problem.tensors("cpu")).values())


def test_an_understated_maximum_gives_nan_where_it_cannot_be_checked():
    problem = Problem(1, 4, (2, 5), (3, 3))
    out = problem.call(reference, problem.tensors("cpu"), (*problem.packing("cpu")[:2], 4, 3))
    assert out[:2].isfinite().all()
    assert out[2:].isnan().all()


@pytest.mark.parametrize("activation", ["softmax", *reference.ACTIVATIONS])
@pytest.mark.parametrize("lengths", [(3, 2), ((3, 0, 1), (2, 1, 0))], ids=["dense", "packed"])
def test_attention_gradcheck(activation, lengths):
    norms = everywhere(AFFINE) | {"q": RandomNorm("rms", True, True), "out": AFFINE._replace(across_heads=True)}
    options = {"activation": activation, "causal": True, "softcap": 3.0, "inner_residual": True, "outer_residual": True}
    problem = Problem(2, 4, *lengths, tail=1, group=2, dtype=torch.float64, norms=norms, options=options)
    tensors = problem.tensors("cpu")
    del tensors["upstream"]

    def call(*values):
        return problem.call(flashnorm, dict(zip(tensors, values, strict=True)))

    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in tensors.values()], fast_mode=True)


def linear_cases(x, w1, w2, b1, b2, gamma, beta, residual):
    """Pairs of flashnorm's result and PyTorch's. The square first layer lets one norm fit both sides."""
    norm, h = Norm("layer", gamma, beta), F.linear(x, w1, b1)

    def ln(x):
        return F.layer_norm(x, [4], gamma, beta)

    after = {"norm": norm, "residual": residual, "return_prenorm": True}
    return [
        ((flashnorm.norm_linear(x, w2, b2, norm=norm),), (F.linear(ln(x), w2, b2),)),
        (flashnorm.norm_linear(x, [w1, w2], [None, b2], norm=norm), (F.linear(ln(x), w1), F.linear(ln(x), w2, b2))),
        ((flashnorm.linear_norm(x, w1, b1, norm=norm),), (ln(h),)),
        (flashnorm.linear_norm(x, w1, b1, **after), (ln(h + residual), h + residual)),
        (flashnorm.linear_norm(x, w1, b1, residual_after_norm=True, **after), (residual + ln(h), h)),
        (flashnorm.linear_norm_linear(x, w1, w2, b1, b2, **after), (F.linear(ln(h + residual), w2, b2), h + residual)),
    ]


def test_the_linear_functions():
    shapes = [(2, 3, 4), (4, 4), (5, 4), (4,), (5,), (4,), (4,), (2, 3, 4)]
    inputs = [randn(*shape).requires_grad_() for shape in shapes]
    for ours, expected in linear_cases(*inputs):
        torch.testing.assert_close(ours, expected)
    assert torch.autograd.gradcheck(lambda *x: sum((ours for ours, _ in linear_cases(*x)), ()), inputs, fast_mode=True)


@pytest.mark.parametrize(
    "module",
    [
        torch.nn.RMSNorm(8),
        torch.nn.RMSNorm(8, 1e-3, False),
        torch.nn.LayerNorm(8, bias=False),
        torch.nn.LayerNorm((3, 8)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_module(module, dtype):
    for parameter in module.to(dtype).parameters():
        torch.nn.init.normal_(parameter)
    x = (1e-3 * torch.randn(5, 3, 8)).to(dtype)  # small enough that eps matters
    norm = Norm.from_module(module, across_heads=len(module.normalized_shape) == 2)
    torch.testing.assert_close(flashnorm.norm_rope(x, norm), module(x))


def test_each_tokens_results_follow_their_formulas():
    torch.manual_seed(0)
    x, weight, bias = [torch.randn(sizes, dtype=torch.float64) for sizes in [(2, 3, 8), (5, 8), (5,)]]
    target = torch.tensor([[0, 4, -100], [2, 2, 1]])
    options = {"softcap": 3.0, "temperature": 0.7, "outputs": flashnorm.TokenResults._fields}
    results = flashnorm.norm_linear_logprobs(x, weight, target, norm=Norm("rms", eps=0.0), bias=bias, **options)
    z = 3 * torch.tanh(F.linear(F.rms_norm(x, (8,), eps=0.0), weight, bias) / 3) / 0.7
    words = torch.distributions.Categorical(logits=z)
    expected = words.log_prob(target.clamp(min=0)), words.entropy(), z.logsumexp(-1), z.argmax(-1) == target
    torch.testing.assert_close(tuple(results), tuple([y * (target >= 0) for y in expected]))


def test_an_adaptive_norm_and_a_gate_follow_their_formulas():
    torch.manual_seed(0)
    (x, residual), (scale, shift, gate), weight, gamma = [
        torch.randn(size) for size in ((2, 3, 5, 8), (3, 3, 1, 8), (8, 8), 8)
    ]
    h = gate * (x @ weight.T) + residual
    expected = torch.nn.functional.layer_norm(h, (8,), gamma) * (1 + scale) + shift
    norm = flashnorm.Norm("layer", gamma, scale=scale, shift=shift)
    found = flashnorm.linear_norm(x, weight, norm=norm, residual=residual, residual_gate=gate, return_prenorm=True)
    torch.testing.assert_close(found, (expected, h))
    heads = torch.stack([h, 2 * h], 2)
    torch.testing.assert_close(flashnorm.norm_rope(heads, norm)[:, :, 0], expected)
