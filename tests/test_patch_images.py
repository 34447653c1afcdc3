"""A vision model's patch embedding, which `patch` runs as a matrix product on a GPU."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import flashnorm
from flashnorm.integrations import image_patches, patching
from tests import architectures
from tests.models import build
from tests.stand_in import stand_in_gpu
from tests.test_patch_passes import Calls


def embedding_of(model):
    return model.vit.embeddings.patch_embeddings.projection


def is_convolved(conv, images):
    with stand_in_gpu(), Calls() as calls:
        conv(images)
    return "convolution" in calls.names


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("patch", "shape"), [(4, (2, 3, 8, 12)), (7, (1, 3, 20, 15)), ((2, 5), (3, 1, 3, 11))])
def test_the_product_equals_the_convolution(patch, shape, layout, bias):
    torch.manual_seed(0)
    conv = nn.Conv2d(shape[1], 6, patch, patch, bias=bias).double().to(memory_format=layout)
    images = torch.randn(shape, dtype=torch.float64).to(memory_format=layout).requires_grad_()
    outs = image_patches.embed(images, conv.weight, conv.bias), conv(images)
    upstream = torch.randn_like(outs[1])
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, [images, *conv.parameters()], upstream)) for x in outs])


def test_it_stays_in_a_copy_and_keeps_its_name():
    stock, images = build("ViT").bfloat16(), torch.ones(2, 3, 24, 24, dtype=torch.bfloat16)
    patched = flashnorm.patch(copy.deepcopy(stock))
    for model in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert not is_convolved(embedding_of(model), images)
    assert is_convolved(embedding_of(stock), images)
    assert repr(patched) == repr(stock) and patched.state_dict().keys() == stock.state_dict().keys()
    assert type(patched.decoder[0]) is nn.Conv2d


def test_any_other_call_is_the_convolutions():
    conv, images = embedding_of(flashnorm.patch(build("ViT"))), torch.ones(2, 3, 24, 24)
    assert is_convolved(conv, images)
    with torch.autocast("cpu"):
        assert not is_convolved(conv, images)
    conv, images = conv.bfloat16(), images.bfloat16()
    assert is_convolved(conv, images[0]) and is_convolved(conv, TwoTensor(images, images))
    with flashnorm.backend("reference"):
        assert is_convolved(conv, images)
    for name, value in {"stride": (1, 1), "padding": (1, 1), "dilation": (2, 2)}.items():
        setattr(changed := copy.deepcopy(conv), name, value)
        assert is_convolved(changed, images)
    for wrong, message in ((images[:, :2], "channels"), (images[:, :, :1], "Kernel size")):
        with pytest.raises(RuntimeError, match=message):
            is_convolved(conv, wrong)


@pytest.mark.parametrize("model_type", ["clip", "siglip", "dinov2"])
def test_a_model_takes_the_products_layout(model_type, monkeypatch):
    embedded = []
    monkeypatch.setattr(image_patches, "is_one_product", lambda conv, *_: not embedded.append(type(conv)))
    assert architectures.compare(model_type).fused
    assert {*embedded} == {patching.Conv2d}
