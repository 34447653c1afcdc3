"""The compiler backend finds each spelling, and leaves each near miss alone. Everything must equal eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flashnorm
from tests.support.attention_calls import attention_calls
from tests.support.graphs import agrees, compiled, fused, left
from tests.support.spellings import (
    ACTIVATIONS,
    CAUSAL_MASKS,
    NEAR_ACTIVATIONS,
    NEAR_MASKS,
    NEAR_NORMS,
    NEAR_ROPES,
    NORMS,
    ROPES,
)

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

WIDTH, HEADS, HEAD_DIM, TOKENS = 24, 4, 16, 7
RMS = NORMS["F.rms_norm"]


def each(name, functions):
    return pytest.mark.parametrize(name, functions.values(), ids=functions.keys())


def randoms(*shapes):
    return [torch.randn(shape) for shape in shapes]


def layer(outputs=WIDTH):
    """x, a norm's weight and bias, and a linear layer's weight."""
    return randoms((2, TOKENS, WIDTH), WIDTH, WIDTH, (outputs, WIDTH))


def heads(key_heads=HEADS):
    """q, k and v as [B, H, S, D], a norm's weight and bias, and two tables."""
    shapes = [(2, count, TOKENS, HEAD_DIM) for count in (HEADS, key_heads, key_heads)]
    return randoms(*shapes, HEAD_DIM, HEAD_DIM, (TOKENS, HEAD_DIM), (TOKENS, HEAD_DIM))


@each("norm", NORMS)
def test_a_norm_is_fused_into_its_linear_layers(norm):
    def model(x, w, b, weight):
        normalised = norm(x, w, b)
        return F.linear(normalised, weight, b), normalised @ weight

    findings = agrees(model, *layer())
    assert (fused(findings), left(findings)) == ({"linear input": 1}, [])


@pytest.mark.parametrize(("norm", "reason"), NEAR_NORMS.values(), ids=NEAR_NORMS.keys())
def test_a_near_miss_of_a_norm_is_left(norm, reason):
    findings = agrees(lambda x, w, b, weight: F.linear(norm(x, w, b), weight), *layer())
    assert not fused(findings)
    assert [reason in found for found in left(findings)] == [True] * (reason is not None)


def _changed_input(x, w, b, weight):
    x = x * 2
    normalised = RMS(x, w, b).clone()
    x[0].zero_()
    return F.linear(normalised, weight).detach(), x


def _changed_weight(x, w, b, weight):
    own = weight * 1
    normalised = RMS(x, w, b)
    first = F.linear(normalised, own).detach()
    own.t().mul_(2)
    return first, F.linear(normalised, own)


def _changed_result(x, w, b, weight):
    normalised = RMS(x, w, b) * 1
    normalised[:, 0] = 0
    return F.linear(normalised, weight)


