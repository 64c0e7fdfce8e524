"""Drivers of inferd's engine, real or simulated, and of other engines."""
