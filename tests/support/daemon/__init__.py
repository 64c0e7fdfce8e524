"""Stand-ins for kvd's clients, disks and servers, and rigs around its core."""
