"""Flash attention at any length: a tile of queries stays on chip while K and V stream past."""
