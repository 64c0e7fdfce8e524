"""The RAM tier and what it keeps through a restart."""
