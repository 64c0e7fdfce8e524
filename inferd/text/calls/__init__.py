"""The syntaxes in which models call tools. Each is one file that both reads calls and writes their grammar."""
