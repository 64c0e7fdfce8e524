"""Loads, stores and prefetches, as conversations with the daemon. `copying` moves their bytes."""