def _read_statistic(x, w, b, weight):
    rstd = (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return F.linear(x * rstd, weight), rstd


def _without_gradients(x, w, b, weight):
    with torch.no_grad():
        normalised = RMS(x, w, b)
    return F.linear(normalised, weight)


def _weight_from_a_result(x, w, b, weight):
    normalised = RMS(x, w, b)
    return F.linear(normalised, F.linear(normalised, weight)[0])


def _one_under_autocast(x, w, b, weight):
    normalised = RMS(x, w, b)
    first = F.linear(normalised, weight)
    with torch.autocast("cpu", torch.bfloat16):
        return first, F.linear(normalised, weight)


@pytest.mark.parametrize(
    "model",
    [
        _changed_input,
        _changed_weight,
        _changed_result,
        _read_statistic,
        _without_gradients,
        _weight_from_a_result,
        _one_under_autocast,
    ],
)
def test_what_happens_in_between_keeps_the_code(model):
    findings = agrees(model, *layer())
    assert not fused(findings) and len(left(findings)) == 1


def test_inputs_may_share_memory_in_a_later_call():
    def model(x, w, b, weight, other):
        normalised = RMS(x, w, b)
        other.add_(1)
        return F.linear(normalised, weight)

    with torch.no_grad():
        ours = torch.compile(model, backend="flashnorm")
        assert "may change" in left(flashnorm.explain(ours, *layer(), torch.ones(3)))[0]


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_an_embedding_changes_its_weight_only_with_a_largest_norm(max_norm):
    def model(x, w, b, weight):
        own = weight * 2
        normalised = RMS(x, w, b)
        first = F.linear(normalised, own).detach()
        return first, F.embedding(torch.arange(3), own, max_norm=max_norm), F.linear(normalised, own)

    assert bool(fused(agrees(model, *layer()))) == (max_norm is None)


def test_a_factor_that_is_1_only_at_first_is_not_dropped():
    def model(x, weight, factor):
        return x + F.linear(x, weight) / factor

    ours, (x, _, _, weight) = compiled(model, dynamic=True), layer()
    for factor in (1.0, 2.0, 3.0, 1.0):
        torch.testing.assert_close(ours(x, weight, factor), model(x, weight, factor))


def test_a_weight_that_is_computed_late_moves_up():
    def model(x, w, b, weight):
        normalised = RMS(x, w, b)
        return F.linear(normalised, weight), F.linear(normalised, 2 * weight[:8])

    assert fused(agrees(model, *layer())) == {"linear input": 1}


def _in_place_sum(x, w, b, weight):
    h = F.linear(x, weight)
    h += x
    return RMS(h, w, b)


def _sum_and_norm(x, w, b, weight):
    h = x + F.dropout(F.linear(x, weight), 0.5, training=False)
    return h, RMS(h, w, b)


CLOSINGS = {
    "post-norm": lambda x, w, b, weight: NORMS["moments"](F.linear(x, weight, b) + x, w, b),
    "sandwich": lambda x, w, b, weight: x + NORMS["Gemma's"](F.linear(x, weight), w, b),
    "no residual": lambda x, w, b, weight: RMS(F.linear(x, weight), w, b),
    "a divisor of 1": lambda x, w, b, weight: x + 1 * F.linear(x, weight) / 1.0,
    "in place": _in_place_sum,
    "both": _sum_and_norm,
    "another layout": lambda x, w, b, weight: (x.mT.contiguous().mT + F.linear(x, weight)).mT.view(2, -1),
}


@each("model", CLOSINGS)
def test_a_sum_and_a_norm_are_fused_into_the_layer_before(model):
    findings = agrees(model, *layer())
    assert (fused(findings), left(findings)) == ({"linear output": 1}, [])


def _as_in_sd3(x, scale, shift, gate, branch):
    return x + gate * branch(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)


def _as_in_wan(x, scale, shift, gate, branch):
    normalised = (NORMS["moments"](x.float(), x[0, 0].detach(), x[0, 1].detach()) * (1 + scale) + shift).type_as(x)
    return (x.float() + branch(normalised).float() * gate).type_as(x)


def _by_addcmul(x, scale, shift, gate, branch):
    return torch.addcmul(x, branch(torch.addcmul(shift, F.layer_norm(x, (WIDTH,)), 1 + scale)), gate)


def _with_layer_scale(x, scale, shift, gate, branch):
    return x + branch(torch.rms_norm(x, (WIDTH,)) * (scale + 1)) * gate[0, 0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spread", [lambda x: x[:, None, :], lambda x: x.unsqueeze(1)], ids=["index", "unsqueeze"])
def test_a_scale_may_get_its_1_before_its_dimension(spread, dynamic):
    def model(x, tables, weight):
        scale, shift = tables.chunk(2, 1)
        return F.linear(F.layer_norm(x, (WIDTH,)) * spread(1 + scale) + spread(shift), weight)

    findings = agrees(model, *randoms((3, TOKENS, WIDTH), (3, 2 * WIDTH), (8, WIDTH)), options={"dynamic": dynamic})
    assert (fused(findings), left(findings)) == ({"linear input": 1}, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, TOKENS])
@pytest.mark.parametrize("block", [_as_in_sd3, _as_in_wan, _by_addcmul, _with_layer_scale])
def test_adaptive_norms_and_gates_are_fused(block, rows, dtype):
    def model(x, tables, weight):
        x = block(x, *tables.unbind(), lambda y: F.linear(F.linear(y, weight).tanh(), weight))
        return block(x, *tables.unbind(), lambda y: F.linear(F.gelu(F.linear(y, weight)), weight))

    x, tables, weight = randoms((2, TOKENS, WIDTH), (3, 2, rows, WIDTH), (WIDTH, WIDTH))
    findings = agrees(
        model, *[y.to(dtype) for y in (x, tables, weight / 5)], tolerance=1e-4 if dtype.itemsize == 4 else 0.1
    )
    assert fused(findings) == dict.fromkeys(("linear input", "linear output", "mlp input", "mlp output"), 1)
    assert not left(findings)


def test_a_norm_whose_result_is_also_the_gate_is_left():
    def model(x, w, b, weight):
        normalised = RMS(x, w, b)
        return x + normalised * F.linear(F.relu(F.linear(normalised, weight)), weight)

    assert len(left(agrees(model, *layer()))) == 1


def test_a_sum_that_changes_its_residual_is_left():
    def model(x, w, b, weight):
        h = x * 2
        view = h[0]
        h += F.linear(x, weight)
        return h, view * 1

    assert not fused(agrees(model, *layer()))


@pytest.mark.parametrize("gate", [None, "apart", "first", "second"])
@each("activation", ACTIVATIONS)
def test_an_mlp_is_fused(activation, gate):
    def model(x, w, b, up, down):
        normalised = RMS(x, w, b)
        if gate is None:
            hidden = activation(F.linear(normalised, up[:16]))
        elif gate == "apart":
            hidden = F.linear(normalised, up[16:]) * activation(F.linear(normalised, up[:16]))
        else:
            halves = F.linear(normalised, up).chunk(2, -1)
            hidden = activation(halves[gate == "second"]) * halves[gate == "first"]
        return x + F.linear(hidden, down, b)

    findings = agrees(model, *layer(32), torch.randn(WIDTH, 16))
    assert (fused(findings), left(findings)) == ({"mlp input": 1, "mlp output": 1}, [])


@each("activation", NEAR_ACTIVATIONS)
def test_another_activation_keeps_its_code(activation):
    findings = agrees(lambda x, w, b, up: x + F.linear(activation(F.linear(RMS(x, w, b), up)), up), *layer())
    assert fused(findings) == {"linear input": 1, "linear output": 1}


def attention_with(rope, heads_first=True):
    def model(q, k, v, w, b, cos, sin):
        tables = [x.detach() if heads_first else x.detach()[None, :, None] for x in (cos, sin)]
        q, k = [rope(RMS(x if heads_first else x.transpose(1, 2), w, b), *tables) for x in (q, k)]
        q, k = [x if heads_first else x.permute(0, 2, 1, 3) for x in (q, k)]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)

    return model


