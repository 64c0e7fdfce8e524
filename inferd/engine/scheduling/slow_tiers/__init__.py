"""Hits in kvd's disk and remote tiers, which are loaded only as far as that pays."""
