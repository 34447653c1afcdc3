"""What the front ends ask of attention, on the CPU route."""

import contextlib
from typing import NamedTuple
from unittest import mock

from flashnorm import reference
from flashnorm.integrations.gains import hint


class Call(NamedTuple):
    causal: bool
    is_packed: bool
    bias: tuple | None  # its shape
    dropout: float


@contextlib.contextmanager
def attention_calls():
    calls, attention = [], reference.attention

    def noted(q, k, v, options, packing, *core):
        bias = None if options.attn_bias is None else tuple(map(hint, options.attn_bias.shape))
        calls.append(Call(options.causal, packing is not None, bias, options.dropout_p))
        return attention(q, k, v, options, packing, *core)

    with mock.patch.object(reference, "attention", noted):
        yield calls
