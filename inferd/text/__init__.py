"""Text in and out: tokenizers, chat templates, reply parsers and grammars. Nothing here imports torch."""
