"""Clients that misbehave within the API's rules, and a server to try them on. For tests and `benchmarks/abuse.py`."""
