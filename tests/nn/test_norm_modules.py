"""`Norm.from_module` on other libraries' classes, and on classes that only look like a norm."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flashnorm
from flashnorm import Norm

WIDTH = 24


def build(path, *arguments, **keywords):
    where, name = path.split(":")
    if "." not in where:
        where = f"transformers.models.{where}.modeling_{where}"
    pytest.importorskip(where.split(".")[0])
    module = getattr(importlib.import_module(where), name)(*arguments, **keywords)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def assert_read_rightly(module, read=Norm.from_module):
    for scale in (1e-3, 1):  # eps matters at the first
        x = scale * (1 + torch.randn(2, 5, 3, WIDTH))
        torch.testing.assert_close(flashnorm.norm_rope(x, read(module)), module(x))


@pytest.mark.parametrize(
    ("path", "arguments", "keywords"),
    [
        ("llama:LlamaRMSNorm", (WIDTH, 3e-6), {}),
        ("gemma3:Gemma3RMSNorm", (WIDTH,), {}),
        ("gemma4:Gemma4RMSNorm", (WIDTH,), {"with_scale": False}),
        ("t5:T5LayerNorm", (WIDTH,), {}),
        ("olmo:OlmoLayerNorm", (WIDTH,), {}),
        ("cohere:CohereLayerNorm", ((3, WIDTH),), {}),
        ("nemotron:NemotronLayerNorm1P", (WIDTH,), {}),
        ("diffusers.models.normalization:RMSNorm", (WIDTH, 1e-6), {"bias": True}),
        ("diffusers.models.normalization:RMSNorm", (WIDTH, 1e-6), {"elementwise_affine": False}),
        ("diffusers.models.normalization:FP32LayerNorm", (WIDTH,), {}),
        ("diffusers.models.normalization:MochiRMSNorm", (WIDTH, 1e-5), {}),
        ("timm.layers:LayerNorm", (WIDTH,), {}),
        ("timm.layers:LayerNormFp32", (WIDTH,), {}),
        ("timm.layers:RmsNorm", (WIDTH,), {}),
    ],
)
def test_a_librarys_norm(path, arguments, keywords):
    assert_read_rightly(build(path, *arguments, **keywords))


def subclass(forward):
    return type("Subclass", (nn.LayerNorm,), {"forward": forward})(WIDTH)


def plain(module, x):
    return F.layer_norm(x, (WIDTH,), module.weight, module.bias, module.eps)


NEAR_MISSES = {
    "eps outside the root": lambda m, x: (x - x.mean(-1, True)) / (x.std(-1, False, True) + m.eps) * m.weight + m.bias,
    "an unbiased variance": lambda m, x: (
        (x - x.mean(-1, True)) * (x.var(-1, True, True) + m.eps).rsqrt() * m.weight + m.bias
    ),
    "a detached variance": lambda m, x: (
        (x - x.mean(-1, True)) * (x.var(-1, False, True).detach() + m.eps).rsqrt() * m.weight + m.bias
    ),
    "no bias": lambda m, x: plain(m, x) - m.bias,
    "a clamped input": lambda m, x: plain(m, x.clamp(-65504, 65504)),
    "a clamped result": lambda m, x: plain(m, x).clamp(-20, 20),
    "an activation": lambda m, x: F.relu(plain(m, x)),
    "another axis for images": lambda m, x: plain(m, x) if x.dim() == 3 else plain(m, x.movedim(1, -1)).movedim(-1, 1),
    "dropout": lambda m, x: F.dropout(plain(m, x), 0.1, m.training),
}


@pytest.mark.parametrize("forward", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_refused(forward):
    assert_read_rightly(subclass(plain))
    with pytest.raises(TypeError, match="got Subclass"):
        Norm.from_module(subclass(forward))


def test_a_changed_setting_or_method_is_seen(monkeypatch):
    module = build("gemma3:Gemma3RMSNorm", WIDTH)
    assert Norm.from_module(module).eps == 1e-6
    module.eps = 1e-3
    assert_read_rightly(module)
    monkeypatch.setattr(type(module), "_norm", lambda self, x: x)
    with pytest.raises(TypeError, match="got Gemma3RMSNorm"):
        Norm.from_module(module)


def test_a_weight_for_each_head_is_no_norm_across_heads():
    with pytest.raises(ValueError, match="needs across_heads=False"):
        Norm.from_module(build("cohere:CohereLayerNorm", (3, WIDTH)), across_heads=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inside_a_compiled_function_and_on_the_meta_device(dynamic):
    torch.compiler.reset()
    module, x = build("llama:LlamaRMSNorm", WIDTH, 7e-6), torch.randn(2, 3, WIDTH)
    call = torch.compile(
        lambda x: flashnorm.norm_rope(x, Norm.from_module(module)), fullgraph=True, backend="eager", dynamic=dynamic
    )
    torch.testing.assert_close(call(x), module(x))
    with torch.device("meta"), torch.inference_mode():
        assert Norm.from_module(build("llama:LlamaRMSNorm", WIDTH, 9e-6)).eps == 9e-6
