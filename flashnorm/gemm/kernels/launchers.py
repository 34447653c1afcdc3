"""The two GEMM kernels' entry points. A subclass names its epilogue, and serves both architectures."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from cuda.bindings.driver import CUstream
from cutlass import cute

from flashnorm.gemm.kernels import linear_sm90, linear_sm100, post_norm_sm90, post_norm_sm100
from flashnorm.gemm.kernels.config import Config, Grid, LayerTensors, LazyTensors, TeamTensors
from flashnorm.gemm.kernels.cta import Arguments, Layer
from flashnorm.gemm.kernels.schedule import launch_shape


class Linear:
    """Any CTA takes any tile."""

    ctas: ClassVar[dict[str, Any]] = {"sm90": linear_sm90.Cta, "sm100": linear_sm100.Cta}
    epilogue: Any = None

    def __init__(self, config: Config) -> None:
        self.config, self.cta = config, self.ctas[config.gemm.generation]

    @cute.jit
    def __call__(
        self,
        layers: Sequence[LayerTensors],
        lazy: LazyTensors | None,
        row_scales: cute.Tensor | None,
        column_sums: cute.Tensor | None,
        tensors: Any,
        team: TeamTensors | None,
        grid: Grid,
        stream: CUstream,
    ) -> None:
        described = tuple(map(partial(Layer.describe, self.config.gemm), layers))
        self.gemm(Arguments(described, lazy, row_scales, column_sums, tensors, team, grid)).launch(
            **launch_shape(grid, self.config.gemm.tiling, self.cta.warps), stream=stream
        )

    @cute.kernel
    def gemm(self, arguments: Arguments) -> None:
        self.cta(self.config, self.epilogue, arguments).run()


class PreNorm(Linear):
    """With a lazy norm, and no epilogue."""


class WholeRows(Linear):
    """For an epilogue whose strips have peers, which hold the rest of their rows."""

    ctas: ClassVar[dict[str, Any]] = {"sm90": post_norm_sm90.Cta, "sm100": post_norm_sm100.Cta}
