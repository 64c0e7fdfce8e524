"""The shared-memory format that the kvd daemon and its clients have in common."""

from shm.compiler_caches import redirect_if_homeless

# Importing a module with a compiled function fails if numba has nowhere to write, so no later place would do.
redirect_if_homeless()
