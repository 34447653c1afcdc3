"""A diffusion transformer's block over text and an image."""

import torch
import torch.nn.functional as F
from torch import nn


class JointBlock(nn.Module):
    """As in SD3. Subclasses change one step."""

    def __init__(self, width=32, head_dim=8):
        super().__init__()
        self.head_dim = head_dim
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in range(6))
        self.o, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def norm(self, x, scale, shift):
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift

    def heads(self, x):
        return x.view(x.shape[0], -1, x.shape[-1] // self.head_dim, self.head_dim).transpose(1, 2)

    def join(self, text, image):
        return torch.cat([self.heads(text), self.heads(image)], 2)

    def mlp(self, x, scale, shift):
        return self.down(F.gelu(self.up(self.norm(x, scale, shift))))

    def forward(self, text, image, tables):
        scale, shift, gate, *second = tables.chunk(5, -1)
        streams = self.norm(text, shift, scale), self.norm(image, scale, shift)
        q, k, v = [self.join(self.qkv[i](streams[0]), self.qkv[3 + i](streams[1])) for i in range(3)]
        out = F.scaled_dot_product_attention(q.tanh(), k.tanh(), v).transpose(1, 2).flatten(2)
        image = image + gate * self.o(out[:, text.shape[1] :])
        return out[:, : text.shape[1]], image + gate * self.mlp(image, *second)


def inputs(samples=2, words=3, patches=7, width=32):
    return [torch.randn(samples, *sizes) for sizes in ((words, width), (patches, width), (1, 5 * width))]
