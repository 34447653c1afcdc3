import re
from typing import NamedTuple

import flashnorm
from flashnorm.verify import accuracy
from tests.emulator.errors import Deadlock, Fault
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings

WRONG_RESULT = "wrong result"


def run_emulated(problem, settings=Settings(), tensors=None, packing=None, edit=None):  # noqa: B008
    """The results, and the kernels that gave them."""
    with emulated_gpu(settings, edit) as launched, accuracy.poisoned_allocations(), accuracy.same_masks():
        return problem.run(flashnorm, tensors or problem.tensors("cpu"), *([packing] if packing else [])), launched


def emulated_verdicts(problem, settings, edit=None):
    return accuracy.judge(problem, problem.tensors("cpu"), run_emulated(problem, settings, edit=edit)[0])


class Plant(NamedTuple):
    """A fault: rewrites every match, or match number `only`, in the kernel whose name holds `kernel`."""

    kernel: str
    pattern: str
    replacement: str
    only: int | None = None

    def __call__(self, ptx):
        if self.kernel not in re.search(r"\.entry (\w+)", ptx)[1]:
            return ptx
        matches = list(re.finditer(self.pattern, ptx))
        assert matches, f"nothing matches {self.pattern}"
        for match in reversed(matches if self.only is None else [matches[self.only]]):
            ptx = ptx[: match.start()] + match.expand(self.replacement) + ptx[match.end() :]
        return ptx


def dropped(kernel, opcode, only=None):
    return Plant(kernel, re.escape(opcode) + r"[^;]*;", "", only)


def dropped_mbarrier_wait(kernel, only=None):
    return Plant(kernel, r"mbarrier\.try_wait\S*\s+(\w+),[^;]*;", r"mov.pred \1, 1;", only)


def wrong_byte_count(kernel, by):
    pattern = r"(mbarrier\.arrive\.expect_tx[^;]*), (%r\d+);"
    return Plant(kernel, pattern, rf"{{ .reg .b32 bytes; add.s32 bytes, \2, {by}; \1, bytes; }}")


def wrong_descriptor_stride(kernel):
    """Takes 512 from the 1024 bytes between groups of eight rows."""
    pattern = r"((?:wgmma|tcgen05)\.mma[^;]*?[]}],) (%rd\d+)(,[^;]*;)"
    return Plant(kernel, pattern, r"{ .reg .b64 wrong; sub.s64 wrong, \2, 0x2000000000; \1 wrong\3 }")


def first_symptom(verdicts_with, seeds=6):
    """What the first seed that notices anything reports. `verdicts_with` takes the settings."""
    for seed in range(seeds):
        try:
            if not all(verdict.passed for verdict in verdicts_with(Settings(seed, sms=2))):
                return WRONG_RESULT
        except (Deadlock, Fault) as error:
            return f"{type(error).__name__}: {error}"
    return "nothing"
