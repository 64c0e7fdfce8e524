"""Attention on the GPU. The modules that size memory (tiling, blocks, flashinfer) import without Triton."""
