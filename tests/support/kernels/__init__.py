"""Random inputs for the kernels, and the references that they are compared with."""
