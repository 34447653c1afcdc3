"""Norms as kernels of their own."""
