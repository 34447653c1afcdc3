"""The gradient of attention's bias on Blackwell."""

from flashnorm.attention.kernels.resident.backward_sm100 import Cores
from flashnorm.attention.kernels.streaming.bias_gradient import BiasGradientKernel


class BiasGradient(BiasGradientKernel):
    cores = Cores
