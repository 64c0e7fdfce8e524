"""A KV cache daemon. Programs use `kvd.client`."""
