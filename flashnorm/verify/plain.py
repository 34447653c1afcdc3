"""What `check` runs in place of the public functions: plain PyTorch on the caller's own arguments. It shares none of
our casts, so a mistake in one cannot hide on both sides of the rule."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.functional.attention import composed
from flashnorm.runtime.backend import backend, plain_library, product_dtype, without_autocast
from flashnorm.spec import AttentionOptions, Packing


def _core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> reference.Attended:
    """In linear memory. Autocast rounds a product's operands just so."""
    q, k, v = [x.to(product_dtype(x)) for x in (q, k, v)]
    with without_autocast(q):
        return composed.reference_core(q, k, v, options, packing)


class _Library:
    def __getattr__(self, name: str) -> Any:
        """`check` itself decides whether products are rounded to FP8."""

        def unrounded(*args: Any, fp8: object = False, **kwargs: Any) -> Any:
            return getattr(reference, name)(*args, **kwargs)

        return unrounded

    def flashnorm_attn_func(self, *args: Any, **kwargs: Any) -> Any:
        return reference.flashnorm_attn_func(*args, **kwargs, core=_core)

    def flashnorm_attn_varlen_func(self, *args: Any, **kwargs: Any) -> Any:
        return reference.flashnorm_attn_varlen_func(*args, **kwargs, core=_core)


@contextlib.contextmanager
def in_plain_pytorch() -> Iterator[None]:
    """A patched layer runs its own forward, and a compiled function its own code."""
    with backend("reference"), plain_library.set_to(_Library()), torch.compiler.set_stance("force_eager"):
        yield