@pytest.mark.parametrize("heads_first", [False, True])
@each("rope", ROPES)
def test_a_rotation_is_fused_with_the_norm_before_it(rope, heads_first):
    findings = agrees(attention_with(rope, heads_first), *heads(key_heads=2))
    assert (fused(findings), left(findings)) == ({"qk norm and rope": 1, "attention": 1}, [])


@each("rope", NEAR_ROPES)
def test_a_near_miss_of_a_rotation_is_left(rope):
    findings = agrees(attention_with(rope), *heads())
    assert (fused(findings), len(left(findings))) == ({"attention": 1}, 2)


def test_tables_that_want_gradients_get_them():
    rope = ROPES["rotate-half"]
    findings = agrees(lambda q, k, v, w, b, *tables: F.scaled_dot_product_attention(rope(q, *tables), k, v), *heads())
    assert fused(findings) == {"attention": 1}


REPEATS = {
    "expand": lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, HEADS, TOKENS, HEAD_DIM),
    "unsqueeze": lambda x: x.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=1),
    "tiled": lambda x: x[:, None].expand(-1, 2, -1, -1, -1).reshape(2, HEADS, TOKENS, HEAD_DIM),
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeated_key_heads(name):
    def model(q, k, v, w, b, *_):
        return F.scaled_dot_product_attention(q, REPEATS[name](RMS(k, w, b)), REPEATS[name](v))

    assert len(left(agrees(model, *heads(key_heads=2)))) == (name == "tiled")


def test_norms_across_heads_after_a_rotation_and_on_the_output():
    def model(q, k, v, w, b, cos, sin):
        q = F.rms_norm(q.transpose(1, 2).flatten(2), (HEADS * HEAD_DIM,)).unflatten(2, (HEADS, -1)).transpose(1, 2)
        k = RMS(ROPES["halves"](k, cos.detach(), sin.detach()), w, b)
        out = F.scaled_dot_product_attention(q, k, NORMS["var"](v, w, b))
        return NORMS["Llama's"](out.transpose(1, 2), w, b)

    assert not left(agrees(model, *heads()))


