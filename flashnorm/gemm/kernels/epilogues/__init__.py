"""What is done to a GEMM's tiles. Each file has an `Epilogue`, and the kernel that a plan names."""
