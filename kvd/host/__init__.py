"""What kvd checks on the machine that it runs on, and tells it."""
