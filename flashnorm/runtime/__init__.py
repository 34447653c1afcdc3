"""The backend switch, argument checks, GPU detection and the compile cache."""
