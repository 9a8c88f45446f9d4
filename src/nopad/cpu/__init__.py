"""What the CPU kernels share: compilation, SIMD, the matrix product, threads and memory."""
