"""What the server says about itself: metrics, probes and the request log."""
