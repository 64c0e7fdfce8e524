"""What the traffic says about the cache's size: live estimates, and traces for `kvd replay`."""
