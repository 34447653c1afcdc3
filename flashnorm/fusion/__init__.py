"""What is computed, as nodes; the one chooser of their fusions; and the operator that runs a block of those."""
