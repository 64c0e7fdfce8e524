"""The layouts in which checkpoints store a matrix, and how each becomes a weight that the kernels take."""
