"""The serving flags, with vLLM's names and meanings. `table.py` lists them all."""
