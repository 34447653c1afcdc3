"""Views, hooks, changes in place and transforms, with the kernels emulated."""

import weakref
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify.problems import Problem, RandomNorm
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support import machinery
from tests.support.linear_problems import LINEAR_FAMILIES, routed
from tests.support.problems import each, leaves_of
from tests.support.stand_in import stand_in_gpu

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning", "ignore:There is a performance drop"),
]

STREAMING = Problem(1, 96, 20, 30, batch=1, norms={"q": RandomNorm("rms", weight=True)})
LATE = replace(LINEAR_FAMILIES["post-late"], rows=20)
PROBLEMS = {"streaming": STREAMING, "linear": LATE}


@pytest.mark.parametrize("check", machinery.ON_THE_KERNELS, ids=lambda check: check.__name__)
@each(PROBLEMS)
def test_on_the_kernels(problem, check):
    with emulated_gpu(Settings(sms=2)) as launched, routed(fused=True):
        check(problem, problem.tensors("cpu"))
    assert launched


@pytest.mark.parametrize("check", machinery.UNDER_AUTO, ids=lambda check: check.__name__)
@each(PROBLEMS)
def test_transforms_stay_off_the_kernels(problem, check):
    with emulated_gpu() as launched, flashnorm.backend("auto"):
        check(problem, problem.tensors("cpu"))
    assert not launched


@pytest.mark.parametrize("family", ["regrouped", "rms-shared"])
def test_each_pass_of_a_linear_function_can_take_either_route(family):
    """No multiple of 8 is never fused, so an odd size in one GEMM sends only that pass to cuBLAS."""
    problem = replace(LINEAR_FAMILIES[family], rows=40)
    odd = [replace(problem, depth=70), replace(problem, widths=(504, 130))] if family == "regrouped" else [problem]
    for shaped in odd:
        tensors = shaped.tensors("cpu")
        with emulated_gpu(Settings(sms=4)) as launched, routed(fused=family == "regrouped"):
            gradients = [x for name, x in shaped.run(flashnorm, tensors).items() if name.startswith("d")]
        assert {"NormForward", "NormBackward"} & set(launched)
        machinery.assert_gradients(shaped, tensors, gradients)


def test_watching_a_result_for_changes_keeps_no_memory():
    tensors = STREAMING.tensors("cpu")
    with stand_in_gpu(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        out = STREAMING.call(flashnorm, tensors | leaves_of(tensors))
        memory, loss = weakref.ref(out.untyped_storage()), out.sum()
    del out
    assert (memory(), loss.requires_grad) == (None, True)


def test_a_result_and_an_input_that_both_changed_are_refused():
    tensors = LATE.tensors("cpu")
    with stand_in_gpu():
        out, prenorm = LATE.call(flashnorm, tensors | {"x": tensors["x"].requires_grad_()})
        prenorm.add_(1), tensors["residual"].add_(1)
        with pytest.raises(RuntimeError, match="both changed in place"):
            out.sum().backward()
