"""The head and its cross-entropy, a chunk of rows at a time."""
