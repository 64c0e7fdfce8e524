"""Measurements for users: `inferd bench`."""
