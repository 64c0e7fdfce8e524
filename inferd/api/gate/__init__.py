"""What every HTTP request passes, whatever its route: connections, keys, limits and the log."""
