"""Attention: the public functions, their checks, and the routes to the kernels."""
