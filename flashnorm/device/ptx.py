"""Single PTX instructions on scalars. Shared addresses are Int32 and global ones Int64, both in bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import cutlass
from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

DType = Any  # a numeric class of the DSL, such as cutlass.BFloat16
_Item = TypeVar("_Item")

NAN_PAIR = 0x7FFF7FFF  # two NaNs, in bf16 and in fp16 alike
_CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l", Boolean: "b"}


def asm(text: str, results: Sequence[DType], *operands: Any, pure: bool = False) -> list[Any]:
    """Emits `text`, in which the results are numbered first. Unless pure, it keeps its place among memory accesses."""
    constraints = ["=" + _CONSTRAINTS[result] for result in results] + [_CONSTRAINTS[type(x)] for x in operands]
    if not pure:
        constraints.append("~{memory}")
    types = [result.mlir_type for result in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    value = llvm.inline_asm(
        returned, [x.ir_value() for x in operands], text, ",".join(constraints), has_side_effects=not pure
    )
    if len(results) <= 1:
        return [result(value) for result in results]
    return [result(llvm.extractvalue(types[i], value, [i])) for i, result in enumerate(results)]


def _float_op(opcode: str, *operands: Float32 | float) -> Float32:
    slots = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return asm(f"{opcode} {slots};", [Float32], *map(Float32, operands), pure=True)[0]


def exp2(x: Float32) -> Float32:
    return _float_op("ex2.approx.ftz.f32", x)


def log2(x: Float32) -> Float32:
    return _float_op("lg2.approx.ftz.f32", x)


def tanh(x: Float32) -> Float32:
    return _float_op("tanh.approx.f32", x)


def rsqrt(x: Float32) -> Float32:
    return _float_op("rsqrt.approx.ftz.f32", x)


def reciprocal(x: Float32) -> Float32:
    return _float_op("rcp.approx.ftz.f32", x)


def absolute(x: Float32) -> Float32:
    return _float_op("abs.f32", x)


def fma(a: Float32 | float, b: Float32 | float, c: Float32 | float) -> Float32:
    return _float_op("fma.rn.f32", a, b, c)


def maximum(a: Float32, b: Float32 | float) -> Float32:
    return _float_op("max.NaN.f32", a, b)


def minimum(a: Float32, b: Float32) -> Float32:
    return _float_op("min.NaN.f32", a, b)


def divide(x: Int32, by: Int32 | int) -> tuple[Int32, Int32]:
    """The quotient and the remainder, for x >= 0."""
    quotient = Int32(cutlass.Uint32(x) // cutlass.Uint32(by))
    return quotient, x - quotient * by


def multiply_wide(x: Int32, factor: int) -> tuple[Int32, Int32]:
    """The high and the low half of an unsigned product."""
    text = f"{{ .reg .b64 whole; mul.wide.u32 whole, $2, {factor}; mov.b64 {{$1, $0}}, whole; }}"
    high, low = asm(text, [Int32, Int32], x, pure=True)
    return high, low


def saturate(x: Float32) -> Float32:
    return _float_op("cvt.sat.f32.f32", x)


def select(condition: Boolean, a: Any, b: Any, dtype: DType = Float32) -> Any:
    return dtype(cutlass.select_(condition, dtype(a), dtype(b)))


def bits_of(x: Float32) -> Int32:
    return asm("mov.b32 $0, $1;", [Int32], x, pure=True)[0]


def float_of(word: Int32) -> Float32:
    return asm("mov.b32 $0, $1;", [Float32], word, pure=True)[0]


def pick_bytes(low: Int32, high: Int32, selector: int) -> Int32:
    """Each of the selector's four hexadecimal digits names one of the two words' eight bytes."""
    return asm(f"prmt.b32 $0, $1, $2, {selector};", [Int32], low, high, pure=True)[0]


def low_bits(count: Int32) -> Int32:
    """A word with its `count` lowest bits set; a count above 32 sets all."""
    return asm("bmsk.clamp.b32 $0, 0, $1;", [Int32], count, pure=True)[0]


def stop_reordering() -> None:
    """ptxas moves nothing across a profiler event, which costs one issue slot."""
    asm("pmevent 0;", [])


def paced(items: Iterable[_Item], every: int, total: int = 8) -> Iterator[_Item]:
    """Yields a row's fragments a few at a time. ptxas would start on many at once, and run out of registers."""
    for count, item in enumerate(items, start=1):
        yield item
        if count % every == 0 and count < total:  # nothing follows the last
            stop_reordering()


