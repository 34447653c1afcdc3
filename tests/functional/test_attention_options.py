"""The LSE, sinks, seqused, positions, a head size for v, and dropout: what they mean, on the reference."""

import pytest
import torch

import flashnorm
from flashnorm import Norm, Rope, flashnorm_attn_func, flashnorm_attn_varlen_func


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


Q, K, V, SINKS = noise(2, 7, 4, 8), noise(2, 5, 2, 8, seed=1), noise(2, 5, 2, 6, seed=2), noise(4, seed=3)
COS, SIN = noise(20, 4).cos(), noise(20, 4).sin()


@pytest.mark.parametrize("sinks", [None, SINKS, torch.tensor([-torch.inf, 1e4, -1e4, 0]).double()])
def test_each_query_against_the_definition(sinks):
    out, lse = flashnorm_attn_func(Q, K, V, causal=True, learnable_sink=sinks, return_lse=True)
    assert (out.shape, lse.shape) == ((2, 7, 4, 6), (2, 4, 7))
    for query in range(7):
        for head in range(4):
            keys, values = (x[1, : max(query - 1, 0), head // 2] for x in (K, V))
            scores = keys @ Q[1, query, head] / 8**0.5
            total = torch.cat([scores, *([] if sinks is None else [sinks[head, None]])]).logsumexp(0)
            torch.testing.assert_close(lse[1, head, query], total)
            torch.testing.assert_close(out[1, query, head], (scores - total).exp() @ values)


def test_the_lse_and_the_sinks_have_gradients():
    def attend(q, k, v, sinks):
        return flashnorm_attn_func(q, k, v, causal=True, learnable_sink=sinks, return_lse=True, softcap=2.0)

    assert torch.autograd.gradcheck(attend, [x.clone().requires_grad_() for x in (Q[:1], K[:1], V[:1], SINKS)])


def test_the_lse_is_fp32_and_has_a_row_for_each_head_when_packed():
    q, k, v = (x.flatten(0, 1).bfloat16() for x in (Q, K, V))
    lse = flashnorm_attn_varlen_func(q, k, v, ints(0, 7, 12), ints(0, 5, 10), 7, 5, return_lse=True)[1]
    assert (lse.dtype, lse.shape) == (torch.float32, (4, 14))
    assert lse.isinf().all(0).tolist() == [False] * 12 + [True] * 2


def test_seqused_leaves_out_rows_even_if_they_are_nan():
    q, k, v = (x.flatten(0, 1).clone() for x in (Q, K, V))
    q[4:7] = k[8:] = v[8:] = torch.nan
    weight = noise(8).requires_grad_()
    options = {"causal": True, "q_norm": Norm("layer", weight), "k_norm": Norm("rms", weight)}
    options["out_norm"] = Norm("rms", bias=noise(6))
    used = {"seqused_q": ints(4, 7), "seqused_k": ints(5, 3)}
    out = flashnorm_attn_varlen_func(q, k, v, ints(0, 7, 14), ints(0, 5, 10), 7, 5, **used, **options)
    first = flashnorm_attn_func(Q[:1, :4], K[:1], V[:1], **options)[0]
    second = flashnorm_attn_func(Q[1:], K[1:, :3], V[1:, :3], **options)[0]
    expected = torch.cat([first, torch.zeros_like(first[:3]), second])
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad((x * noise(14, 4, 6)).sum(), weight) for x in (out, expected)))


@pytest.mark.parametrize(
    "positions", [9, torch.arange(7) * 3, torch.arange(7).int()[None], torch.arange(14).view(2, 7).flip(1)], ids=str
)
def test_positions_pick_rows(positions):
    rows = torch.arange(9, 16) if isinstance(positions, int) else positions.squeeze(0)
    expected = flashnorm.norm_rope(Q, None, Rope(COS[rows], SIN[rows]))
    for rope in (Rope(COS, SIN, positions=positions), Rope(COS[None], SIN[None], positions=positions)):
        assert torch.equal(flashnorm.norm_rope(Q, None, rope), expected)
        assert torch.equal(flashnorm_attn_func(Q, K, V, q_rope=rope), flashnorm_attn_func(expected, K, V))


def test_tables_with_a_batch_of_one_serve_any_batch():
    shared, own = Rope(COS[None, :7], SIN[None, :7]), Rope(COS[:7], SIN[:7])
    assert torch.equal(flashnorm.norm_rope(Q, None, shared), flashnorm.norm_rope(Q, None, own))


def test_a_position_that_cannot_be_read_and_lies_outside_gives_nan():
    torch.compiler.reset()
    rope = Rope(COS, SIN, positions=torch.tensor([0, 19, 20, -1, 2**40, 3, 4]))
    out = torch.compile(flashnorm.norm_rope, fullgraph=True, backend="eager")(Q, None, rope)
    assert out.isnan().any(-1)[0, :, 0].tolist() == [False, False, True, True, True, False, False]


def test_dropout_drops_weights_and_keeps_their_mean():
    torch.manual_seed(0)
    q, k = torch.zeros(1, 400, 1, 8), torch.zeros(1, 50, 1, 8)
    weights = flashnorm_attn_func(q, k, torch.eye(50)[None, :, None], dropout_p=0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 50 / 0.75])
    assert float((weights == 0).float().mean()) == pytest.approx(0.25, abs=0.02)


