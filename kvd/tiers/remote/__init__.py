"""The remote tier. docs/remote.md specifies its keys and values."""