def opaque(x: Int32) -> Int32:
    """`x`, hidden from the optimiser so that what derives from it is computed here and not kept in registers."""
    return asm("mov.b32 $0, $1;", [Int32], x)[0]


def fresh(special_register: str) -> Int32:
    """Read here, so that nothing derived from it waits in a register."""
    return asm(f"mov.u32 $0, %{special_register};", [Int32])[0]


def settled(x: Float32) -> Float32:
    """`x`, computed by now: the optimiser would delay it to its use, behind a wait that it could have overlapped."""
    return asm("mov.b32 $0, $1;", [Float32], x)[0]


def _pair_type(dtype: DType) -> str:
    return "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"


def pack(low: Float32, high: Float32, dtype: DType, *, relu: bool = False) -> Int32:
    """Not pure, or the optimiser delays it to its use and keeps both inputs in registers until then."""
    return asm(f"cvt.rn{'.relu' * relu}.{_pair_type(dtype)}.f32 $0, $2, $1;", [Int32], Float32(low), Float32(high))[0]


def pack_all(values: Sequence[Float32], dtype: DType) -> list[Int32]:
    return [pack(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]


def pack_fp8(values: Sequence[Float32]) -> Int32:
    """Four, as e4m3."""
    halves = "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    return asm(f"{{ .reg .b16 low, high; {halves} mov.b32 $0, {{low, high}}; }}", [Int32], *values, pure=True)[0]


def unpack_fp8(word: Int32) -> list[Float32]:
    halves = "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;"
    pairs = asm(f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {halves} }}", [Int32] * 2, word, pure=True)
    return [x for pair in pairs for x in unpack(pair, cutlass.Float16)]


def on_pairs(operation: str, a: Int32, b: Int32, dtype: DType, *addend: Int32) -> Int32:
    """The operation, add, mul or fma, on pairs of 16-bit values."""
    text = f"{operation}.rn.{_pair_type(dtype)} $0, $1, $2{', $3' * len(addend)};"
    return asm(text, [Int32], a, b, *addend, pure=True)[0]


def larger_magnitudes(a: Int32, b: Int32, dtype: DType) -> Int32:
    """Of pairs of 16-bit values, with any signs."""
    return asm(f"max.NaN.xorsign.abs.{_pair_type(dtype)} $0, $1, $2;", [Int32], a, b, pure=True)[0]


def unpack(word: Int32, dtype: DType) -> list[Float32]:
    if dtype is cutlass.BFloat16:
        text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    else:
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return asm(text, [Float32, Float32], word, pure=True)


def butterfly(x: Float32, lane_mask: int) -> Float32:
    return asm(f"shfl.sync.bfly.b32 $0, $1, {lane_mask}, 31, -1;", [Float32], x)[0]


def from_lane(word: Int32, lane: Int32) -> Int32:
    return asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [Int32], word, lane)[0]


def load_matrices(address: Int32, *, transposed: bool = False) -> list[Int32]:
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return asm(opcode + " {$0, $1, $2, $3}, [$4];", [Int32] * 4, address)


def store_matrices(address: Int32, words: Sequence[Int32]) -> None:
    asm("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", [], address, *words)


def _vector(count: int, first: int) -> tuple[str, str]:
    """The width suffix and the operand list of an access to `count` 32-bit values."""
    operands = ", ".join(f"${first + i}" for i in range(count))
    return (f".v{count}.b32", f"{{{operands}}}") if count > 1 else (".b32", operands)


