"""The emulator on hand-written PTX: what it reports, and the manual's corner cases."""

import contextlib
import re
import struct

import numpy as np
import pytest

from tests.emulator.errors import Deadlock, Fault, Unsupported
from tests.emulator.machine import Gpu, Launch, Settings
from tests.emulator.parser import parse
from tests.emulator.program import Program

# %r0 is the thread, %r1 the start of shared memory, and %rd0 the thread's word of the result, which gets %r2.
KERNEL = """
.target sm_90a
.extern .shared .align 1024 .b8 memory[];
.visible .entry test(.param .u64 result) {
    .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>; .reg .b64 %rd<4>;
    mov.u32 %r0, %tid.x;
    mov.u32 %r1, memory;
    ld.param.u64 %rd1, [result];
    mad.wide.u32 %rd0, %r0, 4, %rd1;
    BODY
    st.global.b32 [%rd0], %r2;
    ret;
}"""
NAN = 0x7FFF7FFF
BARRIER = """
    setp.eq.u32 %p0, %r0, 0;
    @%p0 mbarrier.init.shared.b64 [%r1], 1;
    bar.sync 0;"""
WAIT = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%r1], 0; @!done bra again; }"


def run(body, threads=32, cluster=1, seed=0):
    result = np.arange(threads, dtype=np.uint32)
    extent = (result.ctypes.data, result.ctypes.data + result.nbytes)
    launch = Launch((cluster, 1, 1), (threads, 1, 1), (cluster, 1, 1), 256, struct.pack("Q", extent[0]))
    Gpu(Program(parse(KERNEL.replace("BODY", body))["test"]), launch, [extent], Settings(seed, patience=999)).run()
    return result.tolist()


def bits(x):
    return struct.unpack("I", struct.pack("f", x))[0]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r2, -7, 2;", -3),
        ("rem.s32 %r2, -7, 2;", -1),
        ("mul.hi.s32 %r2, -2, 0x40000000;", -1),
        ("mul.hi.u64 %rd2, -1, 6; cvt.u32.u64 %r2, %rd2;", 5),
        ("shl.b32 %r2, 1, 32;", 0),
        ("shr.s32 %r2, -5, 200;", -1),
        ("min.relu.s32 %r2, -5, 3;", 0),
        ("bmsk.clamp.b32 %r2, 4, 40;", 0xFFFFFFF0),
        ("bfe.u32 %r2, 0xABCD, 4, 8;", 0xBC),
        ("clz.b32 %r2, 0x10000;", 15),
        ("prmt.b32 %r2, 0x03020180, 0x07060504, 0x8741;", 0xFF070401),
        ("shf.l.wrap.b32 %r2, 0x80000000, 1, 33;", 3),
        ("mov.b16 %h0, 0x80; cvt.s32.s8 %r2, %h0;", -128),
        ("cvt.rzi.s32.f32 %r2, -2.75;", -2),
        ("cvt.rni.s32.f32 %r2, 0f7FFFFFFF;", 0),
        ("cvt.rn.bf16x2.f32 %r2, 0f3F818000, 0f3F808000;", 0x3F823F80),
        ("cvt.sat.f32.f32 %r2, 0f7FFFFFFF;", 0),
        ("add.rm.f32 %r2, 8388608.0, 0.75;", bits(8388608.0)),
        ("fma.rn.f32 %r2, 0f3F800001, 0f3F800001, 0fBF800002;", bits(2.0**-46)),
        ("ex2.approx.ftz.f32 %r2, -130.0;", 0),
        ("max.f32 %r2, 0f7FFFFFFF, 1.0;", bits(1.0)),
        ("mov.b32 %r2, 0xC0003F80; max.NaN.xorsign.abs.bf16x2 %r2, %r2, 0x3F804040;", 0xC0004040),
        ("setp.ne.f32 %p0, 0f7FFFFFFF, 1.0; selp.b32 %r2, 1, 0, %p0;", 0),
        ("setp.neu.f32 %p0, 0f7FFFFFFF, 1.0; selp.b32 %r2, 1, 0, %p0;", 1),
        ("setp.lt.u32 %p0, %r0, 3; vote.sync.ballot.b32 %r2, !%p0, -1;", 0xFFFFFFF8),
        ("mov.b32 %r2, 1; { .reg .b32 %r2; mov.b32 %r2, 7; }", 1),
    ],
)
def test_corner_cases(body, expected):
    assert run(body) == [expected % 2**32] * 32


def test_shuffles_stay_within_their_segments():
    assert run("shfl.sync.down.b32 %r2, %r0, 3, 0x181F, -1;") == [i + 3 if i % 8 < 5 else i for i in range(32)]
    assert run("shfl.sync.up.b32 %r2, %r0, 1, 0, -1;") == [0, *range(31)]


def test_lanes_meet_again_after_a_branch_that_lies_out_of_line():
    body = """mov.b32 %r3, 0;
        loop: setp.lt.u32 %p0, %r3, %r0; @%p0 bra count; shfl.sync.bfly.b32 %r2, %r3, 1, 31, -1; bra end;
        count: add.u32 %r3, %r3, 1; bra loop;
        end:"""
    assert run(body) == [i ^ 1 for i in range(32)]


def test_memory_and_registers_start_poisoned():
    assert run("") == run("ld.shared.b32 %r2, [%r1+252];") == [NAN] * 32


