"""The device's cache: its pages, what hits in it, and what is kept, published and forgotten."""