def test_the_module_takes_them():
    module = flashnorm.nn.FlashNormAttention(4, 8, num_kv_heads=2)
    given = *(x.flatten(0, 1) for x in (Q, K, K)), ints(0, 7, 14), ints(0, 5, 10), 7, 5
    options = {"learnable_sink": SINKS, "return_lse": True, "seqused_q": ints(4, 7), "seqused_k": ints(5, 3)}
    torch.testing.assert_close(module(*given, **options), flashnorm_attn_varlen_func(*given, **options))
    with pytest.raises(ValueError, match="need a packed batch"):
        module(Q, K, K, seqused_k=ints(5, 3))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"learnable_sink": SINKS[:2]}, ValueError, "learnable_sink must have shape"),
        ({"learnable_sink": SINKS.half()}, TypeError, "learnable_sink must have"),
        ({"learnable_sink": SINKS, "activation": "relu"}, ValueError, "learnable_sink needs activation"),
        ({"return_lse": True, "activation": "relu"}, ValueError, "return_lse needs activation"),
        ({"return_lse": 1}, TypeError, "return_lse must be a bool"),
        ({"dropout_p": 1.01}, ValueError, "dropout_p must be between 0 and 1"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be between 0 and 1"),
        ({"outer_residual": True}, ValueError, "with a residual, v must have q's head size"),
        ({"out_norm": Norm("rms", noise(8))}, ValueError, r"out_norm.weight must have shape \[6\]"),
        ({"q_rope": Rope(COS, SIN, positions=14)}, ValueError, "within the table's 20 rows"),
        ({"q_rope": Rope(COS, SIN, positions=torch.arange(14, 21))}, ValueError, "under the table's 20 rows"),
        ({"k_rope": Rope(COS, SIN, positions=torch.arange(7))}, ValueError, "k_rope.positions must have shape"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        flashnorm_attn_func(Q, K, V, **options)


@pytest.mark.parametrize(("positions", "error"), [(-1, ValueError), (1.0, TypeError), (torch.ones(7), TypeError)])
def test_bad_positions(positions, error):
    with pytest.raises(error, match="positions must"):
        Rope(COS, SIN, positions=positions)


@pytest.mark.parametrize(
    ("used", "error"),
    [(ints(1, 6), ValueError), (ints(-1, 2), ValueError), (ints(1), ValueError), (ints(1, 2).long(), TypeError)],
)
def test_bad_seqused(used, error):
    with pytest.raises(error, match="seqused_k must"):
        flashnorm_attn_varlen_func(
            *(x.flatten(0, 1) for x in (Q, K, V)), ints(0, 7, 14), ints(0, 5, 10), 7, 5, seqused_k=used
        )


def test_a_bias_and_alibi_are_added_after_the_softcap():
    bias, slopes = noise(4, 7, 5, seed=4), noise(2, 4, seed=5).abs()
    k, v = K.repeat_interleave(2, 2), V.repeat_interleave(2, 2)
    distances = (torch.arange(7)[:, None] + 5 - 7 - torch.arange(5)).abs()
    scores = (
        2 * (torch.einsum("bqhd,bkhd->bhqk", Q, k) * 8**-0.5 / 2).tanh() + bias - slopes[..., None, None] * distances
    )
    found = flashnorm_attn_func(Q, K, V, softcap=2.0, attn_bias=bias, alibi_slopes=slopes)
    torch.testing.assert_close(found, torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v))


@pytest.mark.parametrize("activation", ["softmax", "identity", "gelu"])
def test_false_and_minus_infinity_hide_a_key(activation):
    mask = torch.tensor([True, False, True, True, False])
    expected = flashnorm_attn_func(Q, K[:, mask], V[:, mask], activation=activation)
    for bias in (mask, mask.double().log()):
        torch.testing.assert_close(flashnorm_attn_func(Q, K, V, attn_bias=bias, activation=activation), expected)


def test_a_packed_batch_counts_a_biases_positions_from_each_start():
    bias, slopes = noise(2, 1, 7, 5, seed=4), noise(4, seed=5).abs()
    q, k, v = torch.cat([Q[0, :3], Q[1]]), torch.cat([K[0], K[1, :2]]), torch.cat([V[0], V[1, :2]])
    found = flashnorm_attn_varlen_func(
        q, k, v, ints(0, 3, 10), ints(0, 5, 7), 7, 5, attn_bias=bias, alibi_slopes=slopes
    )
    first = flashnorm_attn_func(Q[:1, :3], K[:1], V[:1], attn_bias=bias[0, :, :3], alibi_slopes=slopes)
    second = flashnorm_attn_func(Q[1:], K[1:, :2], V[1:, :2], attn_bias=bias[1, :, :, :2], alibi_slopes=slopes)
    torch.testing.assert_close(found, torch.cat([first[0], second[0]]))


def test_the_module_drops_only_in_training():
    module = flashnorm.nn.FlashNormAttention(4, 8, num_kv_heads=2, dropout_p=0.5)
    bias = noise(7, 5)
    expected = flashnorm_attn_func(Q, K, K, attn_bias=bias)
    assert not torch.allclose(module(Q, K, K, attn_bias=bias), expected)
    assert torch.equal(module.eval()(Q, K, K, attn_bias=bias), expected)


def test_check_gives_all_its_runs_the_same_mask():
    assert flashnorm.check(flashnorm_attn_func, *[x.bfloat16().requires_grad_() for x in (Q, K, V)], dropout_p=0.3)


@pytest.mark.parametrize(("keys", "causal"), [(5, True), (0, True), (0, False)])
def test_a_sink_of_minus_infinity_is_no_sink_where_a_query_sees_nothing(keys, causal):
    sinks = torch.tensor([-torch.inf, -1e4, 2, 0]).double().requires_grad_()
    _, lse = flashnorm_attn_func(Q, K[:, :keys], V[:, :keys], causal=causal, learnable_sink=sinks, return_lse=True)
    assert torch.equal(lse[0, :, 0], sinks)
    assert torch.autograd.grad(lse[0, :, 0].sum(), sinks)[0].tolist() == [0, 1, 1, 1]
