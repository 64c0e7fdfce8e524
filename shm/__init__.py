"""The shared-memory format that the kvd daemon and its clients have in common."""
