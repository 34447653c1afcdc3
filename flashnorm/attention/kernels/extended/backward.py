"""Launches flash-attn-4's main backward kernel, as it is. `accumulators.py` has the passes before and after it."""

from cuda.bindings.driver import CUstream
from cutlass import cute
from flash_attn.cute.flash_bwd_sm100 import FlashAttentionBackwardSm100

from flashnorm.attention.kernels.extended import common
from flashnorm.attention.kernels.extended.config import Attention, Scores, Side


class ExtendedBackward:
    def __init__(self, config: Attention) -> None:
        self.config = config

    def __call__(
        self,
        inputs: tuple[cute.Tensor, ...],
        statistics: tuple[cute.Tensor, ...],
        gradients: tuple[cute.Tensor, ...],
        semaphores: tuple[cute.Tensor | None, ...],
        scores: Scores,
        sides: tuple[Side, Side],
        tensor_maps: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        """`inputs` are q, k, v and dO, and `statistics` the LSE in base 2 and delta. The rest go by q, k and v."""
        config, tuning, is_capped = self.config, self.config.tuning, scores.softcap is not None
        kernel = FlashAttentionBackwardSm100(
            config.head_dim,
            config.value_dim,
            is_causal=config.causal,
            is_local=config.local,
            qhead_per_kvhead=config.group,
            deterministic=semaphores[0] is not None,
            score_mod=common.capped if is_capped else None,
            score_mod_bwd=common.through_cap if is_capped else None,
            Q_stage=tuning.num_stages_Q,
            dO_stage=tuning.num_stages_dO,
            **{name: getattr(tuning, name) for name in _TUNED},
        )
        kernel(
            *inputs,
            *statistics,
            *gradients,
            **common.shared_arguments(scores, *sides, tensor_maps),
            **dict(zip(("mdQ_semaphore", "mdK_semaphore", "mdV_semaphore"), semaphores, strict=True)),
            mCuTotalMBlocks=sides[1].cu_tiles,
            stream=stream,
        )


_TUNED = (
    *("tile_m", "tile_n", "cluster_size", "use_2cta_instrs", "spt"),
    *("pack_factor", "head_loop", "registers", "fold_LSE_dPsum"),
)
