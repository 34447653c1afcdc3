"""The row-wise kernels, in the CuTe DSL. Only `config.py` imports without it."""
