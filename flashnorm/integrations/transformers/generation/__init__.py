"""`generate` on a patched model: transformers' own loop, around a captured step on a preallocated cache."""
