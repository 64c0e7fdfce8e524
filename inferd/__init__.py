"""The inference engine and its OpenAI server. The public surface is the command line and the HTTP routes."""
