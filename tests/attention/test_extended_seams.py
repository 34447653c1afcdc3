"""What the extended kernels assume about the installed flash-attn-4."""

import importlib.metadata
import inspect

import pytest

pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")

from flash_attn.cute.flash_fwd_sm100 import FlashAttentionForwardSm100

from flashnorm.attention import flash_attn_4
from flashnorm.attention.kernels.extended.forward import _PIPELINE_Q, FusedAttention

OVERRIDDEN = sorted(
    name for name, x in vars(FusedAttention).items() if hasattr(FlashAttentionForwardSm100, name) and callable(x)
)


def parameters(owner, name):
    return [*inspect.signature(getattr(owner, name)).parameters]


def test_the_extended_version_is_the_one_that_we_install():
    assert any(f"flash-attn-4=={flash_attn_4.VERSION}" in x for x in importlib.metadata.requires("flashnorm"))
    assert flash_attn_4.obstacle() is None


def test_every_extended_method_still_overrides_one():
    seams = ["_kv_head_idx", "_load_effective_descales", "correction_epilogue", "load_Q_non_tma", "mma", "softmax_step"]
    assert ["__init__", *seams] == OVERRIDDEN


@pytest.mark.parametrize("name", sorted({*OVERRIDDEN} - {"__init__", "mma", "softmax_step"}))
def test_an_extended_method_has_the_signature_that_it_overrides(name):
    assert parameters(FusedAttention, name) == parameters(FlashAttentionForwardSm100, name)


def test_the_extended_softmax_step_gets_what_it_reads():
    assert {"is_first", "m_block", "seqlen", "stage", "thr_mma_qk"} <= {
        *parameters(FlashAttentionForwardSm100, "softmax_step")
    }


def test_the_extended_mma_finds_the_pipeline_of_q():
    assert parameters(FlashAttentionForwardSm100, "mma")[1 + _PIPELINE_Q] == "pipeline_q"