def test_a_copy_lands_only_by_its_wait():
    copy = f"""{BARRIER}
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r1], 16;
        @%p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%r1+16], [%rd1], 16, [%r1];"""
    assert run(f"{copy} {WAIT} ld.shared.b32 %r2, [%r1+28];") == [3] * 32
    assert run(f"{copy} ld.shared.b32 %r2, [%r1+28]; {WAIT}") == [NAN] * 32


def test_the_order_of_warps_depends_on_the_seed_alone():
    def order(seed):
        return run("st.shared.b32 [%r1], 0; bar.sync 0; atom.shared.add.u32 %r2, [%r1], 1;", 128, seed=seed)

    assert sorted(order(0)) == list(range(128))
    assert order(5) == order(5)
    assert len({tuple(order(seed)) for seed in range(6)}) > 2


def test_a_deadlock_says_who_waits_for_what():
    with pytest.raises(Deadlock) as caught:
        run(f"{BARRIER} setp.lt.u32 %p1, %r0, 32; @%p1 bra other; {WAIT} other: bar.sync 3, 96;", threads=96)
    assert "warps [0]: barrier 3, for 96 threads, which warps [0] have reached" in str(caught.value)
    assert re.search(r"warps \[1, 2\]: mbarrier 0x400 .* lacks 1 of 1 arrivals.*\n.*line \d+", str(caught.value))


def test_warps_may_not_wait_for_a_named_barrier_in_two_places():
    with pytest.raises(Fault, match="in two places"):
        run("setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 1, 64;\n@!%p0 bar.sync 1, 64;", threads=64)


def test_a_spin_on_global_memory_is_a_wait():
    with pytest.raises(Deadlock, match="a change of the value 0"):
        run("again: ld.acquire.gpu.global.b32 %r2, [%rd1]; setp.eq.u32 %p0, %r2, 0; @%p0 bra again;")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("ld.global.b32 %r2, [%rd0+4];", "global access out of bounds"),
        ("st.shared.b32 [%r1+256], %r0;", "shared access out of bounds"),
        ("ld.shared.v2.b32 {%r2, %r3}, [%r1+4];", "misaligned"),
        ("mbarrier.arrive.shared.b64 _, [%r1];", "no initialised mbarrier"),
        (f"{BARRIER} @%p0 mbarrier.arrive.shared.b64 _, [%r1], 2;", "2 arrivals are too many"),
        ("setp.lt.u32 %p0, %r0, 5; @%p0 bar.sync 0;", "the whole warp must execute this"),
        ("setp.lt.u32 %p0, %r0, 5; @%p0 shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1;", "differ from the member mask"),
        ("again: setp.eq.u32 %p0, 0, 0; @%p0 bra again;", "still running"),
        ("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [0];", "tensor memory access out of bounds"),
        (
            "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r1], 32;"
            "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [0x200000];",
            "cannot reach lanes 32 to 63",
        ),
    ],
)
def test_faults(body, complaint):
    with pytest.raises(Fault, match=complaint):
        run(body)


def test_an_access_to_a_cta_that_has_exited():
    body = """mov.u32 %r3, %cluster_ctarank; xor.b32 %r3, %r3, 1; mapa.shared::cluster.u32 %r4, %r1, %r3;
        ld.shared::cluster.b32 %r2, [%r4];"""
    assert run(f"{body} barrier.cluster.arrive; barrier.cluster.wait;", cluster=2) == [NAN] * 32
    with pytest.raises(Fault, match="which has exited"):
        run(body, cluster=2)


@pytest.mark.parametrize(
    "instruction",
    [
        "brev.b32 %r2, %r0;",
        "add.sat.s32 %r2, %r0, 1;",
        "add.rz.f32 %r2, %r0, %r0;",
        "mov.u32 %r2, %clock;",
        "ld.local.b32 %r2, [%rd0];",
        "fence.proxy.alias;",
        "setp.lt.and.u32 %p0, %r0, 1, %p1;",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r0], %rd0, %rd1, %r1, 1;",
        ".local .b8 depot[8];",
    ],
)
def test_what_is_unknown_is_an_error_even_where_it_never_runs(instruction):
    with pytest.raises(Unsupported, match=r"line \d+"):
        run(f"bra end; {instruction} end:")


@pytest.mark.parametrize(
    ("bound", "grid", "block", "refusal"),
    [
        (".reqntid 32, 2, 1", (1, 1, 1), (32, 2, 1), None),
        (".reqntid 32, 2, 1", (1, 1, 1), (64, 1, 1), "outside the kernel's bounds"),
        (".maxntid 32, 2, 1", (1, 1, 1), (32, 1, 1), None),
        (".maxntid 32, 2, 1", (1, 1, 1), (32, 3, 1), "outside the kernel's bounds"),
        ("", (1, 1, 1), (32, 33, 1), "outside the kernel's bounds"),
        ("", (1, 1, 1), (32, 0, 1), "outside the kernel's bounds"),
        ("", (65536, 1, 1), (32, 1, 1), None),
        ("", (1, 65536, 1), (32, 1, 1), "too large"),
    ],
)
def test_a_launch_keeps_to_the_limits(bound, grid, block, refusal):
    program = Program(parse(f".visible .entry test() {bound} {{ ret; }}")["test"])
    with pytest.raises(Fault, match=refusal) if refusal else contextlib.nullcontext():
        Gpu(program, Launch(grid, block, (1, 1, 1), 0, b""), [], Settings())
