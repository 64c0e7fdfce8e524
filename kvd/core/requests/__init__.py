"""One file for each kind of request that takes more than a few lines."""
