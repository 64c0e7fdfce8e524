"""The client's tie to the daemon, which outlasts the daemon's restarts."""
