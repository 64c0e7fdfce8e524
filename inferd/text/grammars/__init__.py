"""Writing and checking the grammars of replies. `inferd.text.grammar` follows them in the engine."""
