"""Makes the backend known to torch.compile by its name."""

import importlib.metadata
from typing import Any

NAME = "flashnorm"


def backend(*args: Any, **kwargs: Any) -> Any:
    from flashnorm.integrations.compiler.backend import compile_graph  # noqa: PLC0415

    return compile_graph(*args, **kwargs)


def register() -> None:
    """Only where flashnorm is not installed, and so has no entry point: loading the compiler takes seconds."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        from flashnorm.torch_private import register_backend  # noqa: PLC0415

        register_backend(backend, name=NAME)
