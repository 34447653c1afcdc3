"""The public functions: their checks, their routes without kernels, and the blocks that they run."""
