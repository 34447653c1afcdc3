"""A vision model's patch embedding, which `patch` runs as a matrix product on a GPU."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import flashnorm
from flashnorm.integrations import image_patches
from tests.integrations.transformers.test_patch_passes import Calls
from tests.support import architectures
from tests.support.models import build, pair
from tests.support.stand_in import stand_in_gpu


def embedding_of(model):
    return model.vit.embeddings.patch_embeddings.projection


def is_convolved(conv, images):
    with stand_in_gpu(), Calls() as calls:
        conv(images)
    return "convolution" in calls.names


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("patch", "shape"), [(4, (2, 3, 8, 12)), (7, (1, 3, 20, 15)), ((2, 5), (3, 1, 3, 11))])
def test_the_product_equals_the_convolution(patch, shape, bias):
    torch.manual_seed(0)
    conv = nn.Conv2d(shape[1], 6, patch, patch, bias=bias).double()
    images = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    outs = image_patches.embed(images, conv.weight, conv.bias), conv(images)
    assert all(out.is_contiguous() for out in outs)
    upstream = torch.randn_like(outs[1])
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, [images, *conv.parameters()], upstream)) for x in outs])


def test_it_stays_in_a_copy_and_keeps_its_class():
    stock, images = build("ViT").bfloat16(), torch.ones(2, 3, 24, 24, dtype=torch.bfloat16)
    patched = flashnorm.patch(copy.deepcopy(stock))
    for model in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert not is_convolved(embedding_of(model), images)
    assert is_convolved(embedding_of(stock), images)
    assert repr(patched) == repr(stock) and patched.state_dict().keys() == stock.state_dict().keys()
    assert type(embedding_of(patched)) is nn.Conv2d and "_conv_forward" not in vars(patched.decoder[0])


def test_any_other_call_is_the_convolutions():
    conv, images = embedding_of(flashnorm.patch(build("ViT"))), torch.ones(2, 3, 24, 24)
    assert is_convolved(conv, images)
    with torch.autocast("cpu"):
        assert not is_convolved(conv, images)
    conv, images = conv.bfloat16(), images.bfloat16()
    assert is_convolved(conv, images[0]) and is_convolved(conv, TwoTensor(images, images))
    assert is_convolved(conv, images.to(memory_format=torch.channels_last))
    with flashnorm.backend("reference"):
        assert is_convolved(conv, images)
    for name, value in {"stride": (1, 1), "padding": (1, 1), "dilation": (2, 2)}.items():
        setattr(changed := copy.deepcopy(conv), name, value)
        assert is_convolved(changed, images)
    for wrong, message in ((images[:, :2].clone(), "channels"), (images[:, :, :1].clone(), "Kernel size")):
        with pytest.raises(RuntimeError, match=message):
            is_convolved(conv, wrong)


@pytest.mark.parametrize(("owner", "name"), [(F, "conv2d"), (nn.Conv2d, "_conv_forward")])
def test_a_replaced_convolution_is_called(owner, name, monkeypatch):
    conv, stock = embedding_of(flashnorm.patch(build("ViT"))).bfloat16(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 2 * stock(*args))
    assert is_convolved(conv, torch.ones(2, 3, 24, 24, dtype=torch.bfloat16))


def test_flops_are_counted_as_for_the_convolution():
    counts = []
    for model in pair("ViT"):
        with stand_in_gpu(), FlopCounterMode(display=False) as counter:
            embedding_of(model).bfloat16()(torch.ones(2, 3, 24, 24, dtype=torch.bfloat16)).sum().backward()
        counts.append(counter.get_flop_counts()["Global"])
    assert counts[0].keys() != counts[1].keys() and sum(counts[0].values()) == sum(counts[1].values())


def graphs_for(conv, sizes, **options):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        conv, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True, **options
    )
    for size in sizes:
        images = torch.randn(2, 3, *size).bfloat16()
        torch.testing.assert_close(compiled(images), F.conv2d(images, conv.weight, conv.bias, conv.stride))
    return graphs


def test_a_graph_takes_the_product_unless_the_images_size_is_dynamic(monkeypatch):
    monkeypatch.setattr(image_patches, "_takes_cublas", lambda images: True)
    conv = embedding_of(flashnorm.patch(build("ViT"))).bfloat16()
    (static,), (dynamic,) = graphs_for(conv, [(24, 20)]), graphs_for(conv, [(24, 20), (11, 14), (9, 7)], dynamic=True)
    assert "linear" in static and "conv2d" in dynamic


@pytest.mark.parametrize("model_type", ["clip", "siglip", "dinov2"])
def test_a_model_equals_stock_with_the_product(model_type, monkeypatch):
    embedded = []
    monkeypatch.setattr(image_patches, "_takes_cublas", lambda images: not embedded.append(images))
    assert architectures.compare(model_type).fused and embedded
