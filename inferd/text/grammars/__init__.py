"""Grammars of replies: the text process writes and tries them, and `matcher` follows them in the engine."""
