"""The decisions of the daemon, as a state machine without sockets, files or a clock."""
