"""Tells routers which blocks this machine holds, in the format of vLLM's KV events."""
