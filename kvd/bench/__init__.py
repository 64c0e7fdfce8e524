"""`kvd bench`: a private daemon on this machine, measured beside the machine's own limits."""
