"""A norm, an MLP and a residual's sum, with the activation in the GEMMs' epilogues."""
