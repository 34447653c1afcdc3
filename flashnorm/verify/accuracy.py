"""The accuracy rule: against fp64, at most twice the error of a plain chain of PyTorch ops, plus 1e-4."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import flashnorm
from flashnorm import reference
from flashnorm.fp8_reference import in_every_linear
from flashnorm.runtime.seeds import fixed_seed
from flashnorm.spec import Fp8
from flashnorm.verify.problems import Runnable, Tensors


class Error(NamedTuple):
    whole: float  # relative L2
    worst_row: float  # relative to the row's own length, or to a typical row's if that is larger

    @classmethod
    def of(cls, result: Tensor, exact: Tensor) -> "Error":
        if exact.numel() == 0:
            return cls(0.0, 0.0)
        # An LSE is -inf where there is no key.
        agree = exact.isinf() & (result == exact)
        result, exact = (torch.atleast_1d(x.masked_fill(agree, 0)) for x in (result, exact))
        misses, lengths = (result.double() - exact).norm(dim=-1), exact.norm(dim=-1)
        # A result that is exactly 0 leaves nothing to be relative to, so its error counts as it is.
        typical = float(lengths.square().mean().sqrt()) or 1.0
        return cls(float(misses.square().mean().sqrt()) / typical, float((misses / lengths.clamp(min=typical)).max()))


class Verdict(NamedTuple):
    name: str
    ours: Error
    plain: Error
    factor: float = 2

    @property
    def passed(self) -> bool:
        return all(ours <= self.factor * plain + 1e-4 for ours, plain in zip(self.ours, self.plain, strict=True))

    def __str__(self) -> str:
        return (
            f"{'ok ' if self.passed else 'BAD'} {self.name:<12} "
            f"error {self.ours.whole:.2e} (plain {self.plain.whole:.2e}), "
            f"worst row {self.ours.worst_row:.2e} (plain {self.plain.worst_row:.2e})"
        )


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """In deterministic mode PyTorch fills new tensors with NaN, which exposes an element that nothing wrote."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def same_masks() -> contextlib.AbstractContextManager[None]:
    """Dropout then drops the same elements in the kernels and in the reference."""
    return fixed_seed.set_to(20270101)


def factor_for(name: str, fp8: Fp8) -> float:
    """A gradient's name starts with d."""
    return 1.5 if fp8 is True or (fp8 and name.startswith("d")) else 2


def judge(problem: Runnable, tensors: Tensors, *runs: Tensors) -> list[Verdict]:
    widened = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    with same_masks(), in_every_linear(fp8 := getattr(problem, "fp8", False)):
        plain, exact = problem.run(reference, tensors), problem.run(reference, widened)
    verdicts = []
    for name, result in (item for results in runs for item in results.items()):
        if (result.shape, result.dtype) != (plain[name].shape, plain[name].dtype):
            raise AssertionError(
                f"{name} is {result.dtype} {result.shape}, not {plain[name].dtype} {plain[name].shape}"
            )
        errors = Error.of(result, exact[name]), Error.of(plain[name], exact[name])
        verdicts.append(Verdict(name, *errors, factor_for(name, fp8)))
    return verdicts


def check(problem: Runnable, tensors: Tensors) -> list[Verdict]:
    """Runs flashnorm on the current backend, and judges the output and every gradient."""
    with same_masks():
        with poisoned_allocations():
            results = problem.run(flashnorm, tensors)
        # Poisoning also fixes the order in which dq is summed, so the default needs a run of its own.
        unordered = problem.run(flashnorm, tensors)
    return judge(problem, tensors, results, {n: x for n, x in unordered.items() if not torch.equal(x, results[n])})
