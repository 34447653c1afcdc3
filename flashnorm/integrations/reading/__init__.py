"""Reads a module's forward into straight-line steps, with the assumptions under which they are what it does."""
