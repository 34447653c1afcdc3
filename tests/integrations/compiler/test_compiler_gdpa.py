"""The compiler backend on attention with another activation than softmax. Everything must equal eager."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from flashnorm import reference
from tests.support.gdpa_blocks import Hstu, Pffn
from tests.support.graphs import agrees, compiled, fused, left
from tests.support.spellings import ACTIVATIONS, ROPES

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

B, H, S, D = 3, 2, 5, 8


def cases(table, *quick):
    """Only those that are named run by default."""
    return [pytest.param(x, id=name, marks=[pytest.mark.sweep] * (name not in quick)) for name, x in table.items()]


@contextlib.contextmanager
def options_seen():
    with mock.patch.object(reference, "attention", wraps=reference.attention) as attention:
        yield lambda: attention.call_args.args[3]


def tensors():
    """q, k and v, a bias and a mask that hides a whole row."""
    mask = torch.rand(B, 1, S, S) < 0.6
    mask[0, 0, 2] = False
    return *[torch.randn(B, H, S, D) for _ in range(3)], torch.randn(H, S, S), mask


def attention(weights):
    return lambda q, k, v, bias, mask: weights(q @ k.transpose(-1, -2), bias, mask) @ v


def causal():
    return torch.ones(S, S, dtype=torch.bool).tril()


@pytest.mark.parametrize(
    "options", cases({"own": (False, False), "shared": (True, False), "dynamic": (False, True)}, "own")
)
def test_a_pffn_block_is_one_call(options):
    shared, dynamic = options
    with options_seen() as seen:
        findings = agrees(
            Pffn(H, D, 6, shared), torch.randn(B, S, H * D), torch.randn(B, 8), options={"dynamic": dynamic}
        )
    assert (fused(findings), left(findings)) == ({"qk norm and rope": 1, "attention": 1}, [])
    assert (
        seen().inner_residual and seen().outer_residual and seen().q_norm.across_heads and seen().out_norm.across_heads
    )


@pytest.mark.parametrize("dynamic", cases({"static": False, "dynamic": True}, "static"))
def test_an_hstu_block_is_one_call(dynamic):
    with options_seen() as seen:
        findings = agrees(Hstu(H, D), torch.randn(B, S, H * D), options={"dynamic": dynamic})
    assert (fused(findings), left(findings)) == ({"attention input": 1, "attention": 1, "attention output": 1}, [])
    assert seen().causal and seen().attn_bias.shape == (1, 1, S, S) and seen().out_norm.across_heads


@pytest.mark.sweep
@pytest.mark.parametrize("shared", [None, False, True])
def test_new_sizes_make_no_new_graph(shared):
    block = Hstu(H, D) if shared is None else Pffn(H, D, 6, shared)
    ours = compiled(block, dynamic=True)
    for step, (batch, tokens) in enumerate([(3, 5), (7, 11)]):
        given = (torch.randn(batch, tokens, H * D), torch.randn(batch, 8))[: 1 + (shared is not None)]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(ours(*given), block(*given))


@pytest.mark.sweep
@pytest.mark.parametrize("autocast", [False, True])
def test_stacked_blocks_in_16_bits(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16

    class Model(torch.nn.ModuleList):
        def forward(self, x, profile):
            with torch.autocast("cpu", enabled=autocast):
                return self[2](self[1](self[0](x, profile), profile))

    model = Model([Pffn(H, D, 6), Pffn(H, D, 6, shared=True), Hstu(H, D)]).to(dtype)
    findings = agrees(model, torch.randn(B, S, H * D, dtype=dtype), torch.randn(B, 8, dtype=dtype), tolerance=0.1)
    assert fused(findings)["attention"] == 3 and not left(findings, "attention")
    assert len(left(findings)) == 4 * autocast  # an fp32 stream is not rounded for a kernel


def _in_place(s, bias, mask):
    s *= 0.3
    s += bias
    return F.silu(s, inplace=True).masked_fill_(~mask, 0)


WEIGHTS = {name: lambda s, bias, mask, f=f: f(s / 3) for name, f in ACTIVATIONS.items()} | {
    "none": lambda s, bias, mask: s,
    "no activation": lambda s, bias, mask: (s + bias) * mask * 0.5,
    "scaled around a bias": lambda s, bias, mask: F.silu((s * 0.5 - bias) / -3 + bias[0]) * 0.25,
    "filled after": lambda s, bias, mask: F.gelu(s + bias).masked_fill(mask, 0),
    "filled before": lambda s, bias, mask: F.leaky_relu((s + bias).masked_fill(mask, 0) * 2),
    "-inf before relu": lambda s, bias, mask: F.relu(s.masked_fill(mask, -math.inf) / 2) ** 2,
    "a low number before silu": lambda s, bias, mask: F.silu(s.masked_fill(mask, -1e9)),
    "where": lambda s, bias, mask: torch.where(mask, F.silu(s), 0.0),
    "where, reversed": lambda s, bias, mask: torch.where(mask, torch.zeros_like(s), F.silu(s)),
    "where, as a method": lambda s, bias, mask: F.silu(s).where(mask, 0),
    "two masks": lambda s, bias, mask: mask.float() * F.silu(s * mask[:, :, :1]) * causal(),
    "the upper half": lambda s, bias, mask: F.silu(s).masked_fill(causal(), 0),
    "a causal mask on transposed scores": lambda s, bias, mask: (F.silu(s).mT * causal()).mT,
    "learned factors": lambda s, bias, mask: F.silu((s + bias) * bias[:, :1, :1]) / bias[:, :1].exp(),
    "merged in between": lambda s, bias, mask: F.silu(s.view(B * H, S, S) + bias[0]).view(B, H, S, S),
    "in place": _in_place,
}


@pytest.mark.parametrize("weights", cases(WEIGHTS, "scaled around a bias", "-inf before relu", "two masks"))
def test_the_steps_on_the_scores(weights):
    assert fused(agrees(attention(weights), *tensors())) == {"attention": 1}


def _changed_mask(s, bias, mask):
    factor = mask.float()
    factor[:, :, 0].mul_(3)
    return F.silu(s) * factor


NEAR_WEIGHTS = {
    "a mask that silu lets through": (lambda s, bias, mask: F.silu(s.masked_fill(mask, -3)), "comes before silu"),
    "a low number that leaks": (lambda s, bias, mask: F.leaky_relu(s.masked_fill(mask, -1e4)), "comes before"),
    "a fill that changes sign": (lambda s, bias, mask: F.relu(s.masked_fill(mask, -5) * -1), "comes before"),
    "a fill with a learned factor": (lambda s, bias, mask: F.relu(s.masked_fill(mask, -5) * bias[0, 0, 0]), "scaled"),
    "a bias after the mask": (lambda s, bias, mask: F.silu(s * mask + bias), "after its mask"),
    "a bias after the activation": (lambda s, bias, mask: F.silu(s) + bias, "after the activation"),
    "a fill of 1": (lambda s, bias, mask: F.silu(s).masked_fill(mask, 1), "other than 0"),
    "a factor for each score": (lambda s, bias, mask: F.silu(s) * bias, "varies by query"),
    "a mask of 0 and 2": (lambda s, bias, mask: F.silu(s) * (2 - mask.float()), "varies by query"),
    "a changed mask": (_changed_mask, "varies by query"),
    "two activations": (lambda s, bias, mask: F.silu(F.gelu(s)), "another activation"),
    "tanh": (lambda s, bias, mask: s.tanh(), "through tanh"),
    "softmax": (lambda s, bias, mask: s.softmax(-1), "softmax"),
    "a sum of the weights": (lambda s, bias, mask: (p := F.relu(s)) + p.mean(), "after the activation"),
    "scores that are their own mask": (lambda s, bias, mask: torch.where(s > 1, s, 0), "something else reads"),
}


@pytest.mark.parametrize("case", cases(NEAR_WEIGHTS, "a mask that silu lets through", "a bias after the mask"))
def test_a_near_miss_is_left_and_explained(case):
    findings = agrees(attention(case[0]), *tensors())
    assert not fused(findings) and [case[1] in reason for reason in left(findings, "attention")] == [True]


@pytest.mark.sweep
@pytest.mark.parametrize("activation", [F.silu, F.relu])
def test_a_bias_of_minus_infinity_hides_only_what_it_does_in_eager(activation):
    q, k, v, bias, mask = tensors()
    model, bias[0, 1, 2] = attention(lambda s, bias, mask: activation(s + bias)), -math.inf
    torch.testing.assert_close(compiled(model)(q, k, v, bias, mask), model(q, k, v, bias, mask), equal_nan=True)


@pytest.mark.sweep
def test_a_factor_is_not_moved_in_fp16():
    given = [x.half() if x.is_floating_point() else x for x in tensors()]
    findings = agrees(attention(lambda s, bias, mask: F.relu(s) / 4096), *given)
    assert "fp16" in left(findings, "attention")[0]


@pytest.mark.sweep
@pytest.mark.parametrize("before", [False, True])
def test_dropout_is_fused_only_after_the_activation(before):
    model = attention(lambda s, bias, mask: F.silu(F.dropout(s, 0.25)) if before else F.dropout(F.silu(s), 0.25) / 2)
    ours, given, results = compiled(model), tensors(), []
    assert bool(fused(flashnorm.explain(ours, *given))) != before
    for call in (ours, model):
        torch.manual_seed(1)
        results.append(call(*given))
    torch.testing.assert_close(*results)


def _norm(x):
    return F.rms_norm(x, x.shape[-1:])


def _by_bmm(q, k, v):
    q, k, v = [x.reshape(B * H, S, D) for x in (_norm(q) * D**-0.5, _norm(k), v)]
    return _norm(torch.bmm(F.silu(torch.bmm(q, k.transpose(1, 2))), v).view(B, H, S, D))


def _with_rope(q, k, v):
    cos, sin = v[0, 0].detach(), v[1, 1].detach()
    q, k = [ROPES["rotate-half"](_norm(x), cos, sin) for x in (q, k)]
    return _norm(F.silu(q @ k.mT) @ v + q)


def _shared(q, k, v):
    x = q.transpose(1, 2).contiguous()
    return x + torch.einsum("bhsn,hnd->bshd", F.gelu(torch.einsum("bshd,hnd->bhsn", _norm(x), k[0])), _norm(v[0]))


def _packed(q, k, v):
    x = q.reshape(-1, H * D)
    scores = torch.einsum("hnd, thd -> nth", k[0], _norm(x).view(-1, H, D))
    return _norm(torch.einsum("hnd,nth->thd", v[0], F.relu(scores)).flatten(1)) + x


PRODUCTS = {
    "bmm": _by_bmm,
    "RoPE": _with_rope,
    "shared by the batch": _shared,
    "no batch": _packed,
    "expanded": lambda q, k, v: (
        F.silu(_norm(q) @ _norm(k[:1]).expand_as(k).contiguous().mT) @ v[0].expand(B, -1, -1, -1)
    ),
    "one key head": lambda q, k, v: F.silu(q @ _norm(k[:, :1]).mT) @ v[:, :1],
    "only the keys shared": lambda q, k, v: F.silu(q @ _norm(k[0, :1]).mT) @ v,
    "shared queries": lambda q, k, v: F.silu(_norm(q[0, :, :2]) @ k.mT) @ v,
    "one head": lambda q, k, v: _norm(F.relu(_norm(q[:, 0]) @ k[:, 0].mT) @ v[:, 0]),
    "one sample and one query": lambda q, k, v: _norm(F.relu(_norm(q[:1, :, :1]) @ k[:1].mT) @ v[:1]),
    "narrow values": lambda q, k, v: _norm(F.relu(q @ k[:, :, :3].mT) @ v[:, :, :3, :4]),
    "transposed": lambda q, k, v: (v.mT @ F.silu(k @ _norm(q).mT)).mT,
    "an ellipsis": lambda q, k, v: torch.einsum(
        "...ij,...jd->...id", torch.einsum("...id,...jd->...ij", q, k).relu(), v
    ),
    "one tensor for all": lambda q, k, v: q + F.relu(q @ q.mT) @ q,
}


@pytest.mark.parametrize("model", cases(PRODUCTS, "bmm", "shared by the batch"))
def test_the_products(model):
    findings = agrees(model, *tensors()[:3])
    assert (fused(findings)["attention"], left(findings)) == (1, [])


def _residual_from_before_a_change(q, k, v):
    x = q * 2
    residual = x.clone()
    x.add_(1)
    return F.silu(x @ k.mT) @ v + residual


def _residual_without_gradient(q, k, v):
    with torch.no_grad():
        residual = q.clone()
    return F.silu(q @ k.mT) @ v + residual


NEAR_ENDINGS = {
    "another residual": lambda q, k, v: _norm(F.silu(q @ k.mT) @ v + k),
    "a transposed residual": lambda q, k, v: F.silu((x := q[..., :S]) @ k[..., :S].mT) @ v[..., :S] + x.mT,
    "a reshaped residual": lambda q, k, v: (F.silu(q @ k.mT) @ v).transpose(1, 2) + q.view(B, S, H, D),
    "x before the norm": lambda q, k, v: _norm(F.silu(_norm(q) @ k.mT) @ v + q),
    "a scaled residual": lambda q, k, v: F.silu((x := q * 0.5) @ k.mT) @ v + x,
    "an unscaled residual": lambda q, k, v: F.silu(((x := _norm(q)) * 0.5) @ k.mT) @ v + x,
    "a norm over the tokens too": lambda q, k, v: _norm((F.silu(q @ k.mT) @ v).flatten(2)),
    "a norm that is returned": lambda q, k, v: (F.silu((x := _norm(q)) @ k.mT) @ v + x, x),
    "a change in between": _residual_from_before_a_change,
    "no gradient": _residual_without_gradient,
}


@pytest.mark.parametrize("model", cases(NEAR_ENDINGS, "a reshaped residual"))
def test_other_residuals_and_norms_keep_their_meaning(model):
    assert fused(agrees(model, *tensors()[:3]))["attention"] == 1


@pytest.mark.sweep
def test_a_sum_over_the_queries_is_no_attention_of_theirs():
    agrees(lambda q, k, v, bias, mask: (F.silu(q @ k.mT + bias) * causal()).mT @ v, *tensors())


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_random_steps_equal_eager(seed):
    steps = [
        *[F.silu, F.relu, F.leaky_relu, lambda s: s * 0.5, lambda s: s / -2, lambda s: s.mT, lambda s: s * causal()],
        *["bias", "factor", "product", "fill", "low"],
    ]
    chosen = random.Random(seed).choices(steps, k=4)

    def weights(s, bias, mask):
        for step in chosen:
            if step in ("bias", "factor", "product"):
                s = s + bias if step == "bias" else s * bias[:, :1] if step == "factor" else s * mask
            else:
                s = step(s) if callable(step) else s.masked_fill(mask, 0 if step == "fill" else -200)
        return s

    findings = agrees(attention(weights), *tensors())
    assert fused(findings)["attention"] + len(left(findings, "attention")) == 1
