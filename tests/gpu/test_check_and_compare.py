"""`check`, `compare` and `info` on the kernels and the real peers."""

from unittest import mock

import pytest
import torch

import flashnorm
from flashnorm.__main__ import main
from flashnorm.verify import timing
from flashnorm.verify.contenders import OURS
from tests.verify.test_check_and_compare import Skewed

LLM = "--heads 4 --kv-heads 2 --head-dim 128 --causal --q-norm rms --k-norm rms --rope"


def inputs():
    return [torch.randn(2, 600, 4, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def test_check_fits_32k_tokens(capsys):
    torch.cuda.reset_peak_memory_stats()
    assert main(["check", "--batch", "1", "--seqlen", "32768", *LLM.split()]) == 0
    assert "streaming kernels" in capsys.readouterr().out
    assert torch.cuda.max_memory_allocated() < 8 * 2**30  # all scores in fp64 would take 32 GiB


def test_check_fails_on_a_planted_wrong_gradient():
    report = flashnorm.check(lambda q, k, v: flashnorm.flashnorm_attn_func(q, Skewed.apply(k), v), *inputs())
    assert [name for name, verdict in report.verdicts.items() if not verdict.passed] == ["d k"]


def test_compare_has_both_peers():
    report = flashnorm.compare(flashnorm.flashnorm_attn_func, *inputs(), causal=True, q_norm=flashnorm.Norm("rms"))
    assert report and not report.notes
    peers = {f"{role}: {name}" for role in ("bare", "unfused") for name in ("flash-attn", "cuDNN")}
    assert report.microseconds["train"].keys() == report.peak_bytes.keys() == {OURS, *peers}


def test_compare_agrees_where_one_key_leaves_q_and_k_no_gradient():
    assert main(["compare", "--batch", "20", "--seqlen", "1", *LLM.split()]) == 0


def test_a_steps_peak_counts_its_gradients_whatever_ran_before():
    x = torch.zeros(2**20, device="cuda", requires_grad=True)

    def step():
        torch.autograd.grad(x * 2, x, x.detach())

    with mock.patch.object(timing.gc, "collect"):  # its time would often hide the race
        for _ in range(200):
            step()
            assert timing.peak_bytes(step) >= 2 * x.nbytes


@pytest.mark.parametrize(
    ("flags", "peer"),
    [
        (f"--packed --seqlen 600 {LLM}", "flash-attn + norms"),
        ("--seqlen 128 --heads 2 --activation silu --q-norm rms", "PyTorch + norms"),
        ("--function norm_linear --rows 4096", "cuBLAS + norms"),
    ],
)
def test_the_compare_command(flags, peer, capsys):
    assert main(["compare", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert peer in printed and printed.splitlines()[-1].startswith("Training step: flashnorm is")


def test_info_names_the_gpu(capsys):
    assert main(["info"]) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out
