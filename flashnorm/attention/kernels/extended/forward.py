"""flash-attn-4's Blackwell forward, with q's norm and rotation before it and the output's norm and residuals after.

Its main loops, barriers and schedulers stay as they are. A tile of q takes this way, if it needs any work:

    load warp       prefetches q to L2; waits until the MMA has let go of the buffer; arrives on _BUFFER_FREE
    softmax warps   start reading q; wait on _BUFFER_FREE; write the buffer; arrive on flash-attn's "q is there"

The load warp cannot arrive twice in a row, since the MMA lets go only of what the softmax warps have written.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from flash_attn.cute.flash_fwd_sm100 import DescaleTensors, FlashAttentionForwardSm100
from flash_attn.cute.named_barrier import NamedBarrierFwdSm100
from flash_attn.cute.utils import elem_pointer

from flashnorm.attention.kernels.extended import common, output, queries
from flashnorm.attention.kernels.extended.config import TILE_ROWS, ForwardConfig, Scores, Side
from flashnorm.attention.kernels.extended.tile_rows import TileRows, tile_at
from flashnorm.device import ptx, tcgen05
from flashnorm.device.control import Invariant, when
from flashnorm.device.tiles import lane_index
from flashnorm.rowwise.kernels.config import Settings
from flashnorm.rowwise.kernels.thread import all_rows_first

# Named barriers after flash-attn's own, one of each for each of the two tiles of queries
_BUFFER_FREE = max(NamedBarrierFwdSm100) + 1
_QUERIES_SAVED = _BUFFER_FREE + 2
_LINE_CHANNELS = 64
_PIPELINE_Q = 8  # among the arguments of flash-attn's `mma`


class Fusion(NamedTuple):
    """Our arguments."""

    q: cute.Tensor
    normalised_q: cute.Tensor | None
    cu_seqlens_q: cute.Tensor | None
    q_settings: Settings
    out_settings: Settings
    out_tensors: output.Tensors


class _AsScales(DescaleTensors):
    """A `Fusion` in place of the fp8 scales: flash-attn hands those to both roles that need it."""

    def __new_from_mlir_values__(self, values: list[Any]) -> "_AsScales":
        return _AsScales(cutlass.new_from_mlir_values(self.q_descale, values))


class _QueriesOfPair(Invariant):
    """q's pipeline, where the first CTA starts the MMA on what both have written. flash-attn's own arrivals and waits
    have a CTA's scope, and so would not order the second CTA's stores before that MMA."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline, self.consumer_release_w_index = pipeline, pipeline.consumer_release_w_index

    def _full(self, stage: Int32 | int) -> Int32:
        return Int32(self.pipeline.sync_object_full.get_barrier(stage).toint())

    def commit(self, stage: Int32, wanted: cutlass.Boolean) -> None:
        ptx.release_shared_to_cluster()
        ptx.arrive_in_peer(self._full(stage), Int32(0), wanted)

    def consumer_wait_w_index_phase(self, stage: int, phase: Int32) -> None:
        ptx.wait_for_peers(self._full(stage), phase)
        ptx.acquire_shared_from_cluster()


