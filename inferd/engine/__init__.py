"""Scheduling, cache management and model execution. This runs in a process of its own."""
