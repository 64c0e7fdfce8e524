"""The blocks that families are built from. Each takes its own slices under tensor parallelism."""
