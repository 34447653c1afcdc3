"""Dense softmax attention with a bias, by PyTorch's memory-efficient kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashnorm import reference
from flashnorm.functional.attention import chunks, pytorch_packed
from flashnorm.spec import AttentionOptions


def serves(q: Tensor, k: Tensor, options: AttentionOptions) -> bool:
    """A window goes into the bias, and the kernel writes a gradient for each score of a sample. So for these, the bias
    must have an entry for each query and key already."""
    bias = options.attn_bias
    if bias is None or bias.dtype not in (torch.bool, q.dtype) or options.alibi_slopes is not None:
        return False
    is_full = bias.dim() >= 2 and bias.shape[-2] == q.shape[1] and bias.shape[-1] == k.shape[1]
    fits = q.shape[-1] % 8 == 0 and (is_full or (options.window() == (None, None) and not bias.requires_grad))
    return fits and options.softcap == 0 and not options.deterministic and pytorch_packed.is_available(q.get_device())


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """A few samples at a time, if their gradients for each score would outgrow the bias."""
    assert options.attn_bias is not None
    bias, group = options.attn_bias[(None,) * (4 - options.attn_bias.dim())], q.shape[2] // k.shape[2]
    if (visible := reference.Queries.of(q, k).visible(k.shape[1], options)) is not None:
        bias = bias & visible if bias.dtype == torch.bool else bias.masked_fill(~visible, -torch.inf)
    bias = bias.expand(*bias.shape[:-1], k.shape[1])
    bias = bias if bias.stride(-1) == 1 else bias.contiguous()
    if not torch.compiler.is_compiling() and bias.storage_offset() % 8 != 0:  # PyTorch aligns only the strides
        bias = bias.clone()
    k, v = [x if group == 1 else x.repeat_interleave(group, dim=2) for x in (k, v)]
    samples = pytorch_packed.MOST_SEQUENCES
    if bias.requires_grad:
        samples = min(
            max(max(bias.numel(), 4 * chunks.MOST_SCORES) // (q.shape[1] * q.shape[2] * k.shape[1]), 1), samples
        )
    parts = [[x] if q.shape[0] <= samples else x.split(samples) for x in (q, k, v, bias)]
    outs, scale = [], options.scale(q.shape[-1])
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        for *inputs, own in zip(*parts[:3], parts[3] * len(parts[0]) if bias.shape[0] == 1 else parts[3], strict=True):
            q, k, v = [x.transpose(1, 2) for x in inputs]
            outs.append(F.scaled_dot_product_attention(q, k, v, own, options.dropout_p, scale=scale).transpose(1, 2))
    return outs[0] if len(outs) == 1 else torch.cat(outs)