@pytest.mark.parametrize("rotated", ["each", "both", "none"])
def test_two_streams_with_their_own_norms(rotated):
    def model(q, k, v, w, b, cos, sin):
        def rope(x, when, rows=slice(None)):
            return ROPES["FLUX's"](x, cos[rows].detach(), sin[rows].detach()) if rotated == when else x

        def joined(x):
            streams = (slice(3), w), (slice(3, None), b)
            return rope(torch.cat([rope(RMS(x[:, :, own], y, b), "each", own) for own, y in streams], 2), "both")

        return F.scaled_dot_product_attention(joined(q), joined(k), v)

    assert not left(agrees(model, *heads()))


def test_attention_that_is_not_ours_is_left():
    def model(q, k, v, w, b, *_):
        return F.scaled_dot_product_attention(RMS(q, w, b), k[:, :, :4], v[:, :, :4], is_causal=True)

    findings = agrees(model, *heads())
    assert not fused(findings) and "other keys" in left(findings, "attention")[0]


@pytest.mark.parametrize("name", CAUSAL_MASKS | NEAR_MASKS)
def test_a_mask_that_the_graph_builds(name):
    def model(q, k, v, w, b, *_):
        mask = (CAUSAL_MASKS | NEAR_MASKS)[name](q.shape[2])
        first = F.scaled_dot_product_attention(RMS(q, w, b), k, v, mask, scale=0.3)
        return F.scaled_dot_product_attention(first, k, v, attn_mask=mask)

    with attention_calls() as calls:
        findings = agrees(model, *heads(), options={"dynamic": name in ("tril", "where")})
    assert fused(findings)["attention"] == 2
    assert {(call.causal, call.bias is None) for call in calls} == {(name in CAUSAL_MASKS,) * 2}


def test_a_head_size_that_is_marked_dynamic_stays_so():
    def model(q, k, v):
        return F.scaled_dot_product_attention(F.rms_norm(q, q.shape[-1:]), k, v)

    given = heads()[:3]
    for x in given:
        torch._dynamo.mark_dynamic(x, 3)
    ours = compiled(model)
    assert "marked as dynamic" in left(flashnorm.explain(ours, *given), "attention")[0]
    torch.testing.assert_close(ours(*given), model(*given))


def test_keys_that_are_returned_keep_their_norm():
    def model(q, k, v, w, b, *_):
        return F.scaled_dot_product_attention(RMS(q, w, b), k := RMS(k, w, b), v), k

    assert len(left(agrees(model, *heads()))) == 1


def test_the_backend_takes_the_name_of_a_region():
    def backend(module, examples):
        return torch._dynamo.lookup_backend("flashnorm")(module, examples, name="block")

    findings = agrees(lambda x, w, b, weight: F.linear(RMS(x, w, b), weight), *layer(), options={"backend": backend})
    assert fused(findings) == {"linear input": 1}


class GeneratedBlock(nn.Module):
    """A transformer block of random spellings. With `mutated`, one of them is a near miss."""

    def __init__(self, seed, mutated):
        super().__init__()
        draw, near_norms = random.Random(seed), [norm for norm, _ in NEAR_NORMS.values()]
        pools = [(NORMS.values(), near_norms)] * 4 + [(ROPES.values(), NEAR_ROPES.values())]
        pools.append((ACTIVATIONS.values(), NEAR_ACTIVATIONS.values()))
        wrong = draw.randrange(len(pools)) if mutated else None
        self.steps = [draw.choice([*pool[i == wrong]]) for i, pool in enumerate(pools)]
        self.post_norm, self.gated, self.causal = (draw.random() < 0.5 for _ in range(3))
        sizes = [(WIDTH, HEADS * HEAD_DIM)] * 3 + [(HEADS * HEAD_DIM, WIDTH), (WIDTH, 32), (WIDTH, 32), (32, WIDTH)]
        self.layers = nn.ModuleList(nn.Linear(*size, bias=draw.random() < 0.5) for size in sizes)
        self.vectors = nn.ParameterList(randoms(*[WIDTH] * 4, *[HEAD_DIM] * 2))
        self.tables = nn.Buffer(torch.randn(2, 64, 1, HEAD_DIM))

    def attend(self, x):
        _, _, q_norm, k_norm, rope, _ = self.steps
        q, k, v = [layer(x).unflatten(-1, (HEADS, HEAD_DIM)) for layer in self.layers[:3]]
        tables, w, b = self.tables[:, : x.shape[1]], self.vectors[4], self.vectors[5]
        q, k = rope(q_norm(q, w, b), tables[0], tables[1]), rope(k_norm(k, w, b), tables[0], tables[1])
        out = F.scaled_dot_product_attention(*[y.transpose(1, 2) for y in (q, k, v)], is_causal=self.causal)
        return self.layers[3](out.transpose(1, 2).reshape(x.shape[0], x.shape[1], -1))

    def mlp(self, x):
        hidden = self.steps[5](self.layers[4](x))
        return self.layers[6](hidden * self.layers[5](x) if self.gated else hidden)

    def forward(self, x):
        for i, branch in enumerate((self.attend, self.mlp)):
            norm, w, b = self.steps[i], self.vectors[2 * i], self.vectors[2 * i + 1]
            x = norm(x + branch(x), w, b) if self.post_norm else x + branch(norm(x, w, b))
        return x


