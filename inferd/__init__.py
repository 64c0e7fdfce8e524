"""The inference engine and its OpenAI server. The public surface is the command line and the HTTP routes."""

import kvd  # noqa: F401  It finds the compilers a place to write, before any module here needs one.