def load(space: str, address: Int32 | Int64, dtype: DType, count: int) -> list[Any]:
    width, values = _vector(count, 0)
    return asm(f"ld.{space}{width} {values}, [${count}];", [dtype] * count, address)


def load_or(
    default: float, address: Int64, wanted: Boolean, dtype: DType = Float32, count: int = 1, path: str = ".nc"
) -> list[Any]:
    """Reads global memory only where `wanted`. `path` has the modifiers for the caches."""
    width, values = _vector(count, 0)
    preset = "".join(f"mov.b32 ${i}, ${count + 2}; " for i in range(count))
    text = f"{preset}@${count + 1} ld.global{path}{width} {values}, [${count}];"
    return asm(text, [dtype] * count, address, Boolean(wanted), dtype(default))


def load_half_or_zero(address: Int64, wanted: Boolean) -> Int32:
    """16 bits of global memory, in the low half of a word."""
    return asm("mov.b32 $0, 0; @$2 ld.global.nc.u16 $0, [$1];", [Int32], address, Boolean(wanted))[0]


def load_byte_or_zero(address: Int64, wanted: Boolean) -> Int32:
    return asm("mov.b32 $0, 0; @$2 ld.global.nc.u8 $0, [$1];", [Int32], address, Boolean(wanted))[0]


def store_half(address: Int64, word: Int32, wanted: Boolean) -> None:
    asm("@$0 st.global.u16 [$1], $2;", [], Boolean(wanted), address, word)


def store_byte(address: Int64, word: Int32, wanted: Boolean) -> None:
    asm("@$0 st.global.u8 [$1], $2;", [], Boolean(wanted), address, word)


def store(space: str, address: Int32 | Int64, values: Sequence[Any], wanted: Boolean | bool = True) -> None:
    width, operands = _vector(len(values), 2)
    asm(f"@$0 st.{space}{width} [$1], {operands};", [], Boolean(wanted), address, *values)


def add_to_global(address: Int64, x: Float32) -> None:
    asm("red.relaxed.gpu.global.add.f32 [$0], $1;", [], address, x)


def raise_to(address: Int64, word: Int32, wanted: Boolean) -> None:
    """An unsigned word of global memory, unless it is larger already."""
    asm("@$0 red.relaxed.gpu.global.max.u32 [$1], $2;", [], Boolean(wanted), address, word)


def fetch_and_increment(counter: Int64, wanted: Boolean) -> Int32:
    """Adds 1 to a counter in global memory, and returns what it held."""
    text = "mov.b32 $0, 0; @$2 atom.relaxed.gpu.global.add.u32 $0, [$1], 1;"
    return asm(text, [Int32], counter, Boolean(wanted))[0]


def swap_if_equal(address: Int64, expected: Int32, word: Int32, wanted: Boolean) -> None:
    text = "{ .reg .b32 found; @$0 atom.relaxed.gpu.global.cas.b32 found, [$1], $2, $3; }"
    asm(text, [], Boolean(wanted), address, expected, word)


def sleep(nanoseconds: int) -> None:
    asm(f"nanosleep.u32 {nanoseconds};", [])


def wait_for_count(counter: Int64, count: Int32) -> None:
    text = """{ .reg .pred early; .reg .b32 now;
        retry: ld.acquire.gpu.global.b32 now, [$0];
        setp.lt.s32 early, now, $1;
        @early bra retry; }
        fence.proxy.async.global;"""
    asm(text, [], counter, Int32(count))


def signal_counter(counter: Int64) -> None:
    """After this thread's bulk writes have completed."""
    asm("fence.proxy.async.global; red.release.gpu.global.add.u32 [$0], 1;", [], counter)


def signal_stores(counter: Int64, wanted: Boolean) -> None:
    """After plain stores of this thread, or of those that it has synchronised with."""
    asm("@$0 red.release.gpu.global.add.u32 [$1], 1;", [], Boolean(wanted), counter)


