"""Reading and checking what clients send."""
