"""Blackwell's kernels for softmax attention, which extend flash-attn-4's."""