def poll(address: Int64, count: int, tag: Int32, waits: Boolean | bool = True) -> list[Int32]:
    """For a whole warp. Reads one, two or four words of global memory, once the lowest bit of each is `tag`."""
    width, values = _vector(count, 0)
    compare = "".join(f"xor.b32 own, ${i}, ${count + 1}; or.b32 any, any, own; " for i in range(count))
    text = f"""{{ .reg .pred early; .reg .b32 own, any;
        retry: ld.relaxed.gpu.global{width} {values}, [${count}];
        mov.b32 any, 0; {compare} and.b32 any, any, ${count + 2};
        setp.ne.b32 early, any, 0; vote.sync.any.pred early, early, -1;
        @early bra.uni retry; }}"""
    return asm(text, [Int32] * count, address, tag, Int32(waits))


def prefetch_to_l2(address: Int64, wanted: Boolean) -> None:
    asm("@$0 prefetch.global.L2 [$1];", [], Boolean(wanted), address)


def prefetch_run_to_l2(address: Int64, size: Int32) -> None:
    """By TMA. Both are multiples of 16 bytes."""
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", [], address, size)


def prefetch_to_l1(addresses: Sequence[Int64], wanted: Boolean) -> None:
    """Real loads, with a harmless use so that ptxas keeps them. The warp stalls until they land."""
    for word in [load_or(0, address, wanted, Int32)[0] for address in addresses]:
        asm("@$0 nanosleep.u32 1;", [], word == NAN_PAIR)


def copy_or_zero(destination: Int32, source: Int64, wanted: Boolean) -> None:
    """Starts a copy of 16 bytes from global to shared memory, or writes zeros where not `wanted`."""
    asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], destination, source, select(wanted, 16, 0, Int32))


def in_peer(address: Int32, rank: Int32) -> Int32:
    """The same shared address in CTA `rank` of the cluster."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", [Int32], address, rank, pure=True)[0]


def load_from_peer(address: Int32, count: int, wanted: Boolean) -> list[Float32]:
    """Zeros where not `wanted`."""
    width, values = _vector(count, 0)
    preset = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    text = f"{preset}@${count + 1} ld.shared::cluster{width} {values}, [${count}];"
    return asm(text, [Float32] * count, address, Boolean(wanted))


def arrive_in_peer(barrier: Int32, rank: Int32, wanted: Boolean) -> None:
    text = "@$1 mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [$0];"
    asm(text, [], in_peer(barrier, rank), Boolean(wanted))


def expect_bytes(barrier: Int32, size: int, wanted: Boolean) -> None:
    asm(f"@$0 mbarrier.arrive.expect_tx.shared.b64 _, [$1], {size};", [], Boolean(wanted), barrier)


def send(address: Int32, values: Sequence[Float32], barrier: Int32, wanted: Boolean) -> None:
    """Stores into a peer's shared memory. The bytes complete on a barrier of the same peer."""
    width, operands = _vector(len(values), 3)
    text = f"@$0 st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{width} [$1], {operands}, [$2];"
    asm(text, [], Boolean(wanted), address, barrier, *values)


def release_shared_to_cluster() -> None:
    """Unlike a full fence, this does not wait for global stores."""
    asm("fence.release.sync_restrict::shared::cta.cluster;", [])


def acquire_shared_from_cluster() -> None:
    asm("fence.acquire.sync_restrict::shared::cluster.cluster;", [])


def wait_for_peers(barrier: Int32, parity: Int32) -> None:
    text = """{ .reg .pred done;
        retry: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [$0], $1, 10000000;
        @!done bra retry; }"""
    asm(text, [], barrier, Int32(parity))


def fence_for_async_proxy() -> None:
    """Orders this thread's plain shared-memory accesses before those of TMA and the tensor cores."""
    asm("fence.proxy.async.shared::cta;", [])