class FusedAttention(FlashAttentionForwardSm100):
    def __init__(self, config: ForwardConfig, scores: Scores, packed: bool, has_counter: bool, ctas: Int32) -> None:
        attention = config.attention
        super().__init__(
            attention.head_dim,
            attention.value_dim,
            qhead_per_kvhead=attention.group,
            is_causal=attention.causal,
            is_local=attention.local,
            score_mod=None if scores.softcap is None else common.capped,
            is_varlen_q=packed,
            has_tile_count_semaphore=has_counter,
            config=attention.tuning,
        )
        assert self.m_block_size == TILE_ROWS and not self.is_split_kv
        self.fused, self.heads_in_rows = config, attention.group if self.pack_gqa else 1
        self.prepares_queries = config.queries.norm is not None or config.queries.rope is not None
        self.use_tma_Q: bool = self.use_tma_Q and not self.prepares_queries
        if self.is_static_persistent or has_counter:
            self.TileScheduler: type = _with_grid(self.TileScheduler, ctas // self.cta_group_size * self.cta_group_size)

    def _kv_head_idx(self, head_idx: Int32) -> Int32:
        """Only the next method gets the result, and we need the tile's own head."""
        return head_idx

    def _load_effective_descales(
        self, descale_tensors: _AsScales, batch_idx: Int32, kv_head_idx: Int32
    ) -> tuple[Float32, Float32]:
        """The softmax and the correction warps call this at each tile's start. What it notes holds for that tile."""
        self.fusion, self.sequence, self.head = descale_tensors.q_descale, batch_idx, kv_head_idx
        return Float32(1.0), Float32(1.0)

    def _rows(self, block: Int32, length: Int32) -> TileRows:
        boundaries = self.fusion.cu_seqlens_q
        start = None if boundaries is None else boundaries[self.sequence]
        return TileRows(block, self.head, self.sequence, start, length, self.heads_in_rows)

    def _meet_at_buffer(self, meet: Callable[..., None], stage: Int32 | int) -> None:
        cute.arch.sync_warp()
        meet(barrier_id=_BUFFER_FREE + stage, number_of_threads=queries.THREADS + 32 * len(self.load_warp_ids))

    def load_Q_non_tma(
        self,
        mQ: cute.Tensor,
        sQ: cute.Tensor,
        gmem_tiled_copy_Q: cute.TiledCopy,
        pipeline_q: Any,
        tidx: Int32,
        seqlen_q: Int32,
        work_m: Int32,
        block: int,
        stage: int,
        phase: Int32,
    ) -> None:
        if not self.prepares_queries:
            super().load_Q_non_tma(mQ, sQ, gmem_tiled_copy_Q, pipeline_q, tidx, seqlen_q, work_m, block, stage, phase)
            return
        self.sQ, self.pipeline_q = sQ, pipeline_q  # for the softmax warps, which are traced later
        if stage == 0:
            self._prefetch(mQ, tidx, seqlen_q, work_m)
        pipeline_q.producer_acquire_w_index_phase(stage, phase)
        self._meet_at_buffer(cute.arch.barrier_arrive, stage)

    def _prefetch(self, mQ: cute.Tensor, thread: Int32, length: Int32, work_m: Int32) -> None:
        rank = cute.arch.block_idx_in_cluster() if self.use_2cta_instrs else 0
        for stage in range(self.q_stage):
            for first in range(0, TILE_ROWS, 32 * len(self.load_warp_ids)):
                row = self._q_block(work_m, stage, rank) * TILE_ROWS + first + ptx.opaque(thread)
                start = Int64(elem_pointer(mQ, (row, 0)).toint())
                for column in range(0, self.fused.attention.head_dim, _LINE_CHANNELS):
                    ptx.prefetch_to_l2(start + 2 * column, row < length * self.heads_in_rows)
                ptx.stop_reordering()

    def mma(self, *args: Any, **named: Any) -> None:
        given = list(args)
        if self.prepares_queries and self.use_2cta_instrs:
            given[_PIPELINE_Q] = _QueriesOfPair(given[_PIPELINE_Q])
        super().mma(*given, **named)

    def softmax_step(self, *state: Any, is_first: bool = False, **named: Any) -> Any:
        if is_first and self.prepares_queries:
            block = named["m_block"] + named["thr_mma_qk"].thr_idx
            self._prepare_queries(self._rows(block, named["seqlen"].seqlen_q), named["stage"])
        return super().softmax_step(*state, is_first=is_first, **named)

    def _prepare_queries(self, rows: TileRows, stage: Int32) -> None:
        fusion, tile = self.fusion, tile_at(self.sQ.iterator, self.head_dim_padded, self.q_dtype).nth(stage)

        def wait() -> None:
            self._meet_at_buffer(cute.arch.barrier, stage)

        ahead = 3 if self.num_regs_softmax >= 192 else 2
        queries.prepare(self.fused.queries, fusion.q_settings, rows, fusion.q, fusion.normalised_q, tile, wait, ahead)
        cute.arch.sync_warp()
        # The barrier counts a CTA's loading threads. The softmax warps of both CTAs share those arrivals out.
        arrivals = 32 * len(self.load_warp_ids) // (queries.THREADS // 32 * self.cta_group_size)
        if self.use_2cta_instrs:
            _QueriesOfPair(self.pipeline_q).commit(stage, lane_index() < arrivals)
        else:
            when(lane_index() < arrivals, lambda: self.pipeline_q.producer_commit_w_index(stage))
        if fusion.out_tensors.inner_residual is not None:
            # A correction warp reads rows that other warps saved, and meets only one of them.
            cute.arch.sync_warp()
            cute.arch.barrier(barrier_id=_QUERIES_SAVED + stage, number_of_threads=queries.THREADS)

    def correction_epilogue(
        self,
        thr_mma: cute.ThrMma,
        tOtO: cute.Tensor,
        tidx: Int32,
        stage: int,
        work_m: Int32,
        seqlen_q: Int32,
        scale: Float32,
        sO: cute.Tensor,
        mO_cur: cute.Tensor | None = None,
        gO: cute.Tensor | None = None,
        gmem_tiled_copy_O: cute.TiledCopy | None = None,
        zero_fill: Any = False,
    ) -> None:
        fusion, config = self.fusion, self.fused.output
        if config.norm is None and all(tensor is None for tensor in fusion.out_tensors):
            rest = seqlen_q, scale, sO, mO_cur, gO, gmem_tiled_copy_O, zero_fill
            super().correction_epilogue(thr_mma, tOtO, tidx, stage, work_m, *rest)
            return
        block, index = self._q_block(work_m, stage, thr_mma.thr_idx), ptx.fresh("tid.x") & (TILE_ROWS - 1)
        row = self._rows(block, seqlen_q).row(index)
        address = Int32(self.tmem_o_offset[stage]) + ((index & ~31) << 16)
        sums = output.Sums(address, scale, zero_fill if self.ragged_tma_V else None)
        tile = tile_at(sO.iterator, self.head_dim_v_padded, self.o_dtype)
        tcgen05.fence_after_sync()  # flash-attn's own wait and release around this method have no such fences
        output.OutputRow(config, fusion.out_settings, fusion.out_tensors, row, sums, tile).finish(index)
        tcgen05.fence_before_sync()
        if self.use_correction_warps_for_epi:
            cute.arch.barrier(barrier_id=int(NamedBarrierFwdSm100.Epilogue), number_of_threads=TILE_ROWS)
            self._store_O_to_gmem(sO, gO, mO_cur, gmem_tiled_copy_O, tidx, seqlen_q, block)


def _with_grid(scheduler: type, ctas: Int32) -> type:
    """flash-attn's persistent schedulers ask the GPU for its SMs while they compile."""
    return type(scheduler.__name__, (scheduler,), {"get_grid_shape": staticmethod(lambda _: (ctas, 1, 1))})


class ExtendedForward:
    def __init__(self, config: ForwardConfig) -> None:
        self.config = config

    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        normalised_q: cute.Tensor | None,
        out_tensors: tuple[cute.Tensor | None, ...],
        q_settings: Settings,
        out_settings: Settings,
        sinks: cute.Tensor | None,
        scores: Scores,
        sides: tuple[Side, Side],
        tile_counter: cute.Tensor | None,
        tensor_maps: cute.Tensor | None,
        ctas: Int32,
        stream: CUstream,
    ) -> None:
        """`out_tensors` are in the order of `output.Tensors`."""
        boundaries, rowed = sides[0].cu_seqlens, output.Tensors(*all_rows_first(*out_tensors))
        mQ, mNormalised = all_rows_first(q, normalised_q)
        fusion = Fusion(mQ, mNormalised, boundaries, q_settings, out_settings, rowed)
        FusedAttention(self.config, scores, boundaries is not None, tile_counter is not None, ctas)(
            *(q, k, v, out, lse),
            **common.shared_arguments(scores, *sides, tensor_maps),
            learnable_sink=sinks,
            descale_tensors=_AsScales(fusion),
            tile_count_semaphore=tile_counter,
            mCuTotalMBlocks=sides[0].cu_tiles,
            stream=stream,
        )
