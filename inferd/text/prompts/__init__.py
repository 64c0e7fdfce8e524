"""From a conversation to a prompt: its history is mended, rendered by the chat template, and tokenised."""
