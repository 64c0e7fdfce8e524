"""Decides what runs and what is cached where. Nothing here imports torch or touches a device."""
