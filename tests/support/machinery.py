"""Checks of PyTorch's machinery that run on a GPU and in the emulator. Each takes a problem and its tensors."""

import torch
from torch.autograd import forward_ad

import flashnorm
from flashnorm import reference
from flashnorm.verify import accuracy
from tests.support.problems import assert_passed, leaves_of


def outputs_of(problem, library, tensors):
    outs = problem.call(library, tensors)
    return {"out": outs} if isinstance(outs, torch.Tensor) else {f"out{i}": out for i, out in enumerate(outs)}


def upstreams_of(tensors, outs):
    return [tensors["upstream" if name == "out" else f"{name}_upstream"] for name in outs]


def assert_gradients(problem, tensors, gradients):
    named = zip(leaves_of(tensors), gradients, strict=True)
    assert_passed(accuracy.judge(problem, tensors, {f"d{name}": gradient for name, gradient in named}))


def outputs_changed_in_place(problem, tensors):
    leaves = leaves_of(tensors)
    outs = outputs_of(problem, flashnorm, tensors | leaves)
    changed = [out.add_(3) for out in outs.values()]
    assert_gradients(problem, tensors, torch.autograd.grad(changed, list(leaves.values()), upstreams_of(tensors, outs)))


def lazily_negated_views(problem, tensors):
    lazy = {name: torch._neg_view(-x) for name, x in tensors.items()}
    assert_passed(accuracy.judge(problem, tensors, problem.run(flashnorm, lazy)))


def misaligned_saved_tensors(problem, tensors):
    def off_by_one(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, off_by_one):
        results = problem.run(flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


def batched_gradients(problem, tensors):
    leaves = leaves_of(tensors)
    outs = outputs_of(problem, flashnorm, tensors | leaves)
    upstreams = [torch.stack([-x, x]) for x in upstreams_of(tensors, outs)]
    gradients = torch.autograd.grad(list(outs.values()), list(leaves.values()), upstreams, is_grads_batched=True)
    assert_gradients(problem, tensors, [gradient[1] for gradient in gradients])


def vmap_over_autograd(problem, tensors):
    leaves = leaves_of(tensors)
    outs = outputs_of(problem, flashnorm, tensors | leaves)
    upstreams = [torch.stack([-x, x]) for x in upstreams_of(tensors, outs)]
    gradients = torch.vmap(lambda *rows: torch.autograd.grad(list(outs.values()), list(leaves.values()), rows))(
        *upstreams
    )
    assert_gradients(problem, tensors, [gradient[1] for gradient in gradients])


def a_gradient_that_is_a_lazy_zero(problem, tensors):
    leaves = leaves_of(tensors)
    loss = sum(out.sgn().sum() for out in outputs_of(problem, flashnorm, tensors | leaves).values())
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, list(leaves.values())))


ON_THE_KERNELS = (
    outputs_changed_in_place,
    lazily_negated_views,
    misaligned_saved_tensors,
    batched_gradients,
    vmap_over_autograd,
    a_gradient_that_is_a_lazy_zero,
)


def _loss(problem, tensors):
    def loss(leaves):
        outs = outputs_of(problem, flashnorm, tensors | leaves)
        return sum(
            (out * upstream).sum() for out, upstream in zip(outs.values(), upstreams_of(tensors, outs), strict=True)
        )

    return loss


def func_grad(problem, tensors):
    leaves = {name: tensors[name] for name in leaves_of(tensors)}
    assert_gradients(problem, tensors, torch.func.grad(_loss(problem, tensors))(leaves).values())


def vmap_over_func_grad(problem, tensors):
    stacked = {name: torch.stack([-tensors[name], tensors[name]]) for name in leaves_of(tensors)}
    gradients = torch.vmap(torch.func.grad(_loss(problem, tensors)))(stacked)
    assert_gradients(problem, tensors, [gradient[1] for gradient in gradients.values()])


def forward_mode(problem, tensors):
    primals = {name: tensors[name] for name in leaves_of(tensors)}
    tangents = {name: x.flip(-1) for name, x in primals.items()}

    def by_jvp(library):
        return torch.func.jvp(lambda leaves: outputs_of(problem, library, tensors | leaves), (primals,), (tangents,))[1]

    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(x, tangents[name]) for name, x in primals.items()}
        by_duals = {
            n: forward_ad.unpack_dual(x).tangent for n, x in outputs_of(problem, flashnorm, tensors | duals).items()
        }
    torch.testing.assert_close([by_jvp(flashnorm), by_duals], [by_jvp(reference)] * 2)


UNDER_AUTO = (func_grad, vmap_over_func_grad, forward_mode)
