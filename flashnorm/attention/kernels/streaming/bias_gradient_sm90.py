"""The gradient of attention's bias on Hopper."""

from flashnorm.attention.kernels.resident.backward_sm90 import Cores
from flashnorm.attention.kernels.streaming.bias_gradient import BiasGradientKernel


class BiasGradient(BiasGradientKernel):
    cores = Cores
