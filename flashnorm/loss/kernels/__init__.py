"""CuTe DSL only. The head's fused GEMM is among the GEMM's epilogues."""
