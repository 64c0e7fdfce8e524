"""One file or folder for each wire format. It reads a body into the core's request, and writes its events."""
