"""`flashnorm_attn_with_kvcache` without a GPU: what it means, what it refuses, and PyTorch's tools on it."""

import contextlib
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import flashnorm
from flashnorm import Norm, Rope, flashnorm_attn_func, flashnorm_attn_with_kvcache
from flashnorm.__main__ import main
from flashnorm.runtime import plan
from flashnorm.verify import accuracy
from tests.support import cached_problems as cached
from tests.support.cached_problems import CACHED
from tests.support.problems import assert_passed, each
from tests.support.stand_in import kernels_in, stand_in_gpu, traced_as_on_a_gpu

TOKENS, ROOM = 11, 12
CHUNKS = (0, 5, 6, 7, 11)


def sequences():
    generator = torch.Generator().manual_seed(0)
    q, k, v = [torch.randn(2, TOKENS, heads, 8, generator=generator, dtype=torch.float64) for heads in (4, 2, 2)]
    angles = torch.randn(ROOM, 4, generator=generator, dtype=torch.float64)
    return q, k, v, Rope(angles.cos(), angles.sin()), Rope(angles[:TOKENS].cos(), angles[:TOKENS].sin())


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


LAYOUTS = {
    "contiguous": ((2, ROOM), {}),
    "picked": ((3, ROOM), {"cache_batch_idx": int32(2, 0)}),
    "paged": ((7, 4), {"page_table": int32([6, 0, 3], [1, 5, 2])}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"window_size": (3, 0), "softcap": 2.0}, {"learnable_sink": torch.arange(4.0)}, {"activation": "silu"}],
)
def test_chunk_by_chunk_it_gives_what_one_causal_call_does(layout, options):
    (q, k, v, table, rope), (sizes, places) = sequences(), LAYOUTS[layout]
    norms = {"q_norm": Norm("rms"), "k_norm": Norm("layer"), "v_norm": Norm("rms"), "out_norm": Norm("rms")}
    options = options | norms | {"causal": True}
    caches = torch.full((2, *sizes, 2, 8), torch.nan, dtype=torch.float64).unbind()
    outs = [
        flashnorm_attn_with_kvcache(
            q[:, a:b], *caches, k[:, a:b], v[:, a:b], cache_seqlens=a, q_rope=table, k_rope=table, **places, **options
        )
        for a, b in itertools.pairwise(CHUNKS)
    ]
    torch.testing.assert_close(torch.cat(outs, 1), flashnorm_attn_func(q, k, v, q_rope=rope, k_rope=rope, **options))


def test_each_sequence_has_its_own_length_and_padding():
    q, k, v, *_ = sequences()
    lengths = int32(9, 4)
    out, lse = flashnorm_attn_with_kvcache(
        q[:, :1].requires_grad_(), k, v, cache_seqlens=lengths, cache_leftpad=int32(2, 0), return_lse=True
    )
    assert lengths.tolist() == [9, 4] and not out.requires_grad
    for i, keys in enumerate([slice(2, 9), slice(4)]):
        expected = flashnorm_attn_func(q[i, None, :1], k[i, None, keys], v[i, None, keys], return_lse=True)
        torch.testing.assert_close((out[i, None], lse[i, None]), expected)


def test_the_module_decodes_as_it_trains():
    q, k, v, table, rope = sequences()
    module = flashnorm.nn.FlashNormAttention(4, 8, num_kv_heads=2, q_norm="rms", k_norm="layer", causal=True).double()
    torch.nn.init.normal_(module.k_norm.weight)
    caches, expected = k.new_empty(2, 2, ROOM, 2, 8).unbind(), module(q, k, v, q_rope=rope, k_rope=rope)
    out = module.with_kvcache(q, *caches, k, v, cache_seqlens=0, q_rope=table, k_rope=table)
    again = module.with_kvcache(q[:, -1:], *caches, cache_seqlens=TOKENS, q_rope=table)
    torch.testing.assert_close((out, again), (expected, expected[:, -1:]))
    with pytest.raises(ValueError, match="no residual"):
        flashnorm.nn.FlashNormAttention.pffn(4, 8).with_kvcache(q, *caches, cache_seqlens=1)


@each(CACHED)
def test_the_rule_holds_on_a_cpu(problem):
    assert_passed(accuracy.check(problem, problem.tensors("cpu")))


