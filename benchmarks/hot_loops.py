"""`python -m benchmarks.hot_loops` counts the hot loops of the Blackwell kernels beside the peers'. It needs no GPU."""

import argparse
import os
import re
import tempfile
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from benchmarks.report import table
from benchmarks.sass import loops_in, stack_bytes
from flashnorm.runtime import trust
from flashnorm.runtime.compiler import compile_kernel
from flashnorm.runtime.gpu import Gpu
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import Problem, RandomNorm, Runnable, everywhere, qk_norm
from tests.emulator import upstream
from tests.support.stand_in import B200, plans_of, stand_in_gpu

RMS, CAUSAL = RandomNorm("rms", weight=True), {"causal": True}
ATTENTION = {
    "128, causal, QK-norm and RoPE": qk_norm(32, 4096, 4096, group=4, options=CAUSAL),
    "128, every norm": Problem(16, 128, 4096, 4096, norms=everywhere(RMS)),
    "64, causal, QK-norm and RoPE": qk_norm(32, 4096, 4096, head_dim=64, group=4, options=CAUSAL),
    "128, packed, causal, QK-norm and RoPE": qk_norm(16, (4096, 99), (4096, 99), options=CAUSAL),
    "256, causal, QK-norm and RoPE": qk_norm(16, 4096, 4096, head_dim=256, options=CAUSAL),
}
GEMMS = {
    "PostNorm": LinearProblem("linear_norm", 32768, 4096, (2048,), RMS),
    "NormGradient": LinearProblem("norm_linear", 32768, 2048, (4096,), RMS),
    "PreNorm": LinearProblem("norm_linear", 32768, 2048, (4096,), RMS),
}
QUACK_DEFAULT = {"tile_M": 256, "tile_N": 256, "cluster_M": 2, "cluster_N": 1, "is_dynamic_persistent": True}
_MMA, _EXPONENTIAL = "UTCHMMA", "MUFU.EX2"
_FEWEST_IN_A_MAIN_LOOP = 8


def compile_ours(problem: Runnable, name: str, card: Gpu, folder: Path) -> Path:
    with stand_in_gpu(card), trust.forced():
        kernels = [kernel for plan in plans_of(problem) for kernel in plan.program.kernels]
    folder.mkdir()
    compile_kernel(next(x for x in kernels if x.name == name), f"--keep-cubin --keep-ptx --dump-dir {folder}")
    return folder


def shortest_loop(cubin: Path, opcode: str) -> int:
    """Its instructions. Of several softmax loops, that is the one with no mask."""
    return min(len(loop.own) for loop in loops_in(cubin) if loop.count(opcode) >= _FEWEST_IN_A_MAIN_LOOP)


def attention_row(problem: Problem, card: Gpu, peers: Executor, folder: Path) -> list[str]:
    """Each figure as "ours / flash-attn's", where flash-attn has no norms."""
    folder.mkdir()
    bare = replace(problem, norms={}, ropes={})
    built = peers.submit(upstream.compile_only, upstream.training_step, folder / "peer", bare)
    ours = [compile_ours(problem, name, card, folder / name) for name in ("ExtendedForward", "ExtendedBackward")]
    built.result()
    forwards, backwards = (
        (*own.glob("*.cubin"), *(folder / "peer").rglob(f"*FlashAttention{name}Sm100*.cubin"))
        for own, name in zip(ours, ("Forward", "Backward"), strict=True)
    )
    loops = [[shortest_loop(cubin, opcode) for cubin in forwards] for opcode in (_MMA, _EXPONENTIAL)]
    stacks = [[*map(stack_bytes, cubins)] for cubins in (forwards, backwards)]
    return [f"{own} / {peer}" for own, peer in loops + stacks]


def constants_in(operand: str, ptx: str) -> list[int]:
    """All that a register is made from."""
    if not operand.startswith("%r"):
        return [int(operand)] if operand.isdigit() else []
    sources = re.search(rf"\.b32\s+{operand}, (.*);", ptx)[1].split(", ")
    return [constant for source in sources for constant in constants_in(source, ptx)]


def operand_bytes(folder: Path) -> int:
    """What a CTA's tensor core reads from shared memory for 128 x 256 x 16 products, by the MMA's own descriptor."""
    (ptx,) = (path.read_text() for path in folder.rglob("*.ptx"))
    ctas, operand = re.search(r"tcgen05\.mma\.cta_group::(\d)\S*\s+\S+, \S+, \S+, (\S+),", ptx).groups()
    descriptor = max(constants_in(operand, ptx))  # the shape is in its highest bits
    rows, columns = (descriptor >> 24 & 31) * 16 // int(ctas), (descriptor >> 17 & 63) * 8
    return 2 * 16 * (rows + columns // int(ctas)) * (128 * 256) // (rows * columns)


def gemm_rows(card: Gpu, peers: Executor, folder: Path) -> list[list[str]]:
    built = peers.submit(upstream.compile_only, upstream.square_gemm, folder / "quack", 4096, QUACK_DEFAULT)
    ours = {name: compile_ours(problem, name, card, folder / name) for name, problem in GEMMS.items()}
    built.result()
    return [[name, str(operand_bytes(path))] for name, path in {"quack": folder / "quack", **ours}.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=int, choices=(100, 103), default=100)
    target = parser.parse_args().target
    card = B200._replace(architecture=f"sm_{target}a")
    os.environ["CUTE_DSL_ARCH"] = card.architecture  # the peers' process imports this file, and the DSL with it
    with tempfile.TemporaryDirectory() as folder, upstream.process_for(target, card.sms) as peers:
        rows = [
            [name, *attention_row(x, card, peers, Path(folder, str(i)))]
            for i, (name, x) in enumerate(ATTENTION.items())
        ]
        print(table(["Head size and options", "MMA loop", "Softmax loop", "Forward's stack", "Backward's stack"], rows))
        print(table(["GEMM", "Bytes of operands"], gemm_rows(card, peers, Path(folder))))


if __name__ == "__main__":
    main()
