"""Attention over many short sequences, each of which is one tile. Its time is that of moving q, k and v."""
