"""The GPU kernels of inferd, each beside the plain PyTorch version that the CPU runs."""
