import pytest
import torch

import flashnorm
from flashnorm.runtime import gpu


@pytest.fixture(autouse=True)
def fused_on_gpu():
    """A fallback is not a kernel, so every test here runs under backend("fused") unless it says otherwise."""
    obstacle = gpu.missing()
    if obstacle is not None:
        pytest.skip(f"needs a Hopper or Blackwell GPU: {obstacle}")
    with flashnorm.backend("fused"):
        yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
