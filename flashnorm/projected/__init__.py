"""Attention and its output projection as one operator. Softmax's delta is then an epilogue of the backward's GEMM."""
