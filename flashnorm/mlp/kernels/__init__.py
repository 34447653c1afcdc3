"""CuTe DSL only. The fused kernels are among the GEMM's epilogues."""
