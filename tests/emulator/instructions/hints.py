"""Instructions that change timing or the order of memory accesses, neither of which the emulator models."""

from tests.emulator.instructions.registry import decodes
from tests.emulator.warp import Wait

SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = ("weak", "relaxed", "acquire", "release", "acq_rel", "sc", "volatile")


@decodes("fence", "membar")
def _fence(instruction, _):
    instruction.ignore(*SCOPES, *ORDERS, "gl", "mbarrier_init")
    if instruction.take("tensormap::generic"):
        instruction.need("proxy")
    instruction.ignore("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    return lambda warp, lanes: None


@decodes("prefetch.tensormap", "prefetch.global.L2", "pmevent")
@decodes("griddepcontrol.wait", "griddepcontrol.launch_dependents")  # one launch ends before the next begins
@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _hint(instruction, _):
    return lambda warp, lanes: None


@decodes("cp.async.bulk.prefetch")
def _prefetch(instruction, _):
    instruction.ignore("tensor", "1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "L2::cache_hint")
    return lambda warp, lanes: None


@decodes("setmaxnreg.inc.sync.aligned.u32", "setmaxnreg.dec.sync.aligned.u32", "wgmma.fence.sync.aligned")
def _for_the_whole_warp(instruction, _):
    return lambda warp, lanes: warp.require_converged(lanes)


@decodes("nanosleep.u32")
def _sleep(instruction, _):
    def step(warp, lanes):
        gpu, since = warp.gpu, warp.gpu.nanoseconds
        gpu.has_sleepers = True
        return Wait(lambda: "the clock", lambda: gpu.nanoseconds > since)

    return step
