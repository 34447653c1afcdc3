"""How `patch` runs a layer of a transformers model."""
