"""Attention over short keys: K and V stay on chip while Q streams past."""
