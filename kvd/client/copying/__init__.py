"""Moving bytes between the pool and the engine's memory, with their checksums computed on the way."""
