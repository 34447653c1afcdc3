"""What kernels are made of. Everything here runs while a kernel is traced, and emits device code."""
