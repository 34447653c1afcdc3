"""The forward of a norm beside a model's list of layers, such as the final one.

Written out, it is about twenty passes in an eager training step. Inductor fuses those, so a graph keeps them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flashnorm.fusion.calls import normalise_rows
from flashnorm.fusion.chains import norm_fits
from flashnorm.integrations.reading.graph import CALL, Functions, Graph, Known, Step
from flashnorm.integrations.reading.reader import Reader
from flashnorm.integrations.transformers.modules import Dtypes, Modules, NormModule, looks_like_norm
from flashnorm.rowwise.limits import obstacle_for_rows
from flashnorm.runtime.backend import HALF_DTYPES, autocast_dtype, current_backend
from flashnorm.spec import Norm
from flashnorm.torch_private import under_transform

_MOST_READINGS = 16  # for a class and its dtypes


def is_written_out(module: nn.Module) -> bool:
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) or hasattr(module, "flashnorm_base"):
        return False
    return looks_like_norm(module) and not module._modules and type(module).__module__.startswith("transformers.")


def _read(stock: nn.Module, dtypes: Dtypes) -> Functions:
    """Its `run` gives the first fields of a `Norm`, or none if the module must keep its code."""
    graph = Graph(stock)
    found = Modules(Reader(graph, bool, dtypes.stream), dtypes).norm(Step(CALL, (Known("layer", stock, ""),)))
    graph.result = found.argument if isinstance(found, NormModule) and found.keeps_dtype else ()
    return graph.functions("", f"{type(stock).__name__} {id(graph)}")


def _may_take_kernel(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.is_cuda and x.dtype in HALF_DTYPES and x.dim() == 3 and not x.is_nested
    return is_plain and current_backend() != "reference" and not under_transform()


def patched_class(base: Any, rebuild: Callable[[type], nn.Module]) -> Any:
    """`rebuild` makes an empty norm of this class from `base`, for a copy or a pickle."""
    readings: dict[Dtypes, list[Functions]] = {}

    def norm_of(module: nn.Module, dtypes: Dtypes) -> Norm | None:
        stock, known = object.__new__(base), readings.setdefault(dtypes, [])
        stock.__dict__ = module.__dict__
        if (fields := next((x for reading in known if (x := reading.run(stock)) is not None), None)) is None:
            known[:] = _read(stock, dtypes), *known[: _MOST_READINGS - 1]
            fields = known[0].run(stock)
        return Norm(*fields) if fields else None

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(args) == 1 and not kwargs and _may_take_kernel(x := args[0]):
            norm, width = norm_of(self, Dtypes(x.dtype, autocast_dtype(x))), x.shape[-1]
            if norm is not None and norm_fits(norm, x.shape, x) and obstacle_for_rows(x, width, norm) is None:
                return normalise_rows(x, norm)
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return rebuild, (base,), self.__getstate__()

    # The name stays: the Trainer's weight decay and transformers' initialisation go by it.
    members = {"forward": forward, "__reduce_ex__": reduce, "flashnorm_base": base, "__module__": base.__module__}
    return type(base.__name__, (base,), members)
