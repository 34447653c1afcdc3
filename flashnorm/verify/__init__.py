"""The accuracy rule, and the self-check that applies it to every kernel on the GPU at hand."""
