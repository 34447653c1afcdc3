"""The attention kernels, in the CuTe DSL. Only the `config.py` files import without it."""