@pytest.mark.parametrize("trouble", cached.TROUBLES)
def test_trouble_stays_in_its_sequence(trouble):
    cached.assert_trouble_stays_in_its_sequence(contextlib.nullcontext, "cpu", trouble)


def test_pages_before_the_window_may_be_gone():
    cached.assert_pages_before_the_window_may_be_gone(contextlib.nullcontext, "cpu")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": torch.zeros(2, 4, 8)}, ValueError, "q must have shape"),
        ({"q": torch.zeros(3, 1, 4, 8), "k": None, "v": None}, ValueError, "an entry for each"),
        ({"q": torch.zeros(2, 1, 3, 8)}, ValueError, "must divide"),
        ({"k_cache": torch.zeros(2, 9, 2, 8).half()}, TypeError, "k_cache must have the dtype"),
        ({"v_cache": torch.zeros(2, 8, 2, 8)}, ValueError, "v_cache"),
        ({"v_cache": torch.zeros(1, 9, 2, 8).expand(2, -1, -1, -1)}, ValueError, "expanded"),
        ({"v": None}, TypeError, "v must be"),
        ({"v": torch.zeros(2, 2, 2, 8)}, ValueError, "v must have shape"),
        ({"k": None, "v": None, "k_norm": Norm("rms")}, ValueError, "cached rows are final"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": None}, TypeError, "cache_seqlens"),
        ({"cache_seqlens": torch.tensor([1, 2])}, TypeError, "int32"),
        ({"cache_seqlens": int32(1)}, ValueError, "cache_seqlens"),
        ({"page_table": int32(0, 1)}, ValueError, "page_table must have shape"),
        ({"page_table": int32([0], [1]), "cache_leftpad": int32(0, 0)}, ValueError, "there is a page_table"),
        ({"q_rope": Rope(*torch.zeros(2, 9, 5))}, ValueError, "q_rope"),
        ({"learnable_sink": torch.zeros(3)}, ValueError, "learnable_sink"),
    ],
)
def test_bad_arguments_leave_the_cache_as_it_was(changes, error, words):
    given = {name: torch.zeros(2, 9, 2, 8) for name in ("k_cache", "v_cache")} | {"q": torch.zeros(2, 1, 4, 8)}
    given |= {"k": torch.ones(2, 1, 2, 8), "v": torch.ones(2, 1, 2, 8), "cache_seqlens": 3} | changes
    with pytest.raises(error, match=words):
        flashnorm_attn_with_kvcache(**given)
    assert not given["k_cache"].any()


def test_torch_compile_takes_every_length_in_one_graph():
    q, k, v, *_ = sequences()
    caches, counter = k.new_zeros(2, 2, ROOM, 2, 8).unbind(), CompileCounter()
    compiled = torch.compile(flashnorm_attn_with_kvcache, backend=counter, fullgraph=True)
    steps = [[x[:, i, None].clone() for x in (q, k, v)] for i in range(TOKENS)]
    outs = [compiled(x[0], *caches, *x[1:], cache_seqlens=int32(i, i)) for i, x in enumerate(steps)]
    torch.testing.assert_close(torch.cat(outs, 1), flashnorm_attn_func(q, k, v, causal=True))
    assert counter.frame_count == 1


def test_a_traced_call_is_one_kernel():
    problem = CACHED["qwen"]
    with stand_in_gpu(), traced_as_on_a_gpu():
        compiled, tensors = torch.compile(problem.call, backend="aot_eager", fullgraph=True), problem.tensors("cpu")
        compiled(flashnorm, tensors)
        with plan.recording() as plans:
            assert compiled(flashnorm, tensors).shape == tensors["q"].shape
    assert kernels_in(plans) == ["DecodingForward"]


@pytest.mark.parametrize("command", ["check", "compare"])
def test_the_commands_take_a_cache(command, capsys):
    flags = ["--cache-seqlens", "40", "0", "--page-size", "16", "--head-dim", "16", "--k-norm", "rms", "--rope"]
    assert main([command, *flags]) == 0
    assert "flashnorm_attn_with_kvcache(q [2, 1, 8, 16]" in capsys.readouterr().out