def seeds(quick, total):
    return [pytest.param(seed, marks=[pytest.mark.sweep] * (seed >= quick)) for seed in range(total)]


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_a_generated_block_is_fused_whole(seed):
    findings = agrees(GeneratedBlock(seed, False), torch.randn(2, TOKENS, WIDTH), options={"dynamic": seed % 4 == 3})
    assert not left(findings)
    assert fused(findings).keys() >= {"qk norm and rope", "attention output", "mlp input", "mlp output"}


@pytest.mark.parametrize("seed", seeds(4, 120))
def test_a_mutated_block_equals_eager(seed):
    assert fused(agrees(GeneratedBlock(seed, True), torch.randn(2, TOKENS, WIDTH), tolerance=1e-3))


def _layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def _sum_in_place_whose_sizes_are_read(x, w, b, weight):
    h = x * 2
    h += F.linear(x, weight)
    return _layer_norm(h).view_as(h)


def _hook_on_a_copy(x, w, b, weight):
    h = x.clone()
    out = F.linear(_layer_norm(h), weight)
    h.register_hook(torch.neg)
    return out + h


def _hook_on_a_weight(x, w, b, weight):
    factor = 1 + w
    out = F.linear(_layer_norm(x) * factor, weight)
    factor.register_hook(torch.neg)
    return out


def _many(step, count):
    def model(x, w, b, weight):
        q = k = x[:, None].tanh()
        for _ in range(count):
            q = step(q, k)
        return F.scaled_dot_product_attention(q.tanh() if count < 100 else q, k, k * 2)

    return model


def _conjugate_rotation(x, w, b, weight):
    turns, k = torch.view_as_complex(weight.detach()[:TOKENS].unflatten(-1, (-1, 2))).conj(), x[:, None] * 2
    q = torch.view_as_real(torch.view_as_complex(x[:, None].unflatten(-1, (-1, 2))) * turns).flatten(3)
    return F.scaled_dot_product_attention(q, k, k + 1)


ODD_GRAPHS = {
    "a sum in place": _sum_in_place_whose_sizes_are_read,
    "a hook on a copy": _hook_on_a_copy,
    "a hook on a weight": _hook_on_a_weight,
    "two norms": lambda x, w, b, weight: F.linear(_layer_norm(RMS(F.linear(x, weight) + x, w, b).clone()), weight),
    "a wider last layer": lambda x, w, b, weight: F.linear(F.gelu(x @ weight).double(), weight.double()) + x,
    "a bias of one": lambda x, w, b, weight: F.linear(_layer_norm(x), weight, b[:1]),
    "a transpose in place": lambda x, w, b, weight: (F.linear(x[0], weight) + x[1]).t_().t().view(-1),
    "large exponents": lambda x, w, b, weight: x.detach().sigmoid() ** float("inf") + (x.tanh() / 1.01) ** 200,
    "a conjugate": _conjugate_rotation,
    "squares": _many(lambda q, k: q * q, 24),
    "a long product": pytest.param(_many(lambda q, k: q * 1.0001, 1100), marks=pytest.mark.sweep),
    "a long sum": pytest.param(_many(lambda q, k: q + k * 1e-3, 520), marks=pytest.mark.sweep),
}


@each("model", ODD_GRAPHS)
def test_an_odd_graph_equals_eager(model):
    agrees(model, *layer(), tolerance=1e-3)


def test_a_size_or_a_float_in_a_product_stays_symbolic():
    def model(x, factor):
        return x.sum(1) / x.shape[1] * factor

    ours = compiled(model, dynamic=True)
    for step, (tokens, factor) in enumerate([(5, 0.5), (9, 0.25)]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(ours(x := torch.randn(3, tokens), factor), model(x, factor))
